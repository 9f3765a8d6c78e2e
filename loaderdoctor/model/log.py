"""The package's logger. Only the supervisor writes to it, and never a user's data or output."""

import logging

log = logging.getLogger("loaderdoctor")
