"""The sweep over worker counts, its statistics, the advice and the forecast."""
