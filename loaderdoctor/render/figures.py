"""A benchmark's figures as rows of text, which the terminal and HTML reports both lay out."""

from loaderdoctor.model.report import Report
from loaderdoctor.model.throughput import Benchmark, Point, Prediction, Recommendation
from loaderdoctor.model.words import counted, duration, listed, size

POINT_HEADINGS = ("samples/s", "+-", "s/batch", "waits", "1st batch", "min/epoch", "memory")
FORECAST_HEADINGS = ("GPUs", "batch", "s/batch", "min/epoch", "workers", "cores", "RAM", "shm", "")


def number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}" if value >= 1e-3 else f"{value:.1e}"


def title(benchmark: Benchmark) -> str:
    batches = f", batches of {benchmark.batch_size:,}" if benchmark.batch_size else ""
    step = f"feeding {benchmark.step}" if benchmark.step else "at the highest feed rate"
    where = "simulated, no GPU" if benchmark.simulated else f"on {benchmark.device}"
    return f"{benchmark.loader}{batches}, {benchmark.start_method}, {step} ({where})"


def all_points(report: Report) -> list[Point]:
    return [*report.points, *(report.benchmark.variants if report.benchmark else ())]


def variation(point: Point, report: Report) -> str:
    """How a variant differs from the sweep's own settings."""
    usual = report.points[0] if report.points else point
    differences = {
        f"prefetch {point.prefetch_factor}": point.prefetch_factor != usual.prefetch_factor,
        "1 thread": point.threads_limited,
        "unpinned": point.pin_memory != usual.pin_memory,
    }
    return ", ".join(text for text, differs in differences.items() if differs)


def is_recommended(point: Point, advice: Recommendation | None) -> bool:
    return advice is not None and (point.workers, point.samples_per_second) == (
        advice.workers,
        advice.samples_per_second,
    )


def recommended_point(report: Report) -> Point | None:
    return next((p for p in all_points(report) if is_recommended(p, report.recommended)), None)


def point_cells(point: Point, benchmark: Benchmark) -> list[str]:
    rate = point.samples_per_second or 0
    return [
        number(rate),
        f"{point.interval[1] / rate - 1:.0%}" if point.interval else "-",
        number(point.seconds_per_batch),
        f"{point.wait_share:.0%}" if benchmark.step else "-",
        duration(point.first_batch_seconds or 0),
        number(point.epoch_minutes),
        size(point.memory_bytes or 0),
    ]


def gain(advice: Recommendation, benchmark: Benchmark) -> str:
    now = f"your current {counted(benchmark.current.workers, 'worker')}"
    if advice.gain is None:
        return f"{number(advice.samples_per_second)} samples/s."
    compared = f"{advice.gain:.1f}x the speed of" if advice.gain >= 1.05 else "as fast as"
    return f"{number(advice.samples_per_second)} samples/s, {compared} {now}."


def details(report: Report) -> list[str]:
    """More about the recommended point: disk, device and ranks."""
    point = recommended_point(report)
    if point is None or report.benchmark is None:
        return []
    facts, window = [], point.windows[-1]
    if point.disk_bytes_per_second is not None:
        facts.append(f"It read {size(point.disk_bytes_per_second)}/s from disk.")
    if window.device_memory_bytes is not None:
        use = "" if window.gpu_use is None else f"; GPU use was {window.gpu_use:.0%}"
        facts.append(
            f"Each copy to the device took {duration(window.copy_seconds)}; device memory peaked "
            f"at {size(window.device_memory_bytes)}{use}."
        )
    if report.benchmark.unmoved:
        facts.append(f"Not moved to the device: {listed(report.benchmark.unmoved)}.")
    if rates := point.rank_rates:
        each = ", ".join(f"rank {rank}: {number(rate)}" for rank, rate in enumerate(rates))
        facts.append(
            f"Samples/s by rank are {each}. Rank {rates.index(min(rates))} is the slowest."
        )
    return facts


def forecast_cells(row: Prediction) -> list[str]:
    return [
        str(row.gpus),
        f"{row.global_batch:,}",
        number(row.seconds_per_batch),
        number(row.epoch_minutes),
        str(row.gpus * row.workers),
        f"{row.cores:.1f}",
        size(row.memory_bytes),
        size(row.shared_memory_bytes),
        f"lacks {', '.join(row.lacking).replace('shared memory', 'shm')}"
        if row.lacking
        else "fits",
    ]


def advice_text(advice: Recommendation, benchmark: Benchmark) -> str:
    use = f"Use {advice.arguments}: {gain(advice, benchmark)}"
    return f"{title(benchmark)}. {use} {advice.explanation}"
