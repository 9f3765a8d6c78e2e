"""Collects the evidence for `check`, by reading a loader through real workers."""
