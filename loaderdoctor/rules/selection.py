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


def _matches(entry: str, finding: Finding) -> bool:
    """An entry is RULE or RULE:PATH. A path covers what is inside it, and * matches anything."""
    rule, _, path = entry.partition(":")
    if rule != finding.rule or not path:
        return rule == finding.rule
    pattern = ".*".join(map(re.escape, path.strip().replace('"', "'").split("*")))
    paths = (finding.path or "", *finding.also_at)
    return all(re.fullmatch(rf"{pattern}([.\[].*)?", one) for one in paths)


def is_wanted(finding: Finding, options: CheckOptions) -> bool:
    ignored = any(_matches(entry, finding) for entry in options.ignore)
    return not ignored and finding.rule in (options.select or RULES)


def filtered(report: Report, options: CheckOptions) -> Report:
    findings = tuple(finding for finding in report.findings if is_wanted(finding, options))
    ignored = report.ignored + len(report.findings) - len(findings)
    return replace(report, findings=findings, ignored=ignored)
