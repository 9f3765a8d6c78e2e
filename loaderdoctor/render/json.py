"""The report for programs, and for `show`."""

from loaderdoctor.model.saved import to_json as render

__all__ = ["render"]
