"""Detectors for the memory and descriptors that reading takes."""
