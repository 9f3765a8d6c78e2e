"""Whether the dataset stays as the check saw it. It is sent anew each time that workers start.

No search can say how an unseen object pickles. So after the dataset is made, the code may only give
it numbers, strings and the like. It runs in the supervisor.
"""

import ast
import re
from collections.abc import Iterator
from itertools import takewhile

from loaderdoctor.objects.source import assignments
from loaderdoctor.repairing.edits.flow import (
    LOADERS_FUNCTIONS,
    dataset_classes,
    datasets_of_libraries,
    given_to_datasets,
    is_scalar,
    with_sources,
)
from loaderdoctor.repairing.edits.program import Program
from loaderdoctor.repairing.syntax import (
    arguments_of,
    last_name,
    method_names,
    names_called,
    names_in,
    names_loaded,
    nodes_of,
    own_nodes,
)

_CHANGING_FROM_OUTSIDE = ("__setitem__", "__setattr__", "__iadd__")
_KEEPING_THE_VALUE = ("close", "release", "set_epoch")
_EMPTY_CONTAINER = re.compile(r"\[\]|\{\}|(list|dict)\(\)|(collections\.)?(deque|defaultdict)\(")
_ABOUT_TRAINING = re.compile(r"epoch|loader|backward", re.IGNORECASE)


def _held_classes(program: Program) -> list[ast.ClassDef]:
    """The datasets and transforms, and the other classes whose objects those make or are given."""
    held = dataset_classes(program)
    callables = [cls for cls in program.classes if "__call__" in method_names(cls)]
    held += [cls for cls in callables if cls not in held and "backward" not in names_called(cls)]
    names = names_called(*held, *given_to_datasets(program))
    names |= names_loaded(*(base for cls in held for base in cls.bases))
    return held + [cls for cls in program.classes if cls.name in names and cls not in held]


def _is_self(node: ast.expr) -> bool:
    return ast.unparse(node) in ("self", "super()")


def _late_methods(held: list[ast.ClassDef], program: Program) -> list[ast.FunctionDef]:
    """The methods that training may call, as against those that only build or read the object."""
    methods = nodes_of(ast.FunctionDef, *held)
    uses = nodes_of(ast.Attribute, *program.trees)
    used_inside = {use.attr for use in uses if _is_self(use.value)}
    used_outside = {use.attr for use in uses if not _is_self(use.value)}
    late = [
        method
        for method in methods
        if method.name in _CHANGING_FROM_OUTSIDE or not method.name.startswith("__")
        if method.name in used_outside or method.name not in used_inside
    ]
    for caller in late:  # The list grows as it is read.
        called = names_called(caller) - {"__init__"}
        late += [method for method in methods if method.name in called and method not in late]
    return late


def _attributes_read(code: list[ast.AST]) -> set[str]:
    names = {use.attr for use in nodes_of(ast.Attribute, *code) if isinstance(use.ctx, ast.Load)}
    for call in nodes_of(ast.Call, *code):
        if last_name(call.func) in ("getattr", "hasattr"):
            names |= {str(name.value) for name in nodes_of(ast.Constant, *call.args[1:2])}
    return names


def _changed_in_place_by(node: ast.AST) -> ast.expr | None:
    """The object that the node sets a part of, or calls a method of and drops the result."""
    if isinstance(node, (ast.Attribute, ast.Subscript)) and not isinstance(node.ctx, ast.Load):
        return node.value
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
        method = node.value.func
        if isinstance(method, ast.Attribute) and method.attr not in _KEEPING_THE_VALUE:
            return method.value
    return None


class _Search:
    """Finds the statements that change what the held objects' reading code uses."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._datasets = {cls.name for cls in dataset_classes(program)}
        self._not_run = nodes_of(ast.FunctionDef, *program.callers)
        held = _held_classes(program)
        self._own_methods = nodes_of(ast.FunctionDef, *held)
        self._late_methods = _late_methods(held, program)
        reading = [one for one in self._own_methods if one in program.worker_code]
        self._read = _attributes_read(program.with_what_it_uses([*reading])) | LOADERS_FUNCTIONS
        uses = nodes_of(ast.Attribute, *held)
        self._fields = self._read & {use.attr for use in uses if _is_self(use.value)}
        self._fields -= {method.name for method in self._own_methods}

    def _places(self) -> Iterator[ast.AST]:
        """The functions and modules whose own code may run after the dataset was made."""
        yield from self._late_methods
        yield from (one for one in self._program.functions if one not in self._own_methods)
        yield from self._program.trees

    def _leads_through_a_field(self, value: ast.AST, place: ast.AST, aliases: set[str]) -> bool:
        """Whether the value lies within a held object, as `rows.steps[0].sizes` does."""
        while isinstance(value, (ast.Attribute, ast.Subscript, ast.Call)):
            if isinstance(value, ast.Attribute) and value.attr in self._fields:
                return place in self._own_methods or not _is_self(value.value)
            value = value.func if isinstance(value, ast.Call) else value.value
        return isinstance(value, ast.Name) and value.id in aliases

    def _aliases_in(self, place: ast.AST) -> set[str]:
        """The variables that are given a field, or go through its members."""
        pairs = [(target, value) for target, value, _ in assignments(place)]
        pairs = [(target, value) for target, value in pairs if not isinstance(value, ast.Call)]
        pairs += [(loop.target, loop.iter) for loop in nodes_of(ast.For, place)]
        given = (one for one, value in pairs if self._leads_through_a_field(value, place, set()))
        return names_in(list(given), ast.Store)

    def _preparations_in(self, place: ast.AST) -> set[ast.AST]:
        """The plain statements on the way to making a dataset, whose result the check has seen."""
        if not isinstance(place, ast.FunctionDef) or place in self._not_run:
            return set()
        before = list(takewhile(lambda one: not names_called(one) & self._datasets, place.body))
        if before == place.body:
            return set()
        plain = (one for one in before if isinstance(one, (ast.Assign, ast.Expr)))
        return set(nodes_of(ast.AST, *plain))

    def _changes_in(self, place: ast.AST) -> Iterator[ast.expr]:
        aliases = self._aliases_in(place)
        values = {target: value for target, value, _ in assignments(place)}
        values |= {one.target: one.value for one in nodes_of(ast.AugAssign, place)}
        preparations = self._preparations_in(place)
        for node in (one for one in own_nodes(place) if one not in preparations):
            changed = _changed_in_place_by(node)
            if changed and self._leads_through_a_field(changed, place, aliases):
                yield changed
            elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
                is_of_another_class = _is_self(node.value) and place not in self._own_methods
                is_read = node.attr in self._read and not is_of_another_class
                if is_read and not (node in values and is_scalar(values[node], self._program)):
                    yield node

    def changes(self) -> Iterator[ast.expr]:
        for place in self._places():
            yield from self._changes_in(place)


def _changed_through_a_variable(
    place: ast.AST, datasets: set[str], program: Program
) -> Iterator[ast.expr]:
    """The variables that a dataset is given here, and that a later line may change in place."""
    nodes = list(own_nodes(place))
    for call in nodes:
        if not (isinstance(call, ast.Call) and last_name(call.func) in datasets):
            continue
        own_functions = {function.name for function in program.functions}
        sources = with_sources(arguments_of(call), program)
        given = {source.id for source in sources if isinstance(source, ast.Name)}
        empty = {last_name(one) for one, value, _ in assignments(place) if _is_empty(value)}
        for node in (one for one in nodes if getattr(one, "lineno", 0) > (call.end_lineno or 0)):
            changed = _changed_in_place_by(node)
            is_given = isinstance(changed, ast.Name) and changed.id in given
            if changed and is_given and not isinstance(node, ast.Attribute):
                yield changed
            elif isinstance(node, ast.Call) and last_name(node.func) in own_functions:
                yield from (one for one in arguments_of(node) if ast.unparse(one) in given & empty)


def _is_empty(value: ast.expr) -> bool:
    return bool(_EMPTY_CONTAINER.match(ast.unparse(value)))


def changed_after_the_check(program: Program) -> str | None:
    """The code of a part of the dataset that may come to hold what the check did not see."""
    changes = list(_Search(program).changes())
    datasets = {cls.name for cls in dataset_classes(program)}
    for place in (*program.functions, *program.trees):
        changes += _changed_through_a_variable(place, datasets, program)
    return next(map(ast.unparse, changes), None)


def _code_after_training_began(program: Program) -> list[ast.AST]:
    """Each training loop, the statements after it, and the functions that those call."""
    code: list[ast.AST] = []
    for place in (*program.functions, *program.main_guards):
        statements = [one for one in own_nodes(place) if isinstance(one, ast.stmt)]
        loops = (one for one in statements if isinstance(one, (ast.For, ast.While)))
        first_lines = [one.lineno for one in loops if _ABOUT_TRAINING.search(ast.unparse(one))]
        code += [one for one in statements if first_lines and one.lineno >= min(first_lines)]
    return program.with_functions_called(code, left_out=["__init__"])


def made_after_the_check(program: Program) -> str | None:
    """The name of a dataset's class that the code calls once it has begun to train."""
    datasets = {cls.name for cls in dataset_classes(program) if "__getitem__" in method_names(cls)}
    datasets |= datasets_of_libraries(program)
    return min(datasets & names_called(*_code_after_training_began(program)), default=None)
