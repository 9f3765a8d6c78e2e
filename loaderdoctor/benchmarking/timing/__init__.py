"""The part of `bench` that runs in a session, where it times a real loader that feeds a step."""
