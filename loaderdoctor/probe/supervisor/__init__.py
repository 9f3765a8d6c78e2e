"""The side that watches: starts probes, notices hangs and deaths, and cleans up."""
