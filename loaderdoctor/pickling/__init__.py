"""The path to whatever will not dump or load."""
