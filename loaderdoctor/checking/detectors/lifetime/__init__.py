"""Detectors that run the user's own loader: to its end, for a second epoch, and resumed."""
