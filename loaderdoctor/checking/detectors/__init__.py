"""Detectors measure what raises no error. Each folder holds one family of faults."""
