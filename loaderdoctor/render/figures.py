"""A benchmark's figures as rows of text, which the terminal and HTML reports both lay out.

It runs in the supervisor. A point is one row of the benchmark's table.
"""

from collections.abc import Callable

from loaderdoctor.model.frameworks import FRAMEWORKS
from loaderdoctor.model.points import TOLERANCE, Point
from loaderdoctor.model.report import Report
from loaderdoctor.model.throughput import Benchmark, Confirmed, OwnStep, Recommendation
from loaderdoctor.model.words import counted, duration, listed, size

POINT_HEADINGS = ("samples/s", "+-", "s/batch", "waits", "1st batch", "min/epoch", "memory")


def number(value: float | None) -> str:
    """A figure for a table: whole from 100 up, with three digits below, and "-" for None."""
    if value is None:
        return "-"
    if value >= 100:
        return f"{value:,.0f}"
    if value >= 1e-3:
        return f"{value:.3g}"
    return "<0.001" if value else "0"


def title(benchmark: Benchmark) -> str:
    """A line that says what was timed, under which start method, with what step, and where."""
    batches = f", batches of {benchmark.batch_size:,}" if benchmark.batch_size else ""
    step = f"feeding {benchmark.step}" if benchmark.step else "with no training step"
    where = "simulated, no GPU" if benchmark.simulated else f"on {benchmark.device}"
    return f"{benchmark.loader}{batches}, {benchmark.start_method}, {step} ({where})"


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
    return (
        advice is not None
        and point.workers == advice.workers
        and point.samples_per_second == advice.samples_per_second
    )


def _or_dash(value: float | None, write: Callable[[float], str]) -> str:
    return "-" if value is None else write(value)


def point_cells(point: Point, benchmark: Benchmark) -> list[str]:
    """A point's figures, in the order of POINT_HEADINGS."""
    rate = point.samples_per_second
    return [
        number(rate),
        f"{point.interval[1] / rate - 1:.0%}" if point.interval and rate else "-",
        number(point.seconds_per_batch),
        _or_dash(point.wait_share if benchmark.step else None, "{:.0%}".format),
        _or_dash(point.first_batch_seconds, duration),
        number(point.epoch_minutes),
        _or_dash(point.memory_bytes, size),
    ]


def epochs_remark(report: Report) -> str:
    """What the table's minutes for an epoch assume, or "" if they assume nothing."""
    if report.benchmark and report.benchmark.epochs_persistent:
        return "min/epoch is with persistent workers. Without them, add the time to the 1st batch."
    return ""


def noise(benchmark: Benchmark) -> str:
    """The note that says why the benchmark is too noisy, or "" if it is not."""
    return benchmark.notes[0] if benchmark.noisy and benchmark.notes else ""


def noise_warning(report: Report) -> str:
    """The note on noise. It does not undo a trial in the user's own loop."""
    note = noise(report.benchmark) if report.benchmark else ""
    if note and report.confirmed and report.confirmed.holds:
        return f"The trial in your own loop stands. This is about the table alone: {note}"
    return note


def notes(benchmark: Benchmark) -> tuple[str, ...]:
    """The benchmark's notes, without the one on noise, which is shown apart."""
    return benchmark.notes[1:] if benchmark.noisy else benchmark.notes


def is_guess(report: Report) -> bool:
    """Whether the advice is only a guess, because the table is noisy.

    A trial in the command's own loop settles what a noisy table left open.
    """
    confirmed = report.confirmed
    was_tried = confirmed is not None and (confirmed.holds or confirmed.withdrawn)
    was_withdrawn = bool(report.recommended and report.recommended.instead_of)
    return bool(report.benchmark and report.benchmark.noisy) and not (was_tried or was_withdrawn)


def advice_lead(report: Report) -> str:
    """The words that go before the advised arguments."""
    assert report.recommended
    if is_guess(report):
        return "Best guess"
    return "Keep your settings" if report.recommended.keep else "Use"


def gain_text(gain: float) -> str:
    """A gain as "2.3x", or with two decimals if it is small."""
    return f"{gain:.1f}x" if gain > 1.5 else f"{gain:.2f}x"


def confirmation(confirmed: Confirmed) -> tuple[str, str]:
    """How the advice did in the command's own loop: a headline, and the sentences under it."""
    arguments = confirmed.arguments
    if confirmed.gain is None and confirmed.withdrawn:
        headline = f"Your own loop failed with {arguments}, so that advice is withdrawn"
        return headline, f"`loaderdoctor check` looks for the cause. {confirmed.problem}"
    if confirmed.gain is None:
        return f"{arguments} was not tried in your own loop", f"That is because {confirmed.problem}"
    pairs = (
        f"It ran {len(confirmed.gains)} times with each, in turns. The pairs gave "
        f"{listed(f'{gain:.2f}x' for gain in confirmed.gains)}."
    )
    if confirmed.withdrawn:
        headline = f"Your own loop was not clearly faster with {arguments}"
        return f"{headline}, so that advice is withdrawn", pairs
    if confirmed.first_epoch_gain is None:
        return f"{gain_text(confirmed.gain)} faster in your own loop, with {arguments}", pairs
    gain = gain_text(confirmed.gain)
    return (
        f"{gain} faster in your own loop after its first epoch, with {arguments}",
        f"{pairs} Those leave out starting the persistent workers. With that, the first epoch "
        f"is {gain_text(confirmed.first_epoch_gain)} as fast as now.",
    )


def reasons(report: Report) -> str:
    """Why the advice is what it is, in figures from the table."""
    advice = report.recommended
    benchmark = report.benchmark
    current = report.current_point
    assert advice and benchmark
    rate = number(advice.samples_per_second)
    yours = counted(benchmark.current.workers, "worker")
    if advice.instead_of:
        return advice.explanation
    if current is None or not current.samples_per_second:
        compared = f"{rate} samples/s. Your current settings ({yours}) have no figure."
    elif is_recommended(current, advice):
        compared = f"{rate} samples/s, which no other row beats beyond the noise."
    else:
        times = gain_text(advice.samples_per_second / current.samples_per_second)
        compared = (
            f"{rate} samples/s, {times} the {number(current.samples_per_second)} of your current "
            f"settings ({yours})."
        )
    if report.own_step:
        compared = f"In the table: {compared}"
    return f"{compared} {advice.caveat if benchmark.noisy else advice.explanation}".strip()


def details(report: Report) -> list[str]:
    """More about the recommended point: disk, device and ranks."""
    point = report.recommended_point
    if point is None or report.benchmark is None or not point.windows:
        return []
    facts = []
    window = point.windows[-1]
    if point.disk_bytes_per_second:
        facts.append(f"The marked row read {size(point.disk_bytes_per_second)}/s from disk.")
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


def advice_text(report: Report) -> str:
    """The advice and its reasons as one paragraph, for the formats that have no table."""
    advice = report.recommended
    benchmark = report.benchmark
    assert advice and benchmark
    sentences = [f"{confirmation(report.confirmed)[0]}."] if report.confirmed else []
    sentences += [noise(benchmark), f"{title(benchmark)}."]
    sentences += [f"{advice_lead(report)}: {advice.arguments}.", reasons(report)]
    return " ".join(filter(None, sentences))


def own_step_text(step: OwnStep) -> str:
    """A paragraph on the command's own step: how long it takes, and how long it waits for data."""
    seconds = step.milliseconds / 1000
    wait = step.wait_milliseconds / 1000
    text = (
        f"The script's step takes {duration(seconds)}, over {counted(step.steps, 'batch')}. It now "
        f"waits {duration(wait)} for each batch, {step.wait_share:.0%} of its time. With a loader "
        f"that cost nothing it would be {1 + wait / seconds:.2f}x as fast"
    )
    text += f", at {number(step.batch_size / seconds)} samples/s." if step.batch_size else "."
    if not step.has_backward_pass:
        text += f" No backward pass was seen, so the step is what follows a batch of {step.loader}."
    if step.other_wait_shares:
        others = (f"{label} ({share:.0%})" for label, share in step.other_wait_shares.items())
        text += (
            f" That is for {step.loader}, which it waits for most. The step includes its wait for "
            f"{listed(others)}."
        )
    if step.batches_per_step > 1:
        text += f" It fetches {step.batches_per_step} batches at a time, and the times are for one."
    if step.ahead_milliseconds > TOLERANCE * step.milliseconds:
        ahead = duration(step.ahead_milliseconds / 1000)
        text += f" The GPU still has {ahead} of work when the loop asks for its next batch."
    if not step.on_gpu and step.cores > 0.5:
        text += f" The step keeps {step.cores:.1f} cores busy, which workers compete for."
    return text


def loader_class(benchmark: Benchmark) -> str:
    """The name of the framework's loader class, for the call that shows the advice."""
    return FRAMEWORKS[benchmark.framework].loader_class
