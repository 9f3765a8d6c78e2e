"""Runs user code in supervised processes, which `check` and `bench` give their tasks to.

The processes talk through files (process/journal.py), so nothing that user code does to pipes or
standard streams can corrupt the evidence. docs/architecture.md has the layout.
"""
