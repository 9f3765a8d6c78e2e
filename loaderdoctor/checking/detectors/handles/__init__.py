"""Detectors for files and connections that several processes read through."""
