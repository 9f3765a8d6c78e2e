"""Detectors for how an epoch is shared among workers and ranks."""
