"""Which of the user's files make up the program that is searched. It runs in the supervisor."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from loaderdoctor.model.code import Frame
from loaderdoctor.model.evidence import RoundTrip
from loaderdoctor.model.runs import Run
from loaderdoctor.repairing.edits.helpers import without_helpers
from loaderdoctor.repairing.edits.own_imports import Imports
from loaderdoctor.repairing.edits.program import Program
from loaderdoctor.repairing.project import IMPORTING_BY_NAME, Project
from loaderdoctor.repairing.source import NoRepair, SourceFile, module_name_of
from loaderdoctor.repairing.syntax import names_called


def program_around(
    source: SourceFile, project: Project, runs: Sequence[Run], *lines: Frame | None
) -> Program:
    """The files that the loader's `runs` saw imported, and the other programs that use `source`.

    `lines` are in the other files that the loader is known to be made from.
    """
    sources = {source.path: source}
    for line in lines:
        with suppress(NoRepair):  # It may be a library's.
            other = project.source(line)
            sources.setdefault(other.path, other)
    files = (file for run in runs for trip in run.all(RoundTrip) for file in trip.user_files)
    imported = project.with_what_they_import({*sources, *(Path(file).resolve() for file in files)})
    importers = set[Path]().union(*map(project.importers_of, sources.values()))
    importers |= project.importing_by_name(source, set(map(module_name_of, imported)))
    trees = project.with_what_they_import({*imported, *importers}).values()
    if names_called(*trees) & IMPORTING_BY_NAME:  # Such as a file for each experiment.
        importers |= project.modules_to_import_by_name(source)
    importers |= project.found_through_the_path(source, trees)
    others = project.with_what_they_import(importers - imported.keys())
    return Program(
        {path: without_helpers(tree) for path, tree in imported.items()},
        {path: without_helpers(tree) for path, tree in others.items() if path not in imported},
        Imports(imported | others, source.path, set(sources)),
        has_all_callers=project.nearby(source).is_complete,
    )
