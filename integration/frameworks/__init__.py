"""Paddle and MindSpore, each in an environment of its own that needs no torch."""
