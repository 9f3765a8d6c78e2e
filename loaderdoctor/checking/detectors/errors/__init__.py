"""Detectors for errors that the dataset catches itself."""
