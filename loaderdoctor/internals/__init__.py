"""Uses of private names of Python itself, which tests/test_internals.py holds to their source."""
