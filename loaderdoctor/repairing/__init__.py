"""Making the remedies that rules propose, and proving them on a patched copy."""
