"""Runs the rules over every run, and folds what they find into findings.

It runs in the supervisor.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from loaderdoctor.model.evidence import Failure, InternalError, SampleFailed
from loaderdoctor.model.frameworks import TORCH
from loaderdoctor.model.harms import Seeding
from loaderdoctor.model.options import NO_WORKERS, START_METHODS, WORKER_METHODS
from loaderdoctor.model.remedies import RegisterReducer, Remedy, SeedInWorkers
from loaderdoctor.model.report import SEVERITIES, Finding
from loaderdoctor.model.runs import Run
from loaderdoctor.objects.frames import describe_own_error
from loaderdoctor.rules.base import Case, Fault, Rule, natural_order
from loaderdoctor.rules.catalogue import RULES
from loaderdoctor.rules.shared.snippets import REDUCER_CHANGES, joined_helpers, seeding_code


@dataclass(frozen=True)
class _Sighting:
    """One sighting of a fault: with the run that showed it, and the other runs of that loader."""

    fault: Fault
    run: Run
    case: Case


def _apply_rules(run: Run, case: Case, gaps: list[InternalError]) -> Iterator[tuple[Rule, Fault]]:
    """Yield each rule's faults in this run, hiding from later rules the events they explain.

    A rule that raises is skipped, and added to `gaps`.
    """
    for rule in RULES.values():
        if rule.name in run.framework.unchecked_rules:
            continue
        try:
            faults = list(rule.detect(run, case))
        except Exception as error:
            gaps.append(InternalError.of(rule.name, describe_own_error(error), whole_run=False))
            continue
        for fault in faults:
            if not fault.only_explains:
                yield rule, fault
        explained = {id(event) for fault in faults for event in fault.explains}
        if explained:
            unexplained = tuple(event for event in run.events if id(event) not in explained)
            run = replace(run, events=unexplained)


def _affected_methods(sightings: list[_Sighting]) -> tuple[str, ...]:
    """The start methods that a fault applies to, in the usual order."""
    methods = {sighting.run.method for sighting in sightings}
    for sighting in sightings:
        if sighting.fault.everywhere:
            methods |= {method for method, run in sighting.case.runs.items() if not run.skipped}
    return tuple(method for method in START_METHODS if method in methods)


def _why_harmless_as_configured(methods: tuple[str, ...], case: Case) -> str:
    """A sentence on why a fault cannot strike the loader as the user runs it, or else ""."""
    loader = case.runs[NO_WORKERS].loader
    if loader.pinned_method and not {loader.pinned_method, NO_WORKERS} & set(methods):
        verb = "asks for" if loader.framework == TORCH else "uses"
        return f"Only a note, as your code {verb} {loader.pinned_method}."
    working = case.runs_that_read(WORKER_METHODS)
    without_workers = case.runs[NO_WORKERS]
    # A loader needs its workers if the very first sample fails without them, or if they read whole
    # epochs. Otherwise they may merely not have reached the sample that fails.
    fails_at_once = any(failure.position == 0 for failure in without_workers.all(SampleFailed))
    needs_workers = fails_at_once or (
        bool(without_workers.all(Failure)) and all(run.complete for run in working)
    )
    if methods == (NO_WORKERS,) and loader.workers and working and needs_workers:
        argument = without_workers.framework.workers_argument
        return f"Only a note, as your loader has {argument}={loader.workers}."
    return ""


def _remedies(lead: _Sighting, all_sightings: list[_Sighting]) -> tuple[Remedy, ...]:
    """The lead's remedies, with a SeedInWorkers widened to all the loader's faulty generators.

    One worker_init_fn has to seed them all.
    """
    remedies = []
    for remedy in lead.fault.fix.remedies:
        if isinstance(remedy, SeedInWorkers) and remedy.seedings:
            remedy = replace(remedy, seedings=_seedings_of(lead.run.loader.number, all_sightings))
        remedies.append(remedy)
    return tuple(remedies)


def _seedings_of(loader_number: int, all_sightings: list[_Sighting]) -> tuple[Seeding, ...]:
    """Every seeding that a remedy proposes for this loader, one for each path, sorted by path."""
    by_path = {}
    for sighting in all_sightings:
        if sighting.run.loader.number != loader_number:
            continue
        for remedy in sighting.fault.fix.remedies:
            if isinstance(remedy, SeedInWorkers):
                for seeding in remedy.seedings:
                    by_path[seeding.place.path] = seeding
    return tuple(by_path[path] for path in sorted(by_path))


def _fix_code(lead: _Sighting, remedies: tuple[Remedy, ...]) -> str:
    """The code to print with the fix, which also covers the other culprits of its kind."""
    is_torch = lead.run.loader.framework == TORCH
    for remedy in remedies:
        if isinstance(remedy, SeedInWorkers):
            return seeding_code(remedy.seedings, remedy.init_fn, lead.run.framework)
        if (
            isinstance(remedy, RegisterReducer)
            and remedy.helper not in REDUCER_CHANGES
            and is_torch
        ):
            code = joined_helpers(["reducers", remedy.helper])
            return f"# Or add this to the file, at its top level:\n{code}"
    return lead.fault.fix.code


def _detail(lead: _Sighting, methods: tuple[str, ...]) -> str:
    """The fault's detail, with whether it also happens without workers if that is to be said."""
    fault = lead.fault
    no_workers = lead.run.framework.no_workers
    if fault.without_workers is None:
        return fault.detail
    if not fault.without_workers:
        return f"{fault.detail} It does not happen with {no_workers}."
    if methods == (NO_WORKERS,) and lead.case.runs_that_read(WORKER_METHODS):
        return f"It was seen only with {no_workers}."
    return f"{fault.detail} This is not a worker problem: it also happens with {no_workers}."


class Judged(NamedTuple):
    """A finding, with its loader's number and the remedies that `fix` may try."""

    finding: Finding
    loader: int
    remedies: tuple[Remedy, ...]


def _lead(sightings: list[_Sighting]) -> _Sighting:
    """The sighting whose words the finding takes.

    Taking the first path makes the order stable. A worker's view has the symptom that users meet.
    """

    def order(sighting: _Sighting) -> tuple[tuple[int, str], bool]:
        return natural_order(sighting.fault.path or ""), sighting.run.method == NO_WORKERS

    return min(sightings, key=order)


def _judged(rule: Rule, sightings: list[_Sighting], all_sightings: list[_Sighting]) -> Judged:
    """Fold the sightings of one fault into a finding. `all_sightings` are those of every fault."""
    lead = _lead(sightings)
    fault = lead.fault
    methods = _affected_methods(sightings)
    paths: set[str] = set()
    for sighting in sightings:
        paths.update(path for path in (sighting.fault.path, *sighting.fault.also_at) if path)
    ranks = {sighting.run.rank for sighting in sightings if sighting.run.rank is not None}
    remedies = _remedies(lead, all_sightings)
    others = sorted(paths - {fault.path}, key=natural_order)
    excuse = _why_harmless_as_configured(methods, lead.case)
    if rule.harms_only_training and not lead.run.loader.for_training:
        excuse = "Only a note, as this loader does not seem to be for training."
    severity = "error" if fault.is_error else rule.severity
    finding = Finding(
        rule=rule.name,
        severity="note" if excuse or fault.only_a_note else severity,
        path=fault.path,
        message=fault.message,
        fix=fault.fix.text,
        start_methods=methods,
        also_at=tuple(others),
        count=max(len(paths), *(sighting.fault.count for sighting in sightings)),
        detail=f"{_detail(lead, methods)} {excuse}".strip(),
        symptom=fault.symptom,
        fix_code=_fix_code(lead, remedies),
        source=fault.source,
        stack=fault.stack,
        loader=lead.run.loader.label,
        ranks=tuple(sorted(ranks)),
        has_remedy=bool(remedies) and lead.run.loader.framework == TORCH,
    )
    return Judged(finding, lead.run.loader.number, remedies)


def _cases(runs: Iterable[Run]) -> Iterator[tuple[int, Case]]:
    """Group the runs into a case for each loader on each rank, with the loader's number."""
    grouped: dict[tuple[int | None, int], dict[str, Run]] = defaultdict(dict)
    for run in runs:
        grouped[run.rank, run.loader.number][run.method] = run
    for (_, number), by_method in grouped.items():
        yield number, Case(by_method)


def judge(runs: Iterable[Run]) -> tuple[list[Judged], list[InternalError]]:
    """The findings, worst first and each with all its paths, and the rules that failed to run."""
    gaps: list[InternalError] = []
    by_fault: dict[tuple[str, int, object], list[_Sighting]] = defaultdict(list)
    for number, case in _cases(runs):
        for run in case.runs.values():
            for rule, fault in _apply_rules(run, case, gaps):
                key = fault.path if fault.key is None else fault.key
                by_fault[rule.name, number, key].append(_Sighting(fault, run, case))
    all_sightings = [sighting for sightings in by_fault.values() for sighting in sightings]
    findings = [
        _judged(RULES[rule_name], sightings, all_sightings)
        for (rule_name, _, _), sightings in by_fault.items()
    ]
    findings.sort(key=lambda judged: SEVERITIES.index(judged.finding.severity))
    return findings, list(dict.fromkeys(gaps))
