"""Inside a reading process, each of these looks for one family of faults that raise nothing."""
