"""Catching the loaders of an unmodified command, from inside its own processes."""
