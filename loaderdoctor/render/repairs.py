"""The words for what `fix` did, which the terminal and HTML reports both lay out."""

from loaderdoctor.model.repairs import Declined, Repair
from loaderdoctor.model.report import Report
from loaderdoctor.model.words import counted, listed

_TONES = {"+": "added", "-": "removed", "@": "position"}


def title(item: Repair | Declined) -> str:
    return f"[{item.rule}] {item.path or ''}".strip()


def diff_lines(repair: Repair) -> list[tuple[str, str]]:
    """Each with "file", "position", "added", "removed" or nothing."""
    lines = repair.diff.removesuffix("\n").split("\n")
    is_name = [line.startswith(("--- a/", "+++ b/")) for line in lines]
    return [
        (line, "file" if name else _TONES.get(line[:1], ""))
        for line, name in zip(lines, is_name, strict=True)
    ]


def outcome(report: Report) -> str:
    fixing = report.fixing
    assert fixing
    if fixing.problem:
        return fixing.problem
    if not report.repairs:
        return "No file was changed." if fixing.declined else "There is nothing to repair."
    repairs = counted(len(report.repairs), "repair")
    if fixing.written:
        return f"Wrote {repairs} to {listed(fixing.written)}."
    flag = "`apply=True`" if report.from_python else "--apply"
    return (
        f"Proved {repairs}, and changed no file. The verdicts are for the patched copy, "
        f"which {flag} writes."
    )
