"""From what the user names to the loaders it stands for, and their parts."""
