"""The code that can tell our wrapper from a cv2.VideoCapture. It runs in the supervisor."""

import ast
import re

from loaderdoctor.repairing.edits.base import Context
from loaderdoctor.repairing.edits.helpers import what_helpers_may_change, without_helpers
from loaderdoctor.repairing.edits.program import Program
from loaderdoctor.repairing.edits.program_files import program_around
from loaderdoctor.repairing.edits.spawning import what_spawning_may_change
from loaderdoctor.repairing.source import SourceFile
from loaderdoctor.repairing.syntax import last_name, names_called, nodes_of

_NAME_OF_OPENCV = re.compile(r"(<class ')?cv2(\.|\.VideoCapture.*)?")
_SEEKING = re.compile(r"\.set\((\S*CAP_PROP_POS_\w+|[012]),")
_ALWAYS_RUN = (ast.Expr, ast.Assign, ast.Assert, ast.Call)
_VIDEO_VARIABLES = ("OPENCV_FFMPEG_CAPTURE", "OPENCV_VIDEOIO_PRIORITY")
_FROM_THE_START = (
    "A forked worker will start each epoch where the main process stands in the video, and not "
    "where the last epoch's worker stopped."
)
_NEEDS_THE_TYPE = "Your code may need a cv2.VideoCapture itself, and will get a wrapper."
_OPENED_OTHERWISE = "A worker opens the video again, perhaps without your OPENCV_ variables."
_HIDES_A_MODULE = "The wrapper imports Python's `resource`, and may get your resource.py instead."
_SAVED_BY_VALUE = "A class that dill saves from a script will need the helpers where it is loaded."


def _needs_the_real_capture(tree: ast.Module) -> bool:
    """Whether the class is used for more than making one, `isinstance` or an annotation."""
    harmless: list[ast.AST] = []
    for node in ast.walk(tree):
        harmless += filter(None, (getattr(node, name, None) for name in ("annotation", "returns")))
        if isinstance(node, ast.Call) and ast.unparse(node.func) == "isinstance":
            harmless += node.args[1:]
        if isinstance(node, ast.Call) and ast.unparse(node.func) == "_capture_for_workers":
            harmless += node.args[:1]  # An earlier repair has made this call.
    allowed = {*nodes_of(ast.AST, *harmless), *(call.func for call in nodes_of(ast.Call, tree))}
    return any(
        "VideoCapture" in (getattr(node, field, None) for field in ("id", "attr", "value"))
        for node in set(ast.walk(tree)) - allowed
    )


def _texts_in(tree: ast.Module) -> list[str]:
    constants = nodes_of(ast.Constant, without_helpers(tree))
    return [constant.value for constant in constants if isinstance(constant.value, str)]


def _tests_names_of_types(source: SourceFile, context: Context) -> bool:
    """Whether some file may look for "cv2" in what `type` gives, which no wrapper can change."""
    return any(
        "type" in names_called(without_helpers(tree))
        and any(_NAME_OF_OPENCV.fullmatch(text) for text in _texts_in(tree))
        for tree in context.project.trees_mentioning(source, "cv2")
    )


def _sets_options_of_videos(source: SourceFile, context: Context) -> bool:
    trees = context.project.trees_mentioning(source, *_VIDEO_VARIABLES)
    return any(text.startswith(_VIDEO_VARIABLES) for tree in trees for text in _texts_in(tree))


def _uses_dill(source: SourceFile, context: Context) -> bool:
    """Whether the code of this file, or of one near it, mentions dill."""
    trees = context.project.trees_mentioning(source, "dill")
    return any(re.search(r"\bdill\b", ast.unparse(tree)) for tree in trees)


def _is_a_read_of_a_frame(call: ast.Call, program: Program) -> bool:
    """A video's `read` gives a pair, and a file's does not."""
    parent = program.scopes.parents[call]
    targets = getattr(parent, "targets", [])
    may_be_a_pair = isinstance(parent, (ast.Subscript, ast.Return)) or bool(
        nodes_of(ast.Tuple, *targets)
    )
    return last_name(call.func) == "grab" or (last_name(call.func) == "read" and may_be_a_pair)


def _follows_a_seek(read: ast.Call, program: Program) -> bool:
    """Whether plain code before it, in its block or in one around that, sets a position."""
    for node in program.scopes.above(read):
        if isinstance(node, ast.FunctionDef):
            break
        holder = program.scopes.parents.get(node)
        for block in (getattr(holder, field, None) for field in ("body", "orelse", "values")):
            if isinstance(block, list) and node in block:
                earlier = block[: block.index(node)]
                plain = (one for one in earlier if isinstance(one, _ALWAYS_RUN))
                if any(_SEEKING.search(ast.unparse(code)) for code in plain):
                    return True
    return False


def _may_read_in_order(program: Program) -> bool:
    """Whether a worker may, with other options or in a subclass that the check did not meet."""
    calls = nodes_of(ast.Call, *program.worker_code)
    reads = (call for call in calls if _is_a_read_of_a_frame(call, program))
    return not all(_follows_a_seek(read, program) for read in reads)


def what_a_wrapper_may_change(source: SourceFile, context: Context) -> str:
    """A sentence on what wrapping a cv2.VideoCapture may change, or else ""."""
    if context.is_stream:
        return _FROM_THE_START
    trees = context.project.trees_mentioning(source, "VideoCapture")
    if any(_needs_the_real_capture(without_helpers(tree)) for tree in trees):
        return _NEEDS_THE_TYPE
    if _tests_names_of_types(source, context):
        return _NEEDS_THE_TYPE
    if _sets_options_of_videos(source, context):
        return _OPENED_OTHERWISE
    if "resource" in context.project.modules_near(source):
        return _HIDES_A_MODULE
    if _uses_dill(source, context):
        return _SAVED_BY_VALUE
    program = program_around(source, context.project, context.runs, context.made_at())
    if _may_read_in_order(program):
        return _FROM_THE_START
    change = what_spawning_may_change(program, context.runs)
    return change or what_helpers_may_change(source, context.project)
