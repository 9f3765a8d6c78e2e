"""Trying changes that may make a loader faster. Each file in `kinds/` proposes one."""
