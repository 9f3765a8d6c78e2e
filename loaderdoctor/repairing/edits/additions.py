"""What a program puts into an object after it has made it. It runs in the supervisor."""

import ast
from collections.abc import Iterator

from loaderdoctor.repairing.edits.calls import call_around, is_called, parameters_given
from loaderdoctor.repairing.edits.program import Program
from loaderdoctor.repairing.syntax import arguments_of, last_name, nodes_of

_KEEPING_THE_MEMBERS = {
    *("enumerate", "zip", "tqdm", "reversed", "sorted", "list", "vars"),
    *("get", "setdefault", "values", "items"),
}


def _is_left_behind(member: ast.Attribute | ast.Subscript, program: Program) -> bool:
    """Whether it is an attribute that no worker reads, such as a tracker's run in the options."""
    if isinstance(member, ast.Subscript) or member.attr == "__dict__":
        return False
    return not is_called(member, program) and member.attr not in program.read_by_workers


def _variables_given(value: ast.expr, program: Program) -> list[ast.Name | ast.arg]:
    """Those that an assignment, a loop or a statement such as `fill(value)` binds to the value."""
    parent = program.scopes.parents[value]
    call = call_around(value, program)
    if call and isinstance(program.scopes.parents[call], ast.Expr):
        return list(parameters_given(value, call, program))
    targets = []
    if isinstance(parent, ast.Assign) and value is parent.value:
        targets = parent.targets
    elif isinstance(parent, ast.For) and value is parent.iter:
        targets = [parent.target]
    return [name for name in nodes_of(ast.Name, *targets) if isinstance(name.ctx, ast.Store)]


def _parts_reached(value: ast.expr, program: Program) -> Iterator[ast.expr]:
    """The next expressions that may be the value too, or a part of it."""
    parent = program.scopes.parents[value]
    if isinstance(parent, (ast.Attribute, ast.Subscript)):
        if value is parent.value and not _is_left_behind(parent, program):
            yield parent
    elif isinstance(parent, ast.Call) and last_name(parent.func) in _KEEPING_THE_MEMBERS:
        yield parent
    for variable in _variables_given(value, program):
        yield from program.scopes.uses_of(variable)


def added_through(uses: list[ast.Name] | list[ast.Attribute], program: Program) -> list[ast.expr]:
    """The targets and arguments of statements such as `use.a = x` and `use[0].append(x)`."""
    added: list[ast.expr] = []
    reached: list[ast.expr] = list(uses)
    known = set(reached)
    for value in reached:  # The list grows as it is read.
        parent = program.scopes.parents[value]
        if isinstance(value, (ast.Attribute, ast.Subscript)) and isinstance(value.ctx, ast.Store):
            added.append(value)
        elif isinstance(parent, ast.Call) and last_name(parent.func) == "setattr":
            added += parent.args[2:]
        elif isinstance(parent, ast.Call) and value is parent.func:
            is_dropped = isinstance(program.scopes.parents[parent], ast.Expr)
            if is_dropped or last_name(value) == "setdefault":
                added += arguments_of(parent)
        new = [part for part in _parts_reached(value, program) if part not in known]
        known.update(new)
        reached += new
    return added
