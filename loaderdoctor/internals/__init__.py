"""Uses of private names of Python itself, which the tests hold to their source."""
