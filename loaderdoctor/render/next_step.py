"""The command that a report ends with. It runs in the supervisor or the watcher."""

from typing import NamedTuple

from loaderdoctor.model.frameworks import TORCH
from loaderdoctor.model.options import DEFAULT_BUDGET, WORKER_METHODS
from loaderdoctor.model.repairs import Fixing
from loaderdoctor.model.report import Finding, Report
from loaderdoctor.model.throughput import Benchmark
from loaderdoctor.model.watched import Watched
from loaderdoctor.model.words import for_the_shell
from loaderdoctor.render import costs, figures, phrases, timeline

_EXAMPLE_STEP_MS = 50
_EXAMPLE_COMMAND = ("--", "python", "train.py")
_NEED_A_SEARCH = ("unpicklable", "batch-unpicklable", "batch-unloadable")
"""The rules whose culprit `check` names, and `watch` cannot."""
_CHANGE_BY_HAND = "Make the change under Fix, and then check again"


class NextStep(NamedTuple):
    """What to do after a report."""

    advice: str
    command: str


class _Call(NamedTuple):
    """One of our commands, with the reason to run it."""

    advice: str
    name: str
    keywords: tuple[tuple[str, object], ...] = ()
    other_target: tuple[str, ...] = ()
    """The words of its target, unless that is the report's."""


def _call(advice: str, name: str, **keywords: object) -> _Call:
    return _Call(advice, name, tuple(keywords.items()))


def _call_to_bench(report: Report) -> _Call:
    """The benchmark that suits the target. Only a PyTorch command has a step that we can time."""
    if phrases.is_of_command(report) and all(
        loader.framework == TORCH for loader in report.loaders
    ):
        advice = "Find how many workers your own training step needs"
        return _call(advice, "bench", own_step=True)
    advice = f"Find how many workers a training step of {_EXAMPLE_STEP_MS} ms needs, or give yours"
    return _call(advice, "bench", step_ms=_EXAMPLE_STEP_MS)


def _may_be_repaired(finding: Finding, report: Report) -> bool:
    """Whether `fix` has something to try. It does not let a command run on to later loaders."""
    in_training = any(
        loader.for_training and finding.is_in(loader.label) for loader in report.loaders
    )
    return finding.has_remedy and (not report.command_loaders or in_training)


def _after_check(report: Report) -> _Call:
    if report.target_words and any(_may_be_repaired(finding, report) for finding in report.faults):
        return _call("Get a repair as a diff, if one can be proved. No file is changed", "fix")
    if report.faults:
        return _call(_CHANGE_BY_HAND, "check")
    if report.interrupted:
        return _call("Let the check run to its end", "check")
    if report.command_failed or (report.chosen_samples and phrases.is_of_command(report)):
        return _call("Run the whole job, to be told where a loader goes wrong", "watch")
    tried_workers = any(report.start_methods.get(method) == "ok" for method in WORKER_METHODS)
    if report.missed_training or not tried_workers:
        return _call("Deal with what was not checked, and then check again", "check")
    if phrases.is_sampled(report):
        return _call("Only part of the data was read. Read every sample", "check", full=True)
    if all(loader.shape == "transform" for loader in report.loaders):
        advice = "Check the dataset or the command that uses this transform"
        return _Call(advice, "check", other_target=_EXAMPLE_COMMAND)
    return _call_to_bench(report)


def _after_fix(report: Report, fixing: Fixing) -> _Call:
    if report.repairs and not fixing.written:
        advice = "Read the diff above, and then write it to your files"
        if fixing.problem:
            advice = "Deal with what kept the files from being written, and try again"
        if all(repair.safe for repair in report.repairs):
            return _call(advice, "fix", apply=True)
        return _call(advice, "fix", unsafe=True, apply=True)
    if any(declined.needs_unsafe for declined in fixing.declined):
        advice = "See the repairs that may change behaviour. No file is changed"
        return _call(advice, "fix", unsafe=True)
    if report.faults:
        return _call(_CHANGE_BY_HAND, "check")
    return _after_check(report)


def _after_bench(report: Report, benchmark: Benchmark) -> _Call:
    advice = report.recommended
    if benchmark.problem or not advice:
        return _call("Look for the cause", "check")
    step: dict[str, object] = {"own_step": True} if report.own_step else {}
    if benchmark.step_ms and not report.own_step:
        step = {"step_ms": benchmark.step_ms}
    if figures.is_guess(report):
        budget = round(2 * max(DEFAULT_BUDGET, benchmark.seconds))
        advice_text = "Measure again for longer, if you can while the machine is idle"
        return _call(advice_text, "bench", **step, budget=budget)
    is_torch = benchmark.framework == TORCH
    lacks_real_step = not benchmark.step or (phrases.is_of_command(report) and not report.own_step)
    if is_torch and lacks_real_step and not report.speedups:
        return _call_to_bench(report)
    if is_torch and costs.still_waits(report) and benchmark.speedup_notes is None:
        advice_text = "The loader still limits the rate. Try changes that may make it faster"
        return _call(advice_text, "bench", **step, speedups=True)
    return _after_advice(report)


def _after_advice(report: Report) -> _Call:
    """What is left to do once the settings are known."""
    advice = report.recommended
    assert advice
    if advice.keep and not report.speedups:
        return _call("Look for faults that workers cause without an error", "check")
    if advice.persistent_workers and not advice.keep and phrases.is_of_command(report):
        # A check stops in the first epoch, before the loop has changed the dataset.
        advice_text = "Make the changes above. Then watch two epochs or more, for stale workers"
        return _call(advice_text, "watch")
    return _call("Make the changes above, and then check that the data is still right", "check")


def _after_watch(report: Report, watched: Watched) -> _Call:
    if any(finding.rule in _NEED_A_SEARCH for finding in report.findings):
        return _call("Have the culprit named, without training", "check")
    if report.faults:
        return _call("Do what Fix says, and then run the job again", "watch")
    if phrases.job_failed(report):
        return _call("Mend the job's own error, and then run it again", "watch")
    if not watched.loaders:
        return _call("Deal with what was not checked, and then run the job again", "watch")
    if timeline.slowest_for_training(watched):
        return _call("Find the settings that shorten the wait", "bench", **_step_of_job(report))
    return _call("Try the loaders under the start methods of other systems too", "check")


def _step_of_job(report: Report) -> dict[str, object]:
    """The keyword that gives `bench` a watched job's step."""
    return {"step_ms": _EXAMPLE_STEP_MS} if not report.environment.torch else {"own_step": True}


def _as_text(call: _Call, report: Report) -> str:
    """The call as it is typed: in a shell, or in Python if it is about a live object."""
    if call.other_target:
        return for_the_shell(["loaderdoctor", call.name, *call.other_target])
    if report.from_python and not report.target_words:
        arguments = ["...", *(f"{name}={value!r}" for name, value in call.keywords)]
        return f"loaderdoctor.{call.name}({', '.join(arguments)})"
    words = ["loaderdoctor", call.name]
    for name, value in call.keywords:
        words.append(f"--{name.replace('_', '-')}")
        if value is not True:
            words.append(f"{value:g}")
    if call.name == "check" and report.command_loaders:
        words += ["--loaders", report.command_loaders]
    target_words = report.target_words or ("...",)
    if call.name == "watch" and "--" in target_words:  # It takes none of the target's flags.
        target_words = target_words[target_words.index("--") :]
    return for_the_shell([*words, *target_words])


def next_step(report: Report) -> NextStep:
    """The one thing to do after this report, and its command."""
    if report.watched:
        call = _after_watch(report, report.watched)
    elif report.fixing:
        call = _after_fix(report, report.fixing)
    elif report.benchmark and not (report.loaders and report.faults):
        call = _after_bench(report, report.benchmark)
    else:
        call = _after_check(report)
    command = _as_text(call, report)
    dots = " Put your own arguments in place of the dots." if "..." in command else ""
    return NextStep(f"{call.advice}.{dots}", command)
