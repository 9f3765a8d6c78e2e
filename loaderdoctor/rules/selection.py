"""Which findings --select and --ignore keep."""

import re
from dataclasses import replace

from loaderdoctor.model.errors import UsageError, suggest
from loaderdoctor.model.options import CheckOptions
from loaderdoctor.model.report import Finding, Report
from loaderdoctor.rules.catalogue import RULES


def require_known_rules(options: CheckOptions) -> None:
    for name in (*options.select, *(entry.partition(":")[0] for entry in options.ignore)):
        if name not in RULES:
            hint = suggest(name, RULES) or " `loaderdoctor explain` lists the rules."
            raise UsageError(f"Unknown rule {name!r}.{hint}")


def _matches(entry: str, rule: str, path: str) -> bool:
    """An entry is RULE or RULE:PATH. A path covers what is inside it, and * matches anything."""
    name, _, wanted = entry.partition(":")
    pattern = ".*".join(map(re.escape, wanted.strip().replace('"', "'").split("*")))
    return name == rule and (not wanted or bool(re.fullmatch(rf"{pattern}([.\[].*)?", path)))


def wanted_part(finding: Finding, options: CheckOptions) -> Finding | None:
    """The finding without its ignored paths, or None if nothing is left of it."""
    paths = [finding.path or "", *finding.also_at]
    left = [
        path
        for path in paths
        if not any(_matches(entry, finding.rule, path) for entry in options.ignore)
    ]
    if finding.rule not in (options.select or RULES) or not left:
        return None
    if left == paths:
        return finding
    if "worker_init_fn" in finding.also_at:  # It is a second name for the one culprit.
        return None
    return replace(
        finding,
        path=left[0],
        message=finding.message.replace(paths[0], left[0]),
        also_at=tuple(left[1:]),
        count=finding.count - len(paths) + len(left),
    )


def filtered(report: Report, options: CheckOptions) -> Report:
    findings = tuple(filter(None, (wanted_part(finding, options) for finding in report.findings)))
    hidden = tuple(finding for finding in report.findings if not wanted_part(finding, options))
    return replace(
        report,
        findings=findings,
        ignored=report.ignored + len(hidden),
        ignored_findings=report.ignored_findings + hidden,
    )
