"""The report as text for a terminal. It runs in the supervisor or the watcher."""

from loaderdoctor.model.account import Account
from loaderdoctor.model.repairs import Repair
from loaderdoctor.model.report import Finding, LoaderReport, Report
from loaderdoctor.model.watched import Watched
from loaderdoctor.model.words import method_name
from loaderdoctor.render import accounts, parts, phrases, repairs, timeline
from loaderdoctor.render.headline import headline
from loaderdoctor.render.next_step import NextStep, next_step
from loaderdoctor.render.terminal import COLOURS, Page, Piece, elided
from loaderdoctor.render.text_benchmark import write_benchmark

_DIFF_STYLES = {"file": "bold", "position": "cyan", "added": "green", "removed": "red"}
_HEADLINE_STYLES = {"fail": "bold red", "warn": "bold yellow", "ok": "bold green"}
_FRAMES_SHOWN = 6
_EPOCHS_SHOWN = 8


def _write_parts(page: Page, loader: LoaderReport, report: Report, lead: str) -> None:
    """Write the table of faulty parts that are sent to workers, and a sentence on the rest."""
    page.blank()
    if faulty := parts.faulty_rows(loader, report):
        rows: list[list[Piece]] = [
            [(heading, "dim") for heading in ("sent to workers", "", "", "pickled")]
        ]
        result_and_size_width = max(7, *(len(row.size) for row in faulty)) + max(
            len(row.result) for row in faulty
        )
        room = page.width - 8 - result_and_size_width
        names = ["  " * row.depth + row.name for row in faulty]
        name_room = min(max(15, *map(len, names)), max(15, room - 16))
        for row, name in zip(faulty, names, strict=True):
            kind = elided(row.type_name, max(8, room - name_room))
            result = row.result, COLOURS.get(row.tone, "")
            rows.append([elided(name, name_room), kind, result, row.size])
        page.table(rows, "<<<>")
    if summary := parts.summary(loader, report):
        page.paragraph(summary if faulty else lead + summary, style="dim")


def _write_account(page: Page, loader: LoaderReport, account: Account, lead: str) -> None:
    """Write where the samples of an epoch go, by rank and worker."""
    page.blank()
    page.paragraph(accounts.summary(loader), lead)
    if rows := accounts.table_rows(account):
        headings: list[Piece] = [(heading, "dim") for heading in accounts.headings(account)]
        page.blank()
        page.table([headings, *rows], ">" * len(headings))


def _write_loaders(page: Page, loaders: list[LoaderReport], report: Report) -> None:
    """Write the titles of loaders with the same result, their verdicts, and their parts."""
    page.blank()
    for loader in loaders:
        page.paragraph(phrases.loader_title(loader), indent=0, style="bold")
        for remark in loader.remarks:
            page.paragraph(remark, indent=0)
    page.blank()
    first = loaders[0]
    rows: list[list[Piece]] = []
    for method in phrases.shown_verdicts(first):
        verdict, tone = phrases.verdict_text(method, first, report)
        shown = verdict.upper() if verdict == "fail" else verdict, COLOURS.get(tone, "dim")
        remark = phrases.method_remark(method, loaders, report.environment)
        rows.append([method_name(method), shown, remark])
    page.table(rows, "<<<")
    for loader in loaders:
        if loader.account:
            _write_account(page, loader, loader.account, phrases.name_among(loader, loaders))
    if first.parts:
        _write_parts(page, first, report, phrases.name_among(first, loaders))


def _write_stack(page: Page, finding: Finding) -> None:
    """Write the user's innermost frames, and the last two frames whoever's they are."""
    page.line(("  Stack, innermost last:", "bold"))
    yours = [frame for frame in finding.stack[:-2] if frame.yours]
    for frame in (*yours, *finding.stack[-2:])[-_FRAMES_SHOWN:]:
        style = "" if frame.yours else "dim"
        page.line((f"    {frame.location} in {frame.function}", style))
        if frame.code:
            page.line((f"      {frame.code}", style))


def write_finding(page: Page, finding: Finding) -> None:
    page.blank()
    lead = f"{finding.severity}[{finding.rule}] ", COLOURS[finding.severity]
    page.paragraph(finding.message, lead, indent=0, style="bold")
    if source := finding.source:
        where: list[Piece] = [("  --> ", "blue"), f"{source.location}"]
        if len(source.file) + len(source.code) + 14 <= page.width:
            page.line(*where, f"   {source.code}")
        else:
            page.line(*where)
            page.line(f"      {source.code}")
    page.paragraph(finding.detail)
    for label, text in (
        ("Also at", phrases.also_at(finding)),
        ("Under", phrases.scope(finding)),
        ("You see", finding.symptom),
    ):
        if text:
            page.paragraph(text, (f"{label}: ", "bold"))
    if finding.stack and finding.stack != (finding.source,):
        _write_stack(page, finding)
    page.paragraph(finding.fix, ("Fix: ", "bold green"))
    if finding.fix_code:
        page.blank()
        for line in finding.fix_code.splitlines():
            page.line((f"      {line}", "green"))


def render_findings(findings: list[Finding], width: int = 80) -> str:
    """Findings alone as plain text, which the watcher prints while its job runs."""
    page = Page(width)
    for finding in findings:
        write_finding(page, finding)
    return page.text(colour=False)


def _write_watched(page: Page, watched: Watched) -> None:
    """Write each loader of a watched job with its epochs, and then how the job stands."""
    for ranks in timeline.by_loader(watched):
        loader = timeline.longest_waiting(ranks)
        page.blank()
        page.paragraph(timeline.title(ranks), indent=0, style="bold")
        if len(ranks) > 1:
            headings = [(heading, "dim") for heading in timeline.RANK_HEADINGS]
            page.blank()
            page.table([headings, *map(timeline.rank_cells, ranks)], ">>>>>")
            page.blank()
        page.paragraph(timeline.summary_of_ranks(ranks))
        if loader.slowest:
            page.paragraph(timeline.slowest(loader), ("Slowest: ", "bold"))
        rows = [timeline.cells(row) for row in loader.epochs]
        if len(rows) > _EPOCHS_SHOWN:
            rows[_EPOCHS_SHOWN // 2 : -_EPOCHS_SHOWN // 2] = [("...", "", "", "", "")]
        if len(rows) > 1:
            page.blank()
            page.table([[(heading, "dim") for heading in timeline.HEADINGS], *rows], ">>>>>")
    page.blank()
    for note in watched.notes:
        page.paragraph(note, ("Note: ", "bold cyan"), indent=0)
    page.paragraph(timeline.job_text(watched), indent=0)


def _write_repair(page: Page, repair: Repair) -> None:
    """Write one repair, with its proof and its diff."""
    page.blank()
    lead = f"repair{repairs.title(repair)}: ", "bold green"
    page.paragraph(repair.summary, lead, indent=0, style="bold")
    if repair.changes:
        page.paragraph(repair.changes, ("Unsafe: ", "bold yellow"))
    page.paragraph(repair.proof, style="dim")
    page.blank()
    for line, tone in repairs.diff_lines(repair):
        page.diff_line(line, _DIFF_STYLES.get(tone, ""))
    page.line()


def write_next_step(page: Page, step: NextStep) -> None:
    page.blank()
    page.paragraph(step.advice, ("Next: ", "bold"), indent=0)
    page.line((f"    {step.command}", "bold"))


def render(report: Report, width: int = 80, colour: bool = False) -> str:
    page = Page(width)
    tone, title, detail = headline(report)
    page.paragraph(title, indent=0, style=_HEADLINE_STYLES.get(tone, "bold"))
    page.paragraph(detail, indent=0)
    for repair in report.repairs:
        _write_repair(page, repair)
    for finding in phrases.without_repeated_code(report.findings):
        write_finding(page, finding)
    for loaders in parts.with_same_result(report):
        _write_loaders(page, loaders, report)
    if report.benchmark:
        write_benchmark(page, report, report.benchmark)
    if report.watched:
        _write_watched(page, report.watched)
    page.blank()
    for gap in report.not_checked:
        page.paragraph(gap, ("Not checked: ", "bold"), indent=0)
    if report.fixing:
        for declined in report.fixing.declined:
            page.paragraph(declined.reason, (f"{repairs.title(declined)}: ", "bold"), indent=0)
        page.paragraph(repairs.outcome(report), indent=0, style="bold")
    was_watched = report.watched and report.watched.loaders
    if report.loaders or report.findings or report.interrupted or was_watched:
        page.paragraph(
            f"{phrases.tally(report)} {phrases.sampling_hint(report)}", indent=0, style="bold"
        )
    page.paragraph(phrases.environment_text(report.environment), indent=0, style="dim")
    write_next_step(page, next_step(report))
    return page.text(colour)
