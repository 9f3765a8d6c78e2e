"""The benchmark's part of the terminal report."""

from loaderdoctor.model.report import Report
from loaderdoctor.model.throughput import Benchmark
from loaderdoctor.model.words import duration
from loaderdoctor.render import figures, phrases
from loaderdoctor.render.terminal import Page, Piece, aligned, elided

_BAR = "#"
_WIDEST_BAR = 24


def _bar(value: float, most: float, width: int) -> str:
    return _BAR * max(1, round(width * value / most))


def _sweep(page: Page, report: Report, benchmark: Benchmark) -> None:
    points = figures.all_points(report)
    best = max((point.samples_per_second or 0 for point in points), default=0)
    headings = ("workers", "", *figures.POINT_HEADINGS)
    rows: list[list[Piece]] = [[(heading, "dim") for heading in headings]]
    cells = [figures.point_cells(point, benchmark) for point in points if not point.problem]
    taken = sum(
        2 + max(map(len, column)) for column in zip(figures.POINT_HEADINGS, *cells, strict=True)
    )
    width = max(1, min(_WIDEST_BAR, page.width - taken - len("  workers  ")))
    for point in points:
        chosen = figures.is_recommended(point, report.recommended)
        style = "bold green" if chosen else ""
        name = (f"{'> ' * chosen}{point.workers}", style)
        if point.problem:
            continue
        bar = _bar(point.samples_per_second or 0, best, width), style or "blue"
        rows.append([name, bar, *((cell, style) for cell in figures.point_cells(point, benchmark))])
    heading, *measured = aligned(rows, "><>>>>>>>")
    page.line(*heading)
    last_variation = ""
    for point in points:
        if (variation := figures.variation(point, report)) != last_variation:
            page.line((f"  with {variation}:", "dim"))
            last_variation = variation
        if point.problem:
            page.paragraph(point.problem, f"{point.workers:>7}  ", style="red", hang=11)
        else:
            page.line(*measured.pop(0))


def _stages(page: Page, benchmark: Benchmark) -> None:
    total = sum(stage.seconds for stage in benchmark.stages)
    page.blank()
    page.line(("Where a batch's time goes, with one worker", "bold"))
    rows: list[list[Piece]] = [
        [
            elided(stage.name.removeprefix("dataset"), 28),
            elided(phrases.short_type(stage.type_name), 20),
            duration(max(0, stage.seconds)),
            f"{stage.seconds / total:.0%}",
            (_BAR * round(10 * stage.seconds / total), "blue"),
        ]
        for stage in benchmark.stages
    ]
    page.table(rows, "<<>><")


def _forecast(page: Page, benchmark: Benchmark) -> None:
    page.blank()
    page.line(("Predicted for this machine (totals over all GPUs)", "bold"))
    rows = [figures.forecast_cells(row) for row in benchmark.forecast]
    headings = [(heading, "dim") for heading in figures.FORECAST_HEADINGS[:-1]]
    heading, *lines = aligned([headings, *(cells[:-1] for cells in rows)], ">>>>>>>>")
    page.line(*heading)
    room = page.width - sum(len(text) for text, _ in heading)
    for line, (*_, verdict) in zip(lines, rows, strict=True):
        if len(verdict) + 2 <= room:
            page.line(*line, f"  {verdict}")
        else:
            page.line(*line)
            page.line(f"        {verdict}")


def write_benchmark(page: Page, report: Report, benchmark: Benchmark) -> None:
    page.blank()
    page.paragraph(figures.title(benchmark), indent=0, style="bold")
    if figures.all_points(report):
        page.blank()
        _sweep(page, report, benchmark)
    if advice := report.recommended:
        page.blank()
        page.line(("Use: ", "bold"), (advice.arguments, "bold green"))
        sentences = (figures.gain(advice, benchmark), advice.explanation, *figures.details(report))
        page.paragraph(" ".join(sentences))
    if benchmark.stages:
        _stages(page, benchmark)
    if benchmark.forecast:
        _forecast(page, benchmark)
    page.blank()
    for note in benchmark.notes:
        page.paragraph(note, ("Note: ", "bold cyan"), indent=0)
    if benchmark.problem:
        page.paragraph(benchmark.problem, ("error: ", "bold red"), indent=0)
