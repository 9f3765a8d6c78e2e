"""The hooks in a watched job. They change no batch, and none of their failures reaches it."""
