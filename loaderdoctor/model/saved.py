"""Reports and evidence as JSON, and back. docs/json.md describes the format.

It runs in the supervisor, and the watcher saves its reports with it too.
"""

import dataclasses
import functools
import json
import math
import types
import typing
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from loaderdoctor.model.errors import UsageError
from loaderdoctor.model.evidence import Event
from loaderdoctor.model.options import START_METHODS
from loaderdoctor.model.report import SCHEMA_VERSION, SEVERITIES, VERDICTS, Report
from loaderdoctor.model.runs import Evidence

LARGEST_FILE = 200_000_000
_type_hints = functools.cache(typing.get_type_hints)


def to_json(report: Report) -> str:
    """The report as JSON, with its schema_version first."""
    fields = dataclasses.asdict(report)
    return json.dumps({"schema_version": fields.pop("schema_version"), **fields}, indent=2) + "\n"


def _as_json_value(value: Any) -> object:
    """A dataclass as a dict, with its class's name if it is an Event, or a sequence as a list."""
    if not dataclasses.is_dataclass(value):
        return list(value)
    if isinstance(value, Event):
        return {"event": type(value).__name__, **vars(value)}
    return vars(value)


def evidence_to_json(evidence: Evidence) -> str:
    """The evidence as JSON, without the debug folder's own path."""
    options = dataclasses.replace(evidence.options, debug=None)
    without_path = dataclasses.replace(evidence, options=options)
    return json.dumps(without_path, default=_as_json_value, indent=1)


def _is_no_value(value: object) -> bool:
    """Whether a JSON value is null, NaN or infinite."""
    return value is None or (type(value) is float and not math.isfinite(value))


def _rebuild_dataclass(kind: type, saved: dict[str, object], where: str) -> object:
    """Make a dataclass from its saved fields. Keys that it has no field for are ignored."""
    for field in dataclasses.fields(kind):
        is_required = (
            field.default is dataclasses.MISSING and field.default_factory is dataclasses.MISSING
        )
        if is_required and field.name not in saved:
            raise ValueError(f"{where}.{field.name} is missing")
    values = {
        name: _rebuild(hint, saved[name], f"{where}.{name}")
        for name, hint in _type_hints(kind).items()
        if name in saved
    }
    return kind(**values)


def _rebuild(kind: object, value: object, where: str) -> Any:
    """Turn a parsed JSON value into one of the type that the annotation `kind` describes.

    Raises ValueError if it does not fit. `where` is the value's path, for that message.
    """
    origin = typing.get_origin(kind)
    inner = typing.get_args(kind)
    if origin is types.UnionType:  # Each saved union is `X | None`.
        is_absent = _is_no_value(value) or (type(value) is list and any(map(_is_no_value, value)))
        return None if is_absent else _rebuild(inner[0], value, where)
    if origin is typing.Literal and value in inner:
        return value
    if kind is Event and type(value) is dict:
        kind = Event.kinds.get(str(value.get("event")))
    if origin is Sequence:
        origin = tuple
        inner = (*inner, ...)
    if origin is tuple and type(value) is list and (inner[-1] is ... or len(inner) == len(value)):
        return tuple(
            _rebuild(inner[0], item, f"{where}[{position}]") for position, item in enumerate(value)
        )
    if origin is dict and type(value) is dict:
        # A tool that sorts keys must not change the order of the verdicts.
        keys = [key for key in START_METHODS if key in value] + list(value)
        return {key: _rebuild(inner[1], value[key], f"{where}.{key}") for key in keys}
    if isinstance(kind, type) and dataclasses.is_dataclass(kind) and type(value) is dict:
        return _rebuild_dataclass(kind, value, where)
    if _is_no_value(value):
        raise ValueError(f"{where} is {json.dumps(value)}, and must have a value")
    if type(value) is kind or (kind is float and type(value) is int):
        return value
    raise ValueError(f"{where} has the wrong type")


def from_json(data: bytes | str, name: str = "This") -> Report:
    """Parse a saved report. If it is none, raise a UsageError that calls it `name`."""
    try:
        document = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{name} is not JSON, or is cut off: {error}.") from None
    version = document.get("schema_version") if isinstance(document, dict) else None
    if type(version) is not int or version < 1:
        raise UsageError(f"{name} is not a loaderdoctor report: it has no schema_version.")
    if version > SCHEMA_VERSION:
        raise UsageError(
            f"{name} has format version {version}, and this loaderdoctor reads up to "
            f"{SCHEMA_VERSION}. Upgrade it."
        )
    try:
        report: Report = _rebuild(Report, document, "report")
        levels = {report.fail_on, *(finding.severity for finding in report.findings)}
        if not levels <= set(SEVERITIES) or not set(report.start_methods.values()) <= set(VERDICTS):
            raise ValueError("it has an unknown severity or verdict")
    except ValueError as error:
        raise UsageError(f"{name} is not a loaderdoctor report: {error}.") from None
    return report


def _read(path: Path) -> bytes:
    """The file's bytes. Raises UsageError if it cannot be read, or is too large."""
    try:
        with path.open("rb") as file:
            data = file.read(LARGEST_FILE + 1)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    if len(data) > LARGEST_FILE:
        raise UsageError(f"{path} is over {LARGEST_FILE // 10**6} MB, too large for a report.")
    return data


def read_report(path: Path) -> Report:
    return from_json(_read(path), str(path))


def read_evidence(path: Path) -> Evidence:
    data = _read(path)
    try:
        return _rebuild(Evidence, json.loads(data), "evidence")
    except (ValueError, RecursionError) as error:
        advice = "The report beside it still opens"
        raise UsageError(f"{path} is not this version's evidence: {error}. {advice}.") from None
