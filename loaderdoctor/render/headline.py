"""The answer that a report opens with. It runs in the supervisor or the watcher."""

from collections import defaultdict
from typing import NamedTuple

from loaderdoctor.model.options import NO_WORKERS, WORKER_METHODS
from loaderdoctor.model.repairs import Fixing
from loaderdoctor.model.report import Report
from loaderdoctor.model.watched import Watched
from loaderdoctor.model.words import counted, listed
from loaderdoctor.render import costs, figures, phrases, timeline
from loaderdoctor.targets.roles import short_name


class Headline(NamedTuple):
    """A report in a few words."""

    tone: str
    """The verdict or severity whose colour it takes. Only healthy code gets "ok"."""
    title: str
    detail: str = ""
    """A sentence or two, where the title and the findings below it do not say enough."""


def _tone_of_findings(report: Report) -> str:
    severities = {finding.severity for finding in report.findings}
    if "error" in severities:
        return "fail"
    return "warn" if "warning" in severities else "ok"


def _of_repairs(report: Report, fixing: Fixing) -> Headline:
    """The headline of a `fix` that has proved repairs."""
    repairs = counted(len(report.repairs), "repair")
    left = len(report.faults)
    without_repair = f", and {counted(left, 'fault')} left" if left else ""
    faults = [repair.fault for repair in report.repairs if repair.fault]
    if fixing.written:
        return Headline(_tone_of_findings(report), f"{repairs} written{without_repair}")
    title = f"Not repaired yet: {repairs} ready to write{without_repair}"
    return Headline("fail", title, f"As your code stands, {'; '.join(faults)}." if faults else "")


def _of_watched_job(report: Report, watched: Watched) -> Headline:
    tone = _tone_of_findings(report)
    if phrases.job_failed(report):
        if tone == "fail":
            return Headline("fail", "The job failed, with an error in a loader")
        why = f"It raised {watched.error}." if watched.error else "Its own output says why."
        return Headline("fail", "The job failed", f"{why} No loader was seen to cause that.")
    if tone != "ok":
        return Headline(tone, "A loader has errors" if tone == "fail" else "A loader has warnings")
    if not watched.loaders:
        return Headline("skipped", "No loader was seen")
    if slowest := timeline.slowest_for_training(watched):
        return Headline("warn", f"The loop waited for data {slowest.wait_share:.0%} of its time")
    return Headline("ok", "No loader went wrong")


def _of_benchmark(report: Report) -> Headline:
    """The headline of a benchmark with advice. It is never green, as it looked for no faults."""
    advice = report.recommended
    assert advice
    tone = "note" if _tone_of_findings(report) == "ok" else "warn"
    if figures.is_guess(report):
        return Headline("warn", "Too noisy to tell", f"The best guess is {advice.arguments}.")
    waits = costs.remaining_wait(report)
    if advice.keep:
        return Headline(tone, "Keep your settings", f"They are {advice.arguments}. {waits}".strip())
    if report.benchmark and not report.benchmark.step and advice.workers > 1:
        workers = counted(advice.workers, "worker")
        return Headline(
            tone,
            f"With no training step, the loader is fastest with {workers}",
            "Your training probably needs fewer, and will gain less. Time it with a step before "
            "you change anything.",
        )
    detail = f"Give the loader {advice.arguments}."
    if report.confirmed and report.confirmed.holds:
        detail += " That was tried in your own loop."
    elif advice.gain:
        detail += f" That was {figures.gain_text(advice.gain)} as fast here as your settings."
    if advice.persistent_workers:
        detail += (
            " Leave out persistent_workers if your loop changes the dataset between epochs, as "
            "such workers would not see that."
        )
    return Headline(tone, f"Use {counted(advice.workers, 'worker')}", f"{detail} {waits}".strip())


def _of_working_loaders(report: Report) -> Headline:
    tone = _tone_of_findings(report)
    working = [
        method
        for method in WORKER_METHODS
        if report.start_methods.get(method) in ("ok", "warn")
        and not any(phrases.has_note_where_unused(method, one, report) for one in report.loaders)
    ]
    if not working:
        return Headline("skipped", "Not checked with workers")
    if report.chosen_samples and tone == "ok":
        samples = listed([f"dataset[{index}]" for index in report.chosen_samples])
        detail = "Nothing else was read, so a fault that builds up or is random may still be there."
        return Headline("skipped", f"No error in {samples}, read afresh", detail)
    title = f"Works under {listed(working)}"
    if tone == "warn":
        title += ", with warnings"
    elif phrases.is_partly_checked(report):
        title += ", as far as could be checked"
    detail = ""
    if phrases.is_of_command(report) and not report.command_loaders:
        names = listed([short_name(loader.label) for loader in report.loaders])
        if len(report.loaders) == 1:
            names = "the one loader that was found"
        detail = f"That holds for {names}. A loader that is made later was not checked."
    return Headline(tone, title, detail)


def headline(report: Report) -> Headline:
    """What is wrong, or that nothing is."""
    if report.fixing and report.repairs:
        return _of_repairs(report, report.fixing)
    if report.watched:
        return _of_watched_job(report, report.watched)
    by_verdict = defaultdict(list)
    for method, verdict in report.start_methods.items():
        by_verdict[verdict].append(method)
    if NO_WORKERS in by_verdict["fail"]:
        return Headline("fail", "Fails even without workers")
    if by_verdict["fail"]:
        return Headline("fail", f"Fails under {listed(by_verdict['fail'])}")
    if report.interrupted:
        return Headline("skipped", "Interrupted")
    if report.benchmark and report.benchmark.problem:
        return Headline("fail", "The benchmark could not finish")
    if _tone_of_findings(report) == "fail":
        return Headline("fail", "Has errors")
    if report.command_failed:
        detail = "The reads of the check did not show why. Its last output is under Not checked."
        return Headline("fail", "Your command failed as it went on", detail)
    if report.missed_training:
        return Headline("skipped", "The training loader was not reached")
    if report.recommended and not report.loaders:
        return _of_benchmark(report)
    return _of_working_loaders(report)
