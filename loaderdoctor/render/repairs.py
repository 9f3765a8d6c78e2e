"""The words for what `fix` did, which the terminal and HTML reports both lay out.

It runs in the supervisor.
"""

from loaderdoctor.model.repairs import Declined, Repair
from loaderdoctor.model.report import Report
from loaderdoctor.model.words import counted, listed

_TONES = {"+": "added", "-": "removed", "@": "position"}


def title(item: Repair | Declined) -> str:
    return f"[{item.rule}] {item.path or ''}".strip()


def _tone(line: str) -> str:
    if line.startswith(("--- a/", "+++ b/")):
        return "file"
    return _TONES.get(line[:1], "")


def diff_lines(repair: Repair) -> list[tuple[str, str]]:
    """Each line of the diff, with its tone: "file", "position", "added", "removed" or none."""
    lines = repair.diff.removesuffix("\n").split("\n")
    return [(line, _tone(line)) for line in lines]


def outcome(report: Report) -> str:
    """What `fix` did, in a sentence or two: what it wrote or proved, or why it did neither."""
    fixing = report.fixing
    assert fixing
    if fixing.problem:
        return fixing.problem
    if not report.repairs and (fixing.declined or report.interrupted):
        return "No file was changed."
    if not report.repairs:
        notes = " A note gets no repair." if report.findings else ""
        return f"There is nothing to repair.{notes}"
    repairs = counted(len(report.repairs), "repair")
    if fixing.written:
        return f"Wrote {repairs} to {listed(fixing.written)}."
    flag = "`apply=True`" if report.from_python else "--apply"
    return (
        f"Proved {repairs}, and changed no file. The verdicts are for the patched copy, "
        f"which {flag} writes."
    )
