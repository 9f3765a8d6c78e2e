"""The sets whose order may decide a sample. A spawned worker builds each one anew.

A set passes only if each use of it is known to ignore the order. It runs in the supervisor.
"""

import ast
from collections.abc import Iterator

from loaderdoctor.repairing.edits.flow import values_by_name
from loaderdoctor.repairing.edits.program import Program
from loaderdoctor.repairing.syntax import last_name, nodes_of

_SET_CLASSES = ("set", "frozenset")
_VIEWS = ("keys", "items")
_IGNORING_THE_ORDER = {"len", "sorted", "min", "max", "any", "all", "bool", "isinstance", "print"}
"""With a `key`, the order still decides a tie."""
_FIXING_THE_ORDER = {"list", "tuple", "enumerate", "zip"}
_GIVING_A_SET = {*_SET_CLASSES, "defaultdict", "union", "intersection", "difference", "copy", "get"}
_GIVING_NO_MEMBER = {"add", "update", "discard", "remove", "issubset", "issuperset", "isdisjoint"}


def _sets_made(code: list[ast.AST], program: Program) -> Iterator[ast.AST]:
    """The literals, the mentions of `set`, and the operations on a dict's keys or items."""

    def is_a_view(value: ast.expr) -> bool:
        return isinstance(value, ast.Call) and last_name(value.func) in _VIEWS

    views = {name for name, value in values_by_name(program) if is_a_view(value)}
    for node in code:
        sides = [node.left, node.right] if isinstance(node, ast.BinOp) else []
        is_of_a_view = any(is_a_view(side) or last_name(side) in views for side in sides)
        names_the_class = isinstance(node, ast.Name) and node.id in _SET_CLASSES
        if is_of_a_view or names_the_class or isinstance(node, (ast.Set, ast.SetComp)):
            yield node


class _Uses:
    """Follows a set, or a container of sets, through the code that makes or reads a dataset."""

    def __init__(self, program: Program, contents: list[ast.AST]) -> None:
        self._parents = program.scopes.parents
        self._of_workers = dict.fromkeys(program.worker_nodes)
        self.code = [*self._of_workers, *contents]

    def of_name(self, name: str) -> list[ast.AST]:
        uses = (node for node in self.code if isinstance(node, (ast.Name, ast.Attribute)))
        return [use for use in uses if isinstance(use.ctx, ast.Load) and last_name(use) == name]

    def _after_a_call(self, value: ast.AST, call: ast.Call) -> list[ast.AST] | None:
        name = last_name(call.func)
        if name in _GIVING_A_SET:
            return [call]
        is_fixed_at_first = name in _FIXING_THE_ORDER and value not in self._of_workers
        is_ignored = name in _IGNORING_THE_ORDER and not call.keywords
        gives_no_member = name in _GIVING_NO_MEMBER and value is call.func
        return [] if is_fixed_at_first or is_ignored or gives_no_member else None

    def after(self, value: ast.AST) -> list[ast.AST] | None:
        """The expressions that have the set next, or None if its order may show."""
        parent = self._parents[value]
        if isinstance(parent, (ast.Compare, ast.If, ast.While, ast.UnaryOp, ast.Expr)):
            return []
        if isinstance(parent, (ast.For, ast.comprehension)):
            return None if value in self._of_workers else []
        if isinstance(parent, ast.Call):
            return self._after_a_call(value, parent)
        is_formatted = isinstance(getattr(parent, "op", None), ast.Mod)
        passing_it_on = (ast.BinOp, ast.BoolOp, ast.IfExp, ast.Subscript, ast.Attribute)
        if isinstance(parent, passing_it_on) and not is_formatted:
            return [parent]
        if not isinstance(parent, (ast.Assign, ast.AnnAssign, ast.AugAssign)):
            return None
        targets = parent.targets if isinstance(parent, ast.Assign) else [parent.target]
        if nodes_of((ast.Tuple, ast.List), *targets):
            return None
        holders = (one.value if isinstance(one, ast.Subscript) else one for one in targets)
        return [use for holder in holders for use in self.of_name(last_name(holder))]


def set_that_workers_go_through(
    program: Program, contents: list[ast.AST], seen: set[str]
) -> str | None:
    """The code of a set, if workers may depend on the order of its members.

    `seen` are the attributes in which the check found one.
    """
    uses = _Uses(program, contents)
    sets = list(_sets_made(uses.code, program))
    sets += [use for name in sorted(seen) for use in uses.of_name(name)]
    for value in sets:  # The list grows as it is read.
        following = uses.after(value)
        if following is None:
            holder = program.scopes.parents[value]
            if isinstance(holder, ast.ClassDef):
                return holder.name
            return ast.unparse(holder if last_name(value) in _SET_CLASSES else value)
        sets += [one for one in following if one not in sets]
    return None
