"""Getting an open file, a database or a native object to each worker.

The main process keeps the very object that it had. A worker's is made from the state that this
object has when the worker starts, and not from the line that first made it.

This file runs in the supervisor.
"""

import ast
from collections.abc import Iterator

from loaderdoctor.model.remedies import OpenForWorkers, RegisterReducer
from loaderdoctor.objects.source import assignments
from loaderdoctor.repairing.edits.base import Context, Proposal, Proposals, uses_of
from loaderdoctor.repairing.edits.helpers import add_helpers
from loaderdoctor.repairing.edits.spawning import what_sending_may_change
from loaderdoctor.repairing.edits.wrapping import what_a_wrapper_may_change
from loaderdoctor.repairing.source import NoRepair, SourceFile
from loaderdoctor.repairing.syntax import nodes_of
from loaderdoctor.rules.shared.snippets import REDUCER_CHANGES

_FILE_OPENERS = ("open", "io.open", "np.load", "numpy.load", "tarfile.open", "gzip.open")
_OWN_POSITION = (
    "Every forked process will have its own position in the file, so one that reads on will no "
    "longer start where another stopped. A spawned worker lacks what was set on the file object."
)


def register_reducer(remedy: RegisterReducer, context: Context) -> Proposals:
    """Propose adding a helper that tells multiprocessing how to send the object.

    It may stand in any file that the program imports, and that imports the library itself.
    """
    refusals = []
    frames = [remedy.place.owner_at, remedy.place.source, context.made_at()]
    for frame in filter(None, frames):
        try:
            source = context.project.source(frame)
            add_helpers(source, "reducers", remedy.helper)
        except NoRepair as reason:
            refusals.append(reason)
            continue
        summary = f"Tell multiprocessing how to send {remedy.place.type_name} objects to a worker."
        changes = REDUCER_CHANGES.get(remedy.helper) or what_sending_may_change(
            source, context.project, context.runs, *frames
        )
        yield Proposal(summary, context.project.with_edits(source), changes)
        return
    raise next(iter(refusals), NoRepair("no line of your code makes it"))


def _refers_to(node: ast.AST, name: str) -> bool:
    """Whether it is `name`, an attribute of that name, or an item of either."""
    while isinstance(node, ast.Subscript):
        node = node.value
    return name in (getattr(node, "id", None), getattr(node, "attr", None))


def _values_stored(source: SourceFile, scope: ast.AST, name: str) -> Iterator[ast.expr]:
    """What is assigned or appended to `name`, and what the local variables in that hold."""
    values = [value for target, value, _ in assignments(scope) if _refers_to(target, name)]
    for call in nodes_of(ast.Call, scope):
        method = call.func
        if not isinstance(method, ast.Attribute):
            continue
        if method.attr in ("append", "setdefault") and _refers_to(method.value, name):
            values += call.args
    for value in values:
        yield value
        if isinstance(value, ast.Name) and (function := source.function_around(value)):
            yield from (
                held for target, held, _ in assignments(function) if _refers_to(target, value.id)
            )


def _opens(call: ast.Call, helper: str) -> bool:
    """Whether the call opens the kind of object that `helper` is for: a video capture or a file."""
    called = ast.unparse(call.func)
    if helper == "capture":
        return called.rpartition(".")[2] == "VideoCapture"
    has_path = bool(call.args) and not isinstance(call.args[0], ast.Starred)
    return has_path and (called in _FILE_OPENERS or called.rpartition(".")[2] == "ZipFile")


def _reconfigures_a_file(source: SourceFile, context: Context) -> bool:
    """Whether the project calls `reconfigure` on anything but the streams in `sys`.

    A text file does not tell how it treats line ends, so a worker could not follow that.
    """
    trees = context.project.trees_mentioning(source, "reconfigure")
    return any(not ast.unparse(use).startswith("sys.") for use in uses_of("reconfigure", *trees))


def open_for_workers(remedy: OpenForWorkers, context: Context) -> Proposals:
    """Propose opening the file or video through a helper that gives each worker its own."""
    place = remedy.place
    name = str(place.attribute)
    scope: ast.AST
    if place.owner:
        cls = context.owner_of(place)
        source, scope = cls.source, cls.node
    else:
        source = context.project.source(place.source)
        scope = source.tree
    values = _values_stored(source, scope, name)
    calls = {call for call in nodes_of(ast.Call, *values) if _opens(call, remedy.helper)}
    if not calls:
        raise NoRepair(f"no line of {place.owner or source.path.name} plainly opens {name}")
    if place.class_name == "TextIOWrapper" and _reconfigures_a_file(source, context):
        raise NoRepair("your code may change how the file is read after it has been opened")
    if any(source.is_among_imports(source.top_level(call)) for call in calls):
        raise NoRepair(f"{source.path.name} opens {name} before it has finished its imports")
    if remedy.helper == "capture":
        function = "_capture_for_workers"
        changes = what_a_wrapper_may_change(source, context)
        add_helpers(source, "capture")
    else:
        function = "_open_for_workers"
        changes = _OWN_POSITION
        add_helpers(source, "reducers", "open_file")
    for call in calls:
        source.call_through(call, function)
    summary = f"Give each worker a position of its own in {name}."
    yield Proposal(summary, context.project.with_edits(source), changes)
