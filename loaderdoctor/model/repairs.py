"""What `fix` reports."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Repair:
    rule: str
    path: str | None
    diff: str
    """Against the files as the repairs before it leave them."""
    safe: bool
    summary: str = ""
    changes: str = ""
    """What an unsafe repair may change."""
    proof: str = ""


@dataclass(frozen=True)
class Declined:
    rule: str
    path: str | None
    reason: str


@dataclass(frozen=True)
class Fixing:
    declined: tuple[Declined, ...] = ()
    written: tuple[str, ...] = ()
    problem: str | None = None
    """Why the repairs were not written, though that was asked for."""
