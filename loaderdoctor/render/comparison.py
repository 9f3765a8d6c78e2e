"""Two reports side by side, which settles "it works on my machine"."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from loaderdoctor.model.report import Report
from loaderdoctor.model.words import counted, method_name, size
from loaderdoctor.render import figures
from loaderdoctor.render.terminal import COLOURS, Page, Piece, elided

_ABSENT = "-"


class Row(NamedTuple):
    label: str
    left: str
    right: str


def _setup(report: Report) -> dict[str, str]:
    machine = report.environment
    return {
        "target": report.target,
        "platform": machine.platform,
        "Python": machine.python,
        "torch": machine.torch,
        **machine.libraries,
        "loaderdoctor": machine.loaderdoctor,
        "default start method": machine.default_start_method,
        "cores": f"{machine.cores:g}",
        "memory": size(machine.memory_bytes),
        "shared memory": size(machine.shared_memory_bytes)
        if machine.shared_memory_bytes
        else _ABSENT,
    }


def _verdicts(report: Report) -> dict[str, str]:
    return {method_name(method): one for method, one in report.start_methods.items()}


def _findings(report: Report) -> dict[str, str]:
    return {
        " ".join(filter(None, (finding.rule, finding.path, finding.loader))): finding.severity
        for finding in report.findings
    }


def _rates(report: Report) -> dict[str, str]:
    rows = {
        counted(point.workers, "worker"): "failed"
        if point.problem
        else figures.number(point.samples_per_second)
        for point in report.points
    }
    if report.benchmark:
        rows["device"] = "simulated" if report.benchmark.simulated else report.benchmark.device
        rows["step"] = report.benchmark.step or "none"
    if report.recommended:
        rows["recommended"] = counted(report.recommended.workers, "worker")
    return rows


_SECTIONS: dict[str, Callable[[Report], dict[str, str]]] = {
    "Setup": _setup,
    "Verdicts": _verdicts,
    "Findings": _findings,
    "Samples a second": _rates,
}


def _counts_first(label: str) -> float:
    number = label.partition(" ")[0]
    return int(number) if number.isdecimal() else float("inf")


def sections(first: Report, second: Report) -> Iterator[tuple[str, list[Row]]]:
    for title, facts in _SECTIONS.items():
        left, right = facts(first), facts(second)
        labels = sorted({**left, **right}, key=_counts_first)
        if labels:
            yield (
                title,
                [Row(one, left.get(one, _ABSENT), right.get(one, _ABSENT)) for one in labels],
            )


def render(
    first: Report, second: Report, names: tuple[str, str], width: int = 80, colour: bool = False
) -> str:
    page, column = Page(width), max(12, (width - 8) // 4)
    label_width = width - 2 * column - 7

    def line(mark: str, label: str, *values: str, style: str = "") -> None:
        if len(label) > label_width:
            page.line(f"{mark} ", (label, style))
            mark = label = " "
        cells: list[Piece] = [
            (f"  {elided(value, column):{column}}", style or COLOURS.get(value, ""))
            for value in values
        ]
        page.line(f"{mark} ", (f"{label:{label_width}}", style), *cells)

    for title, rows in sections(first, second):
        page.blank()
        line(" ", title, *names, style="bold")
        for row in rows:
            line(" " if row.left == row.right else "*", *row)
    page.blank()
    page.line(("* marks what differs.", "dim"))
    return page.text(colour)
