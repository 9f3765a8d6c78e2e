"""Runs user code in supervised processes and records evidence. It judges nothing.

The processes talk through files (runtime/journal.py), so nothing that user code does to pipes or
standard streams can corrupt the evidence. docs/architecture.md has the layout.
"""
