"""What is sent to workers, as rows. Parts with no finding inside are folded away.

It runs in the supervisor.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from loaderdoctor.model.report import Finding, LoaderReport, Part, Report
from loaderdoctor.model.words import counted, is_within, size
from loaderdoctor.render.phrases import short_type, shown_verdicts, verdict_text

_FOLDED = ("ok", "not loaded")
_ABOUT_SAMPLES = ("sample-fails", "collate-fails", "worker-crash", "worker-hang", "outlier-batch")


class Row(NamedTuple):
    """One part that is sent to workers, as a row of the table."""

    name: str
    """Its path from the part that holds it."""
    depth: int
    type_name: str
    result: str
    """The result of its pickling round trip, or the rule that found something inside it."""
    tone: str
    """The result or severity whose colour the row takes."""
    size: str
    is_culprit: bool = False


def _size(part: Part) -> str:
    shared = f" + {size(part.shared_bytes)} shared" if part.shared_bytes else ""
    return f"{size(part.pickled_bytes)}{shared}"


def _culprits(loader: LoaderReport, report: Report) -> list[tuple[str, Finding]]:
    """Each path in the loader's parts that an error or warning blames, with that finding.

    A bad sample is in no part, and a worker_init_fn that is named beside a generator is fine.
    """
    found = {}
    for finding in report.findings:
        if not finding.is_in(loader.label):
            continue
        if finding.severity == "note" or finding.rule in _ABOUT_SAMPLES:
            continue
        other_paths = [path for path in finding.also_at if path != "worker_init_fn"]
        for path in (finding.path or "", *other_paths):
            is_sample = path.startswith("dataset[") and loader.parts[0].result == "ok"
            if not is_sample:
                found[path] = finding
    return list(found.items())


def all_rows(loader: LoaderReport, report: Report) -> Iterator[Row]:
    """Yield a row for each part, and one for each culprit inside it that is not itself a part."""
    culprits = _culprits(loader, report) if loader.parts else []
    holders: list[str] = []
    for part in loader.parts:
        del holders[part.depth :]
        name = part.path.removeprefix(holders[-1]) if holders else part.path
        holders.append(part.path)
        inside = [(path, finding) for path, finding in culprits if is_within(path, part.path)]
        result = tone = part.result
        if inside and part.result in _FOLDED:
            _, first_finding = inside[0]
            result = first_finding.rule
            tone = first_finding.severity
        is_culprit = any(path == part.path for path, _ in inside)
        yield Row(
            name=name,
            depth=part.depth,
            type_name=short_type(part.type_name),
            result=result,
            tone=tone,
            size=_size(part),
            is_culprit=is_culprit,
        )
        deeper_paths = [deeper.path for deeper in loader.parts if deeper.depth > part.depth]
        for path, finding in inside:
            if path != part.path and not any(is_within(path, other) for other in deeper_paths):
                yield Row(
                    name=path.removeprefix(part.path),
                    depth=part.depth + 1,
                    type_name="",
                    result=finding.rule,
                    tone=finding.severity,
                    size="",
                    is_culprit=True,
                )


def faulty_rows(loader: LoaderReport, report: Report) -> list[Row]:
    return [row for row in all_rows(loader, report) if row.result not in _FOLDED]


def summary(loader: LoaderReport, report: Report) -> str:
    """A sentence on the parts that `faulty_rows` leaves out, or "" if it leaves out none."""
    results = [row.result for row in all_rows(loader, report)]
    folded = sum(result in _FOLDED for result in results)
    if folded < len(results):
        return f"Not shown: {counted(folded, 'other part')}." if folded else ""
    largest = max(loader.parts, key=lambda part: part.pickled_bytes + part.shared_bytes)
    trip = "No worker loaded them." if "not loaded" in results else "The round trip works."
    return f"Sent to workers: {counted(folded, 'part')}, {_size(largest)}. {trip}"


def with_same_result(report: Report) -> list[list[LoaderReport]]:
    """The report's loaders, in groups that have the same verdicts and the same faulty parts."""
    groups: dict[object, list[LoaderReport]] = defaultdict(list)
    for loader in report.loaders:
        verdicts = tuple(verdict_text(method, loader, report) for method in shown_verdicts(loader))
        faulty = tuple(row._replace(size="") for row in faulty_rows(loader, report))
        groups[loader.framework, loader.pinned_method, verdicts, faulty].append(loader)
    return list(groups.values())
