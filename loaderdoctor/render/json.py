import dataclasses
import json

from loaderdoctor.model.report import Report


def render(report: Report) -> str:
    fields = dataclasses.asdict(report)
    return json.dumps({"schema_version": fields.pop("schema_version"), **fields}, indent=2) + "\n"
