"""Sets two reports side by side, which settles "it works on my machine".

It runs in the user's own process, for the `show` command.
"""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

from loaderdoctor.model.report import Finding, Report
from loaderdoctor.model.watched import WatchedLoader
from loaderdoctor.model.words import counted, duration, method_name, size
from loaderdoctor.render import figures, timeline
from loaderdoctor.render.headline import headline
from loaderdoctor.render.next_step import NextStep, next_step
from loaderdoctor.render.terminal import COLOURS, Page, Piece, elided
from loaderdoctor.render.text import write_next_step
from loaderdoctor.targets.roles import short_name

_ABSENT = "-"
_SETUP = "Setup"
_JOB_TIME = "time"
_TIME_NOISE = 0.1
_WAIT_NOISE = 0.05
"""Two runs of one job may differ by this much in the share of time that it waits."""


class Row(NamedTuple):
    """One fact, as each of two reports has it."""

    label: str
    left: str
    right: str
    differs: bool
    message: str = ""
    """What a finding says."""


class Comparison(NamedTuple):
    """Two reports side by side, in the order in which that is read."""

    heading: str
    answers: list[str]
    """Each report's own headline."""
    warnings: list[str]
    sections: list[tuple[str, list[Row]]]
    """Titles and rows. The setup has only the rows that differ."""
    same_setup: list[Row]
    next_step: NextStep


def _setup(report: Report) -> dict[str, str]:
    """The report's target, machine and versions, by label."""
    machine = report.environment
    datasets = [loader.name for loader in report.loaders]
    if report.benchmark:
        datasets.append(report.benchmark.loader)
    if report.watched:
        datasets += [loader.name for loader in report.watched.loaders]
    shared_memory = size(machine.shared_memory_bytes) if machine.shared_memory_bytes else _ABSENT
    return {
        "target": report.target,
        "dataset": ", ".join(dict.fromkeys(datasets)) or _ABSENT,
        "platform": machine.platform,
        "Python": machine.python,
        "torch": machine.torch,
        **machine.libraries,
        "loaderdoctor": machine.loaderdoctor,
        "default start method": machine.default_start_method,
        "cores": f"{machine.cores:g}",
        "memory": size(machine.memory_bytes),
        "shared memory": shared_memory,
    }


def _verdicts(report: Report) -> dict[str, str]:
    return {method_name(method): verdict for method, verdict in report.start_methods.items()}


def _name(finding: Finding) -> str:
    """The label that matches a finding across reports. It lacks the line, which a repair moves."""
    loader = re.sub(r"^\S+:\d+ ", "", finding.loader)
    return " ".join(filter(None, (finding.rule, finding.path, loader)))


def _findings(report: Report, other: Report) -> dict[str, str]:
    """The state in `report` of each finding of either report, by its name.

    One that only `other` has counts as gone only if this report looked for it.
    """
    has_unlisted_ignored = report.ignored > len(report.ignored_findings)
    states = {}
    for finding in other.findings:
        verdicts = {report.start_methods.get(method, "skipped") for method in finding.start_methods}
        has_looked = verdicts - {"skipped"} or (not report.loaders and not other.loaders)
        names = [short_name(loader.label) for loader in report.loaders]
        lacks_loader = finding.loader and any(names) and short_name(finding.loader) not in names
        if not has_looked or lacks_loader or finding.rule in report.rules_not_applied:
            states[_name(finding)] = "not checked"
        else:
            states[_name(finding)] = "maybe ignored" if has_unlisted_ignored else _ABSENT
    states |= {_name(finding): "ignored" for finding in report.ignored_findings}
    return states | {_name(finding): finding.severity for finding in report.findings}


def _rates(report: Report) -> dict[str, str]:
    """The benchmark's rate for each worker count, and its device, step and advice, by label."""
    rows = {}
    for point in report.points:
        rate = "failed" if point.problem else figures.number(point.samples_per_second)
        if point.interval and not point.problem:
            low, high = point.interval
            rate += f" +-{figures.number((high - low) / 2)}"
        rows[counted(point.workers, "worker")] = rate
    if report.benchmark:
        rows["device"] = "simulated" if report.benchmark.simulated else report.benchmark.device
        rows["step"] = report.benchmark.step or "none"
    if report.recommended:
        rows["recommended"] = counted(report.recommended.workers, "worker")
    return rows


def _watched_loaders(report: Report) -> dict[str, WatchedLoader]:
    """A watched job's loaders by their short names, each on the rank that waited longest."""
    groups = timeline.by_loader(report.watched) if report.watched else []
    return {short_name(ranks[0].label): timeline.longest_waiting(ranks) for ranks in groups}


def _job(report: Report) -> dict[str, str]:
    """How a watched job ended and how each of its loaders did, by label."""
    if not report.watched:
        return {}
    code = report.watched.exit_code
    rows = {
        "exit code": "still running" if code is None else str(code),
        _JOB_TIME: duration(report.watched.seconds),
    }
    for name, loader in _watched_loaders(report).items():
        rows[f"{name} workers"] = str(loader.workers)
        rows[f"{name} batches"] = f"{loader.batches:,}"
        rows[f"{name} waiting"] = f"{loader.wait_share:.0%}"
    return rows


def _within_noise(first: Report, second: Report) -> set[str]:
    """The labels of the figures that neither report has clearly higher."""
    theirs = {point.workers: point for point in second.points if point.samples_per_second}
    labels = set()
    for ours in first.points:
        other = theirs.get(ours.workers)
        if ours.samples_per_second and other and not (ours.beats(other) or other.beats(ours)):
            labels.add(counted(ours.workers, "worker"))
    if first.watched and second.watched:
        seconds = first.watched.seconds, second.watched.seconds
        if math.isclose(*seconds, rel_tol=_TIME_NOISE):
            labels.add(_JOB_TIME)
    their_loaders = _watched_loaders(second)
    for name, loader in _watched_loaders(first).items():
        if (
            name in their_loaders
            and abs(loader.wait_share - their_loaders[name].wait_share) < _WAIT_NOISE
        ):
            labels.add(f"{name} waiting")
    return labels


def _counts_first(label: str) -> float:
    """A sort key that puts labels such as "4 workers" first, in order of their number."""
    number = label.partition(" ")[0]
    return int(number) if number.isdecimal() else float("inf")


def _sections(first: Report, second: Report) -> Iterator[tuple[str, list[Row]]]:
    """Yield the title and the rows of each part of the comparison that has any."""
    alike = _within_noise(first, second)
    messages = {_name(finding): finding.message for finding in (*first.findings, *second.findings)}
    for title, left, right in (
        ("Findings", _findings(first, second), _findings(second, first)),
        ("Verdicts", _verdicts(first), _verdicts(second)),
        ("The job", _job(first), _job(second)),
        ("Samples a second", _rates(first), _rates(second)),
        (_SETUP, _setup(first), _setup(second)),
    ):
        rows = []
        for label in sorted({**left, **right}, key=_counts_first):
            left_value = left.get(label, _ABSENT)
            right_value = right.get(label, _ABSENT)
            is_timed_once = label[0].isdigit() and _ABSENT in (left_value, right_value)
            differs = left_value != right_value and label not in alike and not is_timed_once
            rows.append(Row(label, left_value, right_value, differs, messages.get(label, "")))
        if rows:
            yield title, rows


def _warnings(named: list[tuple[str, Report]]) -> Iterator[str]:
    """What would make the comparison mislead."""
    for name, report in named:
        if report.benchmark and report.benchmark.noisy:
            yield f"{name}: {figures.noise(report.benchmark)}"
    steps = {name: report.benchmark.step for name, report in named if report.benchmark}
    with_step = [name for name, step in steps.items() if step]
    if len(steps) == 2 and len(with_step) == 1:
        yield f"Only {with_step[0]} includes a training step, so follow its advice."
    if any("..." in report.target for _, report in named):
        yield "A report does not keep a command's arguments, so those may differ too."


def compare(first: Report, second: Report, names: tuple[str, str]) -> Comparison:
    """The comparison of two reports. Its next step is the second's."""
    sections = dict(_sections(first, second))
    count = sum(row.differs for rows in sections.values() for row in rows)
    # Two targets whose arguments are hidden may differ in those.
    same_setup = [row for row in sections[_SETUP] if not row.differs and "..." not in row.left]
    sections[_SETUP] = [row for row in sections[_SETUP] if row.differs]
    named = list(zip(names, (first, second), strict=True))
    answers = [f"{name}: {headline(report).title}." for name, report in named]
    if gone := sum(row.right == _ABSENT for row in sections.get("Findings", [])):
        answers.append(f"{names[1]} no longer has {counted(gone, 'finding')} of {names[0]}.")
    step = next_step(second)
    return Comparison(
        heading=f"{names[0]} against {names[1]}: {counted(count, 'difference')}",
        answers=answers,
        warnings=list(_warnings(named)),
        sections=[(title, rows) for title, rows in sections.items() if rows],
        same_setup=same_setup,
        next_step=step._replace(advice=f"This is for the code of {names[1]}. {step.advice}"),
    )


def render(
    first: Report, second: Report, names: tuple[str, str], width: int = 80, colour: bool = False
) -> str:
    """The comparison as text for a terminal."""
    page = Page(width)
    column_width = max(12, (width - 8) // 4)
    label_width = width - 2 * column_width - 7

    def line(mark: str, label: str, *values: str, style: str = "") -> None:
        """Write one row. A label that is too long for its column gets a line of its own."""
        if len(label) > label_width:
            page.line(f"{mark} ", (label, style))
            mark = label = " "
        cells: list[Piece] = [
            (f"  {elided(value, column_width):{column_width}}", style or COLOURS.get(value, ""))
            for value in values
        ]
        page.line(f"{mark} ", (f"{label:{label_width}}", style), *cells)

    short_names = elided(names[0], width - 10), elided(names[1], width - 10)
    compared = compare(first, second, short_names)
    page.paragraph(compared.heading, indent=0, style="bold")
    for answer in compared.answers:
        page.paragraph(answer)
    for warning in compared.warnings:
        page.paragraph(warning, style="bold yellow")
    for title, rows in compared.sections:
        page.blank()
        line(" ", title, *names, style="bold")
        for row in rows:
            line("*" if row.differs else " ", row.label, row.left, row.right)
            page.paragraph(row.message, indent=4, style="dim")
    page.blank()
    if compared.same_setup:
        same = ", ".join(row.label for row in compared.same_setup)
        page.paragraph(f"The same in both: {same}.", indent=0, style="dim")
    page.paragraph(
        "* marks what differs. Figures within the noise count as the same.", indent=0, style="dim"
    )
    write_next_step(page, compared.next_step)
    return page.text(colour)
