"""Checking the target, and reading its samples, with the patched files in place of its own.

It runs in the supervisor.
"""

import json
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from loaderdoctor.checking.planning.collector import Collector
from loaderdoctor.hooking.launching import environment_with_hook
from loaderdoctor.model.errors import UsageError
from loaderdoctor.model.evidence import Event, LoaderFound, StoppedOnTheWay
from loaderdoctor.model.options import NO_WORKERS, CheckOptions
from loaderdoctor.model.runs import Evidence
from loaderdoctor.probe.build_problems import build_problem
from loaderdoctor.probe.session import Plan
from loaderdoctor.probe.supervisor import Supervisor, open_supervisor
from loaderdoctor.render.progress import Notice
from loaderdoctor.repairing.digests import DigestTask, before_build
from loaderdoctor.repairing.project import Project
from loaderdoctor.targets.target import Target

Readings = dict[tuple[int | None, int], list[Event]]
"""The events of reading without workers, by rank and loader number."""


@dataclass(frozen=True)
class Prober:
    """Runs sessions for `fix`, on the project as some edits leave it."""

    target: Target
    options: CheckOptions
    progress: Callable[[str], None]

    @contextmanager
    def _supervisor(self, project: Project, echoes: bool, **variables: str) -> Iterator[Supervisor]:
        """A supervisor whose sessions import the patched files, and have `variables` set."""
        with tempfile.TemporaryDirectory(prefix="loaderdoctor-") as folder:
            copies = {
                str(path): str(Path(folder, f"{number}.py"))
                for number, path in enumerate(project.patched)
            }
            for path, data in project.patched.items():
                Path(copies[str(path)]).write_bytes(data)
            index = Path(folder, "index.json")
            index.write_text(json.dumps(copies))
            if copies:
                variables = environment_with_hook(LOADERDOCTOR_PATCHES=str(index), **variables)
            patience = self.options.patience
            with open_supervisor(self.target, patience, variables, echoes) as supervisor:
                yield supervisor

    def check(self, project: Project, activity: str) -> Evidence:
        """Run a whole check on the project. `activity` goes before each line of progress."""

        def show(status: str) -> None:
            if not isinstance(status, Notice):  # The report of `fix` says what was repaired.
                self.progress(f"{activity}{status}")

        # What the program prints as it starts is shown once, and not again for each proof.
        with self._supervisor(project, echoes=not project.patched) as supervisor:
            collector = Collector(
                supervisor,
                self.target,
                replace(self.options, select=()),  # A proof has to look at every rule.
                show,
            )
            collector.collect()
        return replace(collector.gathered(self.target), options=self.options)

    def read(self, project: Project) -> Readings:
        """Take checksums of each loader's samples, without workers.

        If a session stops on its way, another is started for the loaders that it did not meet.
        """
        self.progress("reading samples without workers, to compare them")
        readings: Readings = defaultdict(list)
        plan = Plan(self.target, DigestTask(), None, before_build=before_build)
        with self._supervisor(project, echoes=False, PYTHONHASHSEED="0") as supervisor:
            while True:
                session = supervisor.start(plan)
                while not session.over:
                    supervisor.poll()
                if problem := build_problem(session, supervisor, self.target):
                    raise UsageError(problem)
                for key, event in session.events:
                    if key.method == NO_WORKERS:
                        readings[key.rank, key.loader].append(event)
                if not session.own(StoppedOnTheWay):
                    return readings
                met = {loader.number for loader in session.own(LoaderFound)}
                plan = replace(plan, finished_loaders=plan.finished_loaders | met)
