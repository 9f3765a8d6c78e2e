"""Wording that every format shares. It runs in the supervisor or the watcher."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from loaderdoctor.model import report as model
from loaderdoctor.model.frameworks import FRAMEWORKS, TORCH
from loaderdoctor.model.options import NO_WORKERS
from loaderdoctor.model.words import counted, listed, method_name, size
from loaderdoctor.render.timeline import slowest_for_training
from loaderdoctor.targets.roles import location_and_name, short_name

_WHERE_DEFAULT = {
    "fork": "Linux up to Python 3.13",
    "spawn": "Windows, macOS",
    "forkserver": "Linux from Python 3.14",
}
_UNPRINTABLE = re.compile(
    "[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)


def printable(text: str) -> str:
    """The text with control characters spelled out, which could act on a terminal or break XML."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def _unit(loader: model.LoaderReport) -> str:
    """What one item of the dataset is called: a batch if it makes its own, or else a sample."""
    return "batch" if loader.own_batch_size else "sample"


def loader_title(loader: model.LoaderReport) -> str:
    """A line such as "Frames: 64 samples, batches of 4, checked with 2 workers"."""
    facts = ["a transform"] if loader.shape == "transform" else []
    if loader.shape == "stream":
        facts.append("a stream")
    if loader.samples is not None:
        facts.append(counted(loader.samples, _unit(loader)))
    if loader.own_batch_size:
        facts.append(f"its own batches of {loader.own_batch_size:,}")
    elif loader.batch_size:
        facts.append(f"batches of {loader.batch_size:,}")
    if loader.workers:
        facts.append(f"checked with {counted(loader.workers, 'worker')}")
    if loader.ranks:
        facts.append(f"on each of {counted(len(loader.ranks), 'rank')}")
    label = f" ({loader.label})" if loader.label else ""
    return f"{loader.name}{label}: {', '.join(facts)}"


def name_among(loader: model.LoaderReport, loaders: Sequence[model.LoaderReport]) -> str:
    """What goes before a sentence about one of the loaders that share a table: "val_loader: "."""
    return f"{short_name(loader.label)}: " if len(loaders) > 1 else ""


def coverage_text(coverage: model.Coverage, unit: str) -> str:
    """How much of an epoch was read, in words."""
    read = coverage.samples_read
    if coverage.complete:
        return f"whole epoch, {counted(read, unit)}"
    if coverage.samples:
        return f"{read:,} of {counted(coverage.samples, unit)} read"
    return f"first {counted(read, unit)} read"


def has_note_where_unused(method: str, loader: model.LoaderReport, report: model.Report) -> bool:
    """Whether the loader's code asks for another start method, and only this one has some note.

    Such a note may be a failure, so the verdict "ok" does not mean that the method works.
    """
    return bool(loader.pinned_method) and any(
        loader.label in (finding.loader, *finding.also_in)
        and method in finding.start_methods
        and not {loader.pinned_method, NO_WORKERS} & set(finding.start_methods)
        for finding in report.findings
    )


def verdict_text(method: str, loader: model.LoaderReport, report: model.Report) -> tuple[str, str]:
    """A row's verdict in words, and the verdict whose colour it takes."""
    verdict = loader.start_methods[method]
    if verdict == "ok" and has_note_where_unused(method, loader, report):
        return "see note", "skipped"
    if verdict == "ok" and method in loader.partly_checked:
        return "partly ok", "skipped"
    return verdict, verdict


def shown_verdicts(loader: model.LoaderReport) -> dict[str, str]:
    """The verdict by start method, without those that the loader's framework does not use."""
    offered = (NO_WORKERS, loader.pinned_method, *FRAMEWORKS[loader.framework].start_methods)
    return {
        method: verdict for method, verdict in loader.start_methods.items() if method in offered
    }


def _amount_read(method: str, loaders: Sequence[model.LoaderReport]) -> str:
    """How much of the loaders was read under a start method, in words, or "" if nothing was."""
    coverages = [loader.coverage[method] for loader in loaders if method in loader.coverage]
    least = min((coverage.samples_read for coverage in coverages), default=0)
    if not least:
        return ""
    if len(loaders) == 1:
        return coverage_text(coverages[0], _unit(loaders[0]))
    if all(coverage.complete for coverage in coverages):
        return "whole epochs"
    return f"{least:,} or more read from each"


def method_remark(
    method: str, loaders: Sequence[model.LoaderReport], environment: model.Environment
) -> str:
    """The words beside a start method's verdict: where it is used, and how much was read.

    The loaders are those that share a table.
    """
    loader = loaders[0]
    where = _WHERE_DEFAULT.get(method, "")
    if loader.framework != TORCH and method != NO_WORKERS:
        where = "in use" if method == (loader.pinned_method or "fork") else "not used by your code"
    elif loader.pinned_method and method != NO_WORKERS:
        where = (
            "your code asks for it" if method == loader.pinned_method else "not used by your code"
        )
    elif method == environment.default_start_method:
        where = "the default here"
    return "; ".join(filter(None, (where, _amount_read(method, loaders))))


def environment_text(environment: model.Environment) -> str:
    """The report's last line, with the versions, the machine and the default start method."""
    versions = {"torch": environment.torch, **environment.libraries}
    libraries = ", ".join(f"{name} {version}" for name, version in versions.items() if version)
    return (
        f"loaderdoctor {environment.loaderdoctor}, Python {environment.python}, "
        f"{libraries}; {environment.platform}, "
        f"{environment.cores:g} {'core' if environment.cores == 1 else 'cores'}, "
        f"{size(environment.memory_bytes)}; default start method {environment.default_start_method}"
    )


def short_type(name: str) -> str:
    """A type's name, without the functions that it was defined in."""
    return name.rpartition("<locals>.")[2]


def _named(noun: str, names: Sequence[object]) -> str:
    """A noun with its names, such as "rank 0" or "ranks 0 and 1"."""
    plural = noun if len(names) == 1 else f"{noun}s"
    return f"{plural} {listed(names)}"


def scope(finding: model.Finding) -> str:
    """Where a finding applies."""
    places = [listed(map(method_name, finding.start_methods))] if finding.start_methods else []
    if finding.loader:
        labels = [finding.loader, *finding.also_in]
        names = list(dict.fromkeys(map(short_name, labels)))
        location, name = location_and_name(finding.loader)
        if len(labels) == 1 and location:
            places.append(f"{name} at {location}")
        else:
            places.append(_named("loader", names if len(names) == len(labels) > 1 else labels))
    if finding.ranks:
        places.append(_named("rank", finding.ranks))
    return "; ".join(places)


def also_at(finding: model.Finding) -> str:
    """The finding's other paths in words, with a count of those that are not listed."""
    more = finding.count - 1 - len(finding.also_at)
    if not finding.also_at:
        return ""
    return listed([*finding.also_at, f"{more:,} more"] if more > 0 else finding.also_at)


def is_of_command(report: model.Report) -> bool:
    return "--" in report.target_words


def job_failed(report: model.Report) -> bool:
    return bool(report.watched and report.watched.exit_code)


def is_partly_checked(report: model.Report) -> bool:
    return any(loader.partly_checked for loader in report.loaders)


def _without_findings(report: model.Report) -> str:
    """What the tally says when there is no finding to count."""
    if report.ran_nothing:
        return "Nothing could be checked with workers"
    if report.missed_training:
        return "The training loader was not reached"
    if job_failed(report):
        return "The job did not succeed, and no loader was seen to cause that"
    if report.command_failed:
        return "The command failed, and the check did not find why"
    if report.watched and slowest_for_training(report.watched):
        return "No faults found, but the loop waits for its data"
    if is_partly_checked(report):
        return "No problems found in what could be checked"
    return "No problems found"


def tally(report: model.Report) -> str:
    """A sentence that counts the findings by severity, or says that there are none."""
    severities = Counter(finding.severity for finding in report.findings)
    counts = [counted(severities[level], level) for level in model.SEVERITIES if severities[level]]
    text = ", ".join(counts) or _without_findings(report)
    if report.ignored:
        text += f" ({report.ignored:,} ignored)"
    if report.fixing and report.repairs and not report.fixing.written:
        text = f"In the patched copy: {text.lower()}"
    if report.interrupted:
        return f"Interrupted. So far: {text.lower()}."
    return f"{text}."


def sampling_hint(report: model.Report) -> str:
    """A sentence on how to read every sample, or "" if that would read no more."""
    full = "`full=True`" if report.from_python else "--full"
    return f"{full} reads every sample." if is_sampled(report) and not report.chosen_samples else ""


def is_sampled(report: model.Report) -> bool:
    """Whether --full would have read more."""
    return any(
        not coverage.complete
        and coverage.samples_read < (coverage.samples or math.inf)
        and loader.start_methods[method] in ("ok", "warn")
        for loader in report.loaders
        for method, coverage in loader.coverage.items()
    )


def plain_finding(finding: model.Finding) -> str:
    """A finding as one block of plain text, for the formats that take it so."""
    lines = [f"[{finding.rule}] {finding.message}"]
    if finding.source:
        lines.append(f"{finding.source.location}: {finding.source.code}")
    if finding.detail:
        lines.append(finding.detail)
    if finding.also_at:
        lines.append(f"Also at: {also_at(finding)}")
    if where := scope(finding):
        lines.append(f"Under: {where}")
    if finding.symptom:
        lines.append(f"You see: {finding.symptom}")
    lines.append(f"Fix: {finding.fix}")
    if finding.fix_code:
        lines.append(finding.fix_code)
    return "\n".join(lines)


def without_repeated_code(findings: Iterable[model.Finding]) -> Iterator[model.Finding]:
    """Yield the findings. One whose fix has the code of an earlier one refers to that instead."""
    shown: set[str] = set()
    for finding in findings:
        if finding.fix_code and finding.fix_code in shown:
            yield replace(finding, fix=f"{finding.fix} The code is above.", fix_code="")
        else:
            shown.add(finding.fix_code)
            yield finding
