"""Every use of a private torch or multiprocessing name. See tests/test_internals.py."""
