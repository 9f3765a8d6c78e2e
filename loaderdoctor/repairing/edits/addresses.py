"""The objects that workers turn into text, which may then hold an address in memory.

A forked worker has the main process's addresses, and a spawned one has others, so a key or a seed
that is made from such a text differs. It runs in the supervisor.
"""

import ast
from collections.abc import Iterator

from loaderdoctor.repairing.edits.flow import values_by_name, with_sources
from loaderdoctor.repairing.edits.program import Program
from loaderdoctor.repairing.syntax import arguments_of, last_name, names_called, nodes_of

_MAKING_TEXT = ("str", "repr", "format")
_SHOWING_TEXT = ("print", "warn")
_DESCRIBING = ("__repr__", "__str__")


def _values_made_text(code: ast.AST) -> Iterator[ast.expr]:
    yield from (field.value for field in nodes_of(ast.FormattedValue, code))
    for call in nodes_of(ast.Call, code):
        if last_name(call.func) in _MAKING_TEXT:
            yield from arguments_of(call)
    for operation in nodes_of(ast.BinOp, code):
        if isinstance(operation.op, ast.Mod) and isinstance(operation.left, ast.Constant):
            yield operation.right


def _parts_of_messages(program: Program) -> set[ast.expr]:
    """What is only shown to the user, in an error, a print or an object's description."""
    code = program.worker_code
    messages: list[ast.AST] = [*nodes_of((ast.Raise, ast.Assert), *code)]
    messages += [one for one in nodes_of(ast.Call, *code) if last_name(one.func) in _SHOWING_TEXT]
    messages += [one for one in nodes_of(ast.FunctionDef, *code) if one.name in _DESCRIBING]
    return set(nodes_of(ast.expr, *messages))


def _spellings_of_objects(program: Program) -> set[str]:
    """How workers may spell a function, or an instance of a class of the user's."""
    values = list(values_by_name(program))
    given_a_value = {name for name, _ in values}
    names = given_a_value & names_called(*program.worker_code)
    for name, value in values:
        if isinstance(value, ast.Call) and last_name(value.func) in program.class_names:
            names.add(name)
    functions = {function.name for function in program.functions} - given_a_value
    of_modules = names & {binding.name for binding in program.bindings}
    return {"self", *functions, *of_modules, *(f"self.{name}" for name in names)}


def object_made_text(program: Program) -> str | None:
    """The code of a function or an instance that workers format, other than for a message."""
    shown = _parts_of_messages(program)
    values = [value for code in program.worker_code for value in _values_made_text(code)]
    formatted = with_sources([value for value in values if value not in shown], program)
    return min(_spellings_of_objects(program) & set(map(ast.unparse, formatted)), default=None)
