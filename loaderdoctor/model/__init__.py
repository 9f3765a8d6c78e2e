"""Frozen records of evidence and reports, and their JSON. Nothing here imports torch."""
