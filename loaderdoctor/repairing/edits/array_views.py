"""The writes that tell a view of an array from the copy that a spawned worker gets of it.

It runs in the supervisor.
"""

import ast
import re

from loaderdoctor.repairing.edits.program import Program
from loaderdoctor.repairing.syntax import last_name

_MAKING_A_VIEW = re.compile(
    r"T|flat|real|imag|reshape|view|ravel|squeeze|expand_dims|transpose|(swap|move|roll)ax[ei]s"
    r"|(array_|[hvd])split|flip(lr|ud)?|rot90|diagonal|broadcast_\w+|values|to_numpy"
)
_WRITING_INTO_AN_ARRAY = re.compile(r"[a-z]\w*_|shuffle|sort|fill\w*|put\w*|copyto|place|cv2")
"""PyTorch ends such a method with an underscore, and OpenCV draws into its argument."""


def _may_write_in_place(node: ast.AST) -> bool:
    if isinstance(node, (ast.Name, ast.Attribute)):
        return bool(_WRITING_INTO_AN_ARRAY.fullmatch(last_name(node)))
    if isinstance(node, ast.keyword):
        return node.arg in ("out", "inplace")
    if isinstance(node, ast.Subscript):
        is_field = isinstance(getattr(node.slice, "value", None), str)
        return isinstance(node.ctx, ast.Store) and not is_field
    return isinstance(node, ast.AugAssign)


def workers_may_write_in_place(program: Program, contents: list[ast.AST]) -> bool:
    """Whether their code may, or a transform among the `contents` has been told to."""
    calls = (node for node in contents if isinstance(node, ast.Call))
    keywords = [keyword for call in calls for keyword in call.keywords]
    return any(map(_may_write_in_place, [*program.worker_nodes, *keywords]))


def _may_be_a_view(node: ast.AST, program: Program) -> bool:
    if isinstance(node, ast.Subscript):
        return isinstance(node.ctx, ast.Load) and isinstance(node.slice, (ast.Slice, ast.Tuple))
    if not isinstance(node, (ast.Name, ast.Attribute)):
        return False
    is_member = isinstance(node, ast.Attribute) or program.scopes.library_paths(node)
    is_split = "numpy.split" in program.scopes.library_paths(node)
    return is_split or bool(is_member and _MAKING_A_VIEW.fullmatch(last_name(node)))


def view_among(contents: list[ast.AST], program: Program) -> str | None:
    """The code of what may be a view of an array. Without NumPy or pandas, a slice is a copy."""
    paths = (path for node in contents for path in program.scopes.library_paths(node))
    if not any(path.startswith(("numpy", "pandas", "h5py", "cv2", "pickle")) for path in paths):
        return None
    return next((ast.unparse(node) for node in contents if _may_be_a_view(node, program)), None)
