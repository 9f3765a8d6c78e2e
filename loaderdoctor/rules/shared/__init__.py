"""Wording and reasoning that several rules share."""
