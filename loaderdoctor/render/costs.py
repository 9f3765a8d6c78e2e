"""The words for where a loader's time goes, and for its speed-ups. It runs in the supervisor."""

from loaderdoctor.model.report import Report
from loaderdoctor.model.throughput import Benchmark, Speedup, Stage, VideoWork, Wait
from loaderdoctor.model.words import counted, listed

_MUCH_WAITING = 0.2
_STAGES_SHOWN = 6
_WAIT_NAMES = {
    "computing": "computing",
    "core": "waiting for a core",
    "disk": "waiting for a disk",
    "network": "waiting for the network",
    "lock": "waiting for a lock",
    "sleep": "sleeping",
    "thread": "waiting for another thread",
    "other": "waiting inside a library",
}


def slowest_stages(benchmark: Benchmark) -> list[tuple[Stage, float]]:
    """The stages with their shares of the time, slowest first. The quick ones share one row."""
    stages = sorted(benchmark.stages, key=lambda stage: -stage.seconds)
    total = sum(max(0, stage.seconds) for stage in stages) or 1
    quick = stages[_STAGES_SHOWN:]
    if len(quick) > 1:
        rest = Stage(f"{len(quick)} quicker stages", "", sum(stage.seconds for stage in quick))
        stages[_STAGES_SHOWN:] = [rest]
    return [(stage, max(0, stage.seconds) / total) for stage in stages]


def still_waits(report: Report) -> bool:
    """Whether much of the time would go on waiting for data, even with the advised settings."""
    point = report.recommended_point
    return point is not None and (point.wait_share or 0) > _MUCH_WAITING


def remaining_wait(report: Report) -> str:
    """Why the step would still wait much with the advised settings, or "" if it would not."""
    point, benchmark = report.recommended_point, report.benchmark
    if not (point and benchmark and benchmark.step and still_waits(report)):
        return ""
    text = f"The step still waits for data {point.wait_share:.0%} of its time."
    if benchmark.stages:
        stage, share = slowest_stages(benchmark)[0]
        text += f" The slowest stage is {stage.name}, with {share:.0%} of a batch's time."
    return text


def speedup_figures(speedup: Speedup) -> str:
    """The sentences under a speed-up: its workers, its interval, and what it does to batches."""
    low, high = speedup.interval
    workers = counted(speedup.workers, "worker") if speedup.workers else "no workers"
    return f"Timed with {workers}; between {low:.1f}x and {high:.1f}x. {speedup.detail}"


def waits_title(benchmark: Benchmark) -> str:
    return f"What a worker's time goes on, with {counted(benchmark.waits_workers, 'worker')}"


def wait_name(wait: Wait) -> str:
    return _WAIT_NAMES[wait.kind]


def _video_counts(video: VideoWork, divisor: float) -> str:
    counts = {"opens": video.opens, "seeks": video.seeks, "decoded frames": video.frames_decoded}
    return listed(
        f"{count / divisor:.3g} {name}" for name, count in counts.items() if count is not None
    )


def video_text(video: VideoWork) -> str:
    """What a video library does for each sample, and for each frame that is used."""
    text = f"A sample takes {_video_counts(video, 1)} in {video.library}."
    if used := video.frames_used:
        text += f" It uses {used:.3g} frames, so each of those takes {_video_counts(video, used)}."
    return text


def speedup_remarks(report: Report) -> list[str]:
    """The sentences that close the speed-ups. There are none unless speed-ups were asked for."""
    notes = report.benchmark.speedup_notes if report.benchmark else None
    if notes is None:
        return []
    if report.speedups:
        return [*notes, "Run bench again after a change, since fewer workers may then do."]
    return list(notes) or ["None of the changes that loaderdoctor knows applies to this loader."]
