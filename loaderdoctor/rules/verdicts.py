"""From runs and findings to a report: verdicts, coverage and what was left unchecked.

It runs in the supervisor.
"""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from loaderdoctor.model import report as model
from loaderdoctor.model.account import Account
from loaderdoctor.model.code import PATHS_LISTED
from loaderdoctor.model.division import EpochCounted
from loaderdoctor.model.evidence import (
    CommandFailed,
    Failure,
    InternalError,
    NotChecked,
    NotChosen,
    RanIn,
    RoundTrip,
    TrainingNotReached,
)
from loaderdoctor.model.frameworks import TORCH
from loaderdoctor.model.lifetime import RanAsWritten, StoodIn
from loaderdoctor.model.options import NO_WORKERS, START_METHODS
from loaderdoctor.model.runs import Evidence, Run
from loaderdoctor.model.words import listed, method_name
from loaderdoctor.rules.engine import judge
from loaderdoctor.rules.selection import split_wanted
from loaderdoctor.rules.table import TABLE, rules_applied

_STOPPED_AT_IGNORED = "it stopped at a failure that is ignored or only a note"


def _worst(verdicts: Iterable[str]) -> str:
    return min(verdicts, key=model.VERDICTS.index)


def _verdict(run: Run, findings: Sequence[model.Finding], hidden: Sequence[model.Finding]) -> str:
    """The verdict on one run, given the findings that are shown and those that are `hidden`."""

    def applies(finding: model.Finding) -> bool:
        return finding.loader == run.loader.label and run.method in finding.start_methods

    severities = {finding.severity for finding in findings if applies(finding)}
    if "error" in severities:
        return "fail"
    if "warning" in severities:
        return "warn"
    # A run whose failure is ignored or excused has not shown that the method works.
    stopped = bool(run.all(Failure)) and any(map(applies, (*findings, *hidden)))
    is_pinned = run.loader.framework == TORCH and run.loader.pinned_method not in (None, run.method)
    pinned_elsewhere = is_pinned and run.method != NO_WORKERS
    return "skipped" if run.skipped or (stopped and not pinned_elsewhere) else "ok"


def _as_written(runs: list[Run]) -> list[str]:
    """The start methods under which the user's own loader was what ran, on every rank."""
    ran = {run.method for run in runs if not run.skipped}
    stood_in = {run.method for run in runs if run.loader.own_class and not run.all(RanAsWritten)}
    return [method for method in START_METHODS if method in ran - stood_in]


def _about_own_code(runs: list[Run]) -> Iterator[str]:
    """Remarks on the start methods that ran the loader's own code, and why others did not."""
    name = runs[0].loader.own_class
    written = _as_written(runs)
    if name and written:
        yield f"{name}'s own code was run under {listed(map(method_name, written))}."
    by_reason = defaultdict(list)
    for run in runs:
        if name and not run.skipped and not run.all(RanAsWritten):
            stood_in = run.first(StoodIn)
            by_reason[stood_in.reason if stood_in else "that showed a fault"].append(run.method)
    for reason, methods in by_reason.items():
        where = listed(dict.fromkeys(map(method_name, methods)))
        yield f"Under {where}, only a stock DataLoader with {name}'s parts was run, as {reason}."


def _account(runs: list[Run], default_method: str) -> Account | None:
    """A training loader's account: under the start method that it uses, if that has one."""
    loader = runs[0].loader
    in_use = loader.pinned_method or default_method
    in_use_first = sorted(runs, key=lambda run: run.method != in_use)
    counts = [count for run in in_use_first for count in run.all(EpochCounted)]
    return counts[0].account if counts and loader.for_training else None


def _loader_report(
    runs: list[Run],
    findings: Sequence[model.Finding],
    hidden: Sequence[model.Finding],
    environment: model.Environment,
) -> model.LoaderReport:
    """Sum up all the runs of one loader, on every rank."""
    loader = runs[0].loader
    by_method = {method: [run for run in runs if run.method == method] for method in START_METHODS}
    coverage = {
        method: model.Coverage(method_runs[0].samples_read, loader.samples, method_runs[0].complete)
        for method, method_runs in by_method.items()
        if not method_runs[0].skipped and loader.shape != "transform"
    }
    trips = [trip for run in runs for trip in run.all(RoundTrip)]
    trips.sort(
        key=lambda trip: not trip.culprits
    )  # The parts shown are of one that failed, if any.
    return model.LoaderReport(
        label=loader.label,
        name=loader.name,
        shape=loader.shape,
        samples=loader.samples,
        batch_size=loader.batch_size,
        workers=max(run.launched.workers for run in runs),
        start_methods={
            method: _worst(_verdict(run, findings, hidden) for run in method_runs)
            for method, method_runs in by_method.items()
        },
        coverage=coverage,
        pinned_method=loader.pinned_method,
        parts=trips[0].parts if trips else (),
        remarks=(*loader.remarks, *_about_own_code(runs)),
        as_written=tuple(_as_written(runs)),
        for_training=loader.for_training,
        framework=loader.framework,
        ranks=tuple(sorted({run.rank for run in runs if run.rank is not None})),
        partly_checked=tuple(
            method
            for method, method_runs in by_method.items()
            if any(run.all(NotChecked) and not run.skipped for run in method_runs)
        ),
        own_batch_size=next((run.own_batch_size for run in runs if run.own_batch_size), None),
        account=_account(runs, environment.default_start_method),
    )


class _Gap(NamedTuple):
    """Something that was not checked. It is expected if it follows from the user's choices."""

    sentence: str
    is_expected: bool = False


def _gaps_in_runs(
    runs: Sequence[Run], loaders: Sequence[model.LoaderReport], has_ignored: bool
) -> Iterator[_Gap]:
    """One gap for each reason, which names the start methods and loaders that it holds for."""
    runs_by_reason = defaultdict(list)
    verdicts = {loader.label: loader.start_methods for loader in loaders}
    for run in runs:
        if run.method not in (NO_WORKERS, run.loader.pinned_method, *run.framework.start_methods):
            continue
        events = run.all(NotChecked)
        if verdicts[run.loader.label][run.method] == "skipped" and run.all(Failure):
            kind = NotChosen if has_ignored else NotChecked
            events.append(kind(_STOPPED_AT_IGNORED, whole_run=True))
        for event in events:
            is_expected = isinstance(event, NotChosen)
            runs_by_reason[event.reason.rstrip("."), event.whole_run, is_expected].append(run)
    for (reason, whole_run, is_expected), affected_runs in runs_by_reason.items():
        where = listed(dict.fromkeys(method_name(run.method) for run in affected_runs))
        labels = dict.fromkeys(run.loader.label for run in affected_runs)
        if len(labels) < len(loaders):
            where += f" for {listed(labels)}"
        yield _Gap(f"{where}, as {reason}." if whole_run else f"{reason} ({where}).", is_expected)


def _other_gaps(gathered: Evidence, failed_rules: Sequence[InternalError]) -> Iterator[_Gap]:
    """The gaps that belong to no single run."""
    for failure in failed_rules:
        yield _Gap(f"{failure.reason}.")
    for reason in dict.fromkeys(event.reason for event in gathered.all(NotChecked)):
        yield _Gap(reason)
    for framework in dict.fromkeys(run.framework for run in gathered.runs):
        if framework.unchecked_rules:
            rules = listed(framework.unchecked_rules)
            sentence = f"{rules}, as these rules cannot be applied to {framework.title}."
            yield _Gap(sentence, is_expected=True)
    if any(run.loader.pin_memory and not run.skipped for run in gathered.runs):
        yield _Gap(
            "pinning, as pin_memory=True would start the GPU. Batches were only searched for "
            "tensors that cannot be pinned."
        )


def _folded_over_loaders(findings: Sequence[model.Finding]) -> tuple[model.Finding, ...]:
    """Merge the findings that several of a command's loaders have in common.

    A script's splits are mostly one class, where one change repairs them all.
    """
    folded: dict[object, model.Finding] = {}
    for position, finding in enumerate(findings):
        is_sample = (finding.path or "").startswith("dataset[")
        without_loader = replace(finding, loader="", ranks=(), detail="", symptom="", stack=())
        key = without_loader if finding.source and not is_sample else position
        first = folded.setdefault(key, finding)
        if first is not finding:
            folded[key] = replace(first, also_in=(*first.also_in, finding.loader))
    return tuple(folded.values())


def _raise_internal_errors(gathered: Evidence, failed_rules: Sequence[InternalError]) -> None:
    """Raise if loaderdoctor's own code failed anywhere. The tests ask for this."""
    failures = gathered.all(InternalError)
    for run in gathered.runs:
        failures += run.all(InternalError)
    failures += failed_rules
    if failures:
        raise RuntimeError(" ".join(failure.reason for failure in failures))


def _least_coverage(loaders: Sequence[model.LoaderReport]) -> model.Coverage:
    """The coverage of the first loader's run that read least, among those that read any.

    A report has one such figure, and a command's training loader comes first.
    """
    coverages = list(loaders[0].coverage.values()) if loaders else []
    with_samples = [coverage for coverage in coverages if coverage.samples_read]
    return min(
        with_samples or coverages,
        key=lambda coverage: coverage.samples_read,
        default=model.Coverage(samples_read=0, samples=None),
    )


def _ran_nothing(runs: Sequence[Run], start_methods: Sequence[str]) -> bool:
    """Whether every run with workers that was asked for was skipped. With none, all runs count."""
    asked = [
        run
        for run in runs
        if run.method != NO_WORKERS and run.method in start_methods and run.loader.most_workers != 0
    ]
    return all(run.skipped for run in asked or runs)


def conclude(report: model.Report, gathered: Evidence) -> model.Report:
    """Apply the rules to the evidence, and return `report` with the results filled in."""
    runs = gathered.runs
    options = gathered.options
    all_judged, failed_rules = judge(runs)
    if os.environ.get("LOADERDOCTOR_RAISE_INTERNAL_ERRORS"):
        _raise_internal_errors(gathered, failed_rules)
    applied = rules_applied(options.select)
    found = [judged.finding for judged in all_judged if judged.finding.rule in applied]
    wanted, hidden = split_wanted(found, options)
    most_paths = None if options.full else PATHS_LISTED
    findings = [replace(finding, also_at=finding.also_at[:most_paths]) for finding in wanted]
    by_loader = defaultdict(list)
    for run in runs:
        by_loader[run.loader.number].append(run)
    ran_in = gathered.first(RanIn)
    environment = ran_in.environment if ran_in else report.environment
    loaders = tuple(
        _loader_report(its_runs, findings, hidden, environment) for its_runs in by_loader.values()
    )
    gaps = [
        *_gaps_in_runs(runs, loaders, has_ignored=bool(hidden)),
        *_other_gaps(gathered, failed_rules),
    ]
    return replace(
        report,
        environment=environment,
        command_failed=bool(gathered.all(CommandFailed)),
        chosen_samples=options.samples,
        missed_training=bool(gathered.all(TrainingNotReached)),
        start_methods={
            method: _worst([loader.start_methods[method] for loader in loaders] or ["skipped"])
            for method in START_METHODS
        },
        findings=_folded_over_loaders(findings) if gathered.of_command else tuple(findings),
        coverage=_least_coverage(loaders),
        loaders=loaders,
        not_checked=tuple(gap.sentence for gap in gaps),
        expected_gaps=tuple(gap.sentence for gap in gaps if gap.is_expected),
        rules_not_applied=tuple(rule for rule in TABLE if rule not in applied),
        ran_nothing=_ran_nothing(runs, options.start_methods),
        ignored=len(hidden),
        ignored_findings=tuple(hidden),
        fail_on=options.fail_on,
    )
