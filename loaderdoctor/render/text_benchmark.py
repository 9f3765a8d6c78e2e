"""The benchmark's part of the terminal report. It runs in the supervisor."""

from loaderdoctor.model.report import Report
from loaderdoctor.model.throughput import Benchmark
from loaderdoctor.model.words import duration
from loaderdoctor.render import costs, figures, forecast, phrases
from loaderdoctor.render.terminal import Page, Piece, aligned

_BAR = "#"
_WIDEST_BAR = 24


def _bar(value: float, most: float, width: int) -> str:
    """A bar for `value`, on a scale where `most` fills `width`."""
    return _BAR * max(1, round(width * value / (most or 1)))


def _write_points(page: Page, report: Report, benchmark: Benchmark) -> None:
    """Write the table of points, with a bar for each rate and the problem of each failed row."""
    points = report.all_points
    best = max((point.samples_per_second or 0 for point in points), default=0)
    headings = ("workers", "", *figures.POINT_HEADINGS)
    rows: list[list[Piece]] = [[(heading, "dim") for heading in headings]]
    cells = [figures.point_cells(point, benchmark) for point in points if not point.problem]
    figures_width = sum(
        2 + max(map(len, column)) for column in zip(figures.POINT_HEADINGS, *cells, strict=True)
    )
    bar_width = max(1, min(_WIDEST_BAR, page.width - figures_width - len("  workers  ")))
    for point in points:
        if point.problem:
            continue
        chosen = figures.is_recommended(point, report.recommended)
        style = "bold green" if chosen and not figures.is_guess(report) else ""
        marks = (">" if chosen else "") + ("*" if point is report.current_point else "")
        name = (f"{marks} {point.workers}", style)
        bar = _bar(point.samples_per_second or 0, best, bar_width), style or "blue"
        rows.append([name, bar, *((cell, style) for cell in figures.point_cells(point, benchmark))])
    heading, *measured = aligned(rows, "><>>>>>>>")
    page.line(*heading)
    last_variation = ""
    for point in points:
        variation = figures.variation(point, report)
        if variation != last_variation:
            page.line((f"  with {variation}:", "dim"))
            last_variation = variation
        if point.problem:
            page.paragraph(point.problem, f"{point.workers:>7}  ", style="red", hang=11)
        else:
            page.line(*measured.pop(0))


def _legend(report: Report) -> str:
    """The sentences under the table, which explain its marks."""
    sentences = []
    if report.recommended_point:
        sentences.append("> is the best guess." if figures.is_guess(report) else "> is the advice.")
    yours = report.current_point
    if yours and not yours.problem:
        sentences.append("* is your present setting.")
    sentences += [figures.epochs_remark(report), *figures.details(report)]
    return " ".join(filter(None, sentences))


def _write_stages(page: Page, benchmark: Benchmark) -> None:
    page.blank()
    page.line(("Where a batch's time goes, with one worker", "bold"))
    stages = costs.slowest_stages(benchmark)
    rows = [(duration(max(0, stage.seconds)), f"{share:.0%}") for stage, share in stages]
    for (stage, _), cells in zip(stages, aligned(rows, ">>"), strict=True):
        lead = "".join(text for text, _ in cells) + "  "
        kind = f" ({phrases.short_type(stage.type_name)})" if stage.type_name else ""
        page.paragraph(stage.name + kind, lead, indent=0, hang=len(lead))


def _write_waits(page: Page, benchmark: Benchmark) -> None:
    page.blank()
    page.line((costs.waits_title(benchmark), "bold"))
    rows = [(duration(wait.seconds), f"{wait.share:.0%}") for wait in benchmark.waits]
    for wait, cells in zip(benchmark.waits, aligned(rows, ">>"), strict=True):
        lead = "".join(text for text, _ in cells) + "  "
        where = f", most at {wait.source.location}" if wait.source else ""
        page.paragraph(costs.wait_name(wait) + where, lead, indent=0, hang=len(lead))


def _write_forecast(page: Page, benchmark: Benchmark) -> None:
    """Write the forecast's table. A verdict that does not fit goes on a line of its own."""
    page.blank()
    page.paragraph(forecast.forecast_title(benchmark), indent=0, style="bold")
    rows = [forecast.forecast_cells(row) for row in benchmark.forecast]
    headings = [(heading, "dim") for heading in forecast.FORECAST_HEADINGS[:-1]]
    heading, *lines = aligned([headings, *(cells[:-1] for cells in rows)], ">>>>>>>>")
    page.line(*heading)
    room = page.width - sum(len(text) for text, _ in heading)
    for line, (*_, verdict) in zip(lines, rows, strict=True):
        if len(verdict) + 2 <= room:
            page.line(*line, f"  {verdict}")
        else:
            page.line(*line)
            page.line(f"        {verdict}")
    page.paragraph(forecast.forecast_remark(benchmark), style="dim")


def _write_speedups(page: Page, report: Report) -> None:
    """Write the slowest lines, and each speed-up with its code."""
    if report.hot_lines:
        page.blank()
        page.line(("Your slowest lines, as shares of a batch's time", "bold"))
    for hot in report.hot_lines:
        page.line(f"  {hot.share:4.0%}  ", (f"{hot.file}:{hot.line}", "blue"))
        page.line(f"        {hot.source}")
    for speedup in report.speedups:
        page.blank()
        lead = f"{speedup.gain:.1f}x faster: ", "bold green"
        page.paragraph(speedup.change, lead, indent=0, style="bold")
        page.paragraph(costs.speedup_figures(speedup))
        page.blank()
        for line in speedup.code.splitlines():
            page.line((f"    {line}", "green"))
    page.blank()
    for remark in costs.speedup_remarks(report):
        page.paragraph(remark, indent=0)


def write_benchmark(page: Page, report: Report, benchmark: Benchmark) -> None:
    if confirmed := report.confirmed:
        headline, detail = figures.confirmation(confirmed)
        page.blank()
        page.paragraph(headline, indent=0, style="bold green" if confirmed.holds else "bold yellow")
        page.paragraph(detail)
    if report.own_step:
        page.blank()
        page.paragraph(figures.own_step_text(report.own_step), indent=0)
    page.blank()
    page.paragraph(figures.title(benchmark), indent=0, style="bold")
    page.paragraph(figures.noise_warning(report), indent=0, style="bold yellow")
    if report.all_points:
        page.blank()
        _write_points(page, report, benchmark)
        page.paragraph(_legend(report), style="dim")
    if advice := report.recommended:
        page.blank()
        lead = f"{figures.advice_lead(report)}: ", "bold"
        page.paragraph(
            advice.arguments, lead, indent=0, style="" if figures.is_guess(report) else "bold green"
        )
        page.paragraph(figures.reasons(report))
    if benchmark.stages:
        _write_stages(page, benchmark)
    if benchmark.waits:
        _write_waits(page, benchmark)
    if benchmark.video:
        page.blank()
        page.paragraph(costs.video_text(benchmark.video), ("Video: ", "bold"), indent=0)
    if benchmark.forecast:
        _write_forecast(page, benchmark)
    _write_speedups(page, report)
    page.blank()
    for note in figures.notes(benchmark):
        page.paragraph(note, ("Note: ", "bold cyan"), indent=0)
    if benchmark.problem:
        page.paragraph(benchmark.problem, ("error: ", "bold red"), indent=0)
