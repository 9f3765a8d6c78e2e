"""What a file keeps up to date for forked workers, and a spawned worker would only get a copy of.

A repair that lets spawn start would turn its error into stale data. The proof cannot see that, as
it ends before training changes anything.
"""

import ast
import re
from collections.abc import Iterator

from loaderdoctor.repairing.edits.helpers import what_helpers_may_change, without_helpers
from loaderdoctor.repairing.project import Project
from loaderdoctor.repairing.source import SourceFile, nodes_of

_MAPS_MEMORY = re.compile(r"SharedMemory\(|mmap\(-1|frombuffer\(.*(buf|obj|shared)|'[rw]\+'")
_STARTS_THREADS = re.compile(r"Thread\b|ThreadPool|threading\.Timer")


def _changed_at_run_time(source: SourceFile, project: Project) -> Iterator[str]:
    """Globals and class attributes that are set by a function or a loop, and that a class reads."""
    own = without_helpers(source.tree)
    classes = nodes_of(ast.ClassDef, own)
    read = {name.id for name in nodes_of(ast.Name, *classes)}
    for statement in nodes_of(ast.Global, own):
        yield from read.intersection(statement.names)
    holders = {cls.name for cls in classes}
    for tree in project.trees_mentioning(source, *holders):
        later = nodes_of((ast.FunctionDef, ast.For, ast.While), without_helpers(tree))
        for target in nodes_of(ast.Attribute, *later):
            holder = ast.unparse(target.value).rpartition(".")[2]
            is_class = holder in holders or (holder == "cls" and tree is source.tree)
            if is_class and isinstance(target.ctx, ast.Store):
                yield f"{holder}.{target.attr}"


def what_sending_may_change(source: SourceFile, project: Project) -> str:
    """For an edit that adds helpers to `source` so that spawned workers can start."""
    if name := min(_changed_at_run_time(source, project), default=None):
        return f"Your code sets {name} as it runs, and a spawned worker will not see that."
    if _MAPS_MEMORY.search(ast.unparse(without_helpers(source.tree))):
        return "A spawned worker gets a copy of an array in mapped memory, and misses later writes."
    return what_helpers_may_change(source, project)


def what_a_new_lock_may_change(source: SourceFile) -> str:
    if _STARTS_THREADS.search(ast.unparse(without_helpers(source.tree))):
        return "A spawned worker may get data that a thread of yours is changing under the lock."
    return ""
