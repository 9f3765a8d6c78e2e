"""Evidence in, findings out. One rule a file, with its manual page beside it."""
