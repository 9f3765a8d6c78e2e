"""Detectors for what reading a sample writes to."""
