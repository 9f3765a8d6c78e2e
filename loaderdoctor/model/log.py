"""The package's logger. Only the supervisor writes to it, and never a user's data or output."""

import logging

log = logging.getLogger("loaderdoctor")
log.propagate = False  # The caller's handlers may write to a file, which must stay as it is.
