"""Reports and evidence as JSON, and back. docs/json.md describes the format."""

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
from loaderdoctor.model.evidence import Event, Evidence
from loaderdoctor.model.options import START_METHODS
from loaderdoctor.model.report import SCHEMA_VERSION, SEVERITIES, VERDICTS, Report

LARGEST_FILE = 200_000_000
_hints = functools.cache(typing.get_type_hints)


def to_json(report: Report) -> str:
    fields = dataclasses.asdict(report)
    return json.dumps({"schema_version": fields.pop("schema_version"), **fields}, indent=2) + "\n"


def _fields(value: Any) -> Any:
    if not dataclasses.is_dataclass(value):
        return list(value)
    return (
        {"event": type(value).__name__, **vars(value)} if isinstance(value, Event) else vars(value)
    )


def evidence_to_json(evidence: Evidence) -> str:
    """The folder's own path is left out."""
    options = dataclasses.replace(evidence.options, debug=None)
    return json.dumps(dataclasses.replace(evidence, options=options), default=_fields, indent=1)


def _is_no_value(value: Any) -> bool:
    return value is None or (type(value) is float and not math.isfinite(value))


def _rebuild(kind: Any, value: Any, where: str) -> Any:
    origin, inner = typing.get_origin(kind), typing.get_args(kind)
    if origin is types.UnionType:
        is_absent = _is_no_value(value) or (type(value) is list and any(map(_is_no_value, value)))
        return None if is_absent else _rebuild(inner[0], value, where)
    if origin is typing.Literal and value in inner:
        return value
    if kind is Event and type(value) is dict:
        kind = Event.kinds.get(str(value.get("event")))
    if origin is Sequence:
        origin, inner = tuple, (*inner, ...)
    if origin is tuple and type(value) is list and (inner[-1] is ... or len(inner) == len(value)):
        return tuple(_rebuild(inner[0], item, f"{where}[{at}]") for at, item in enumerate(value))
    if origin is dict and type(value) is dict:
        # A tool that sorts keys must not change the order of the verdicts.
        keys = [key for key in START_METHODS if key in value] + list(value)
        return {key: _rebuild(inner[1], value[key], f"{where}.{key}") for key in keys}
    if isinstance(kind, type) and dataclasses.is_dataclass(kind) and type(value) is dict:
        for field in dataclasses.fields(kind):
            has_default = (field.default, field.default_factory) != (dataclasses.MISSING,) * 2
            if field.name not in value and not has_default:
                raise ValueError(f"{where}.{field.name} is missing")
        known = (pair for pair in _hints(kind).items() if pair[0] in value)
        return kind(
            **{name: _rebuild(hint, value[name], f"{where}.{name}") for name, hint in known}
        )
    if _is_no_value(value):
        raise ValueError(f"{where} is {json.dumps(value)}, and must have a value")
    if type(value) is kind or (kind is float and type(value) is int):
        return value
    raise ValueError(f"{where} has the wrong type")


def from_json(data: bytes | str, name: str = "This") -> Report:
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
