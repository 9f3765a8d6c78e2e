"""The globals and class attributes that workers read, and that may be changed in place.

Python has too many ways to change an object for a search to find them all. So a variable passes
only if it cannot be changed, or if nothing else can reach it. It runs in the supervisor.
"""

import ast
import re
import sys
from collections.abc import Iterator

from loaderdoctor.objects.source import is_main_guard
from loaderdoctor.repairing.edits.calls import defaults_of
from loaderdoctor.repairing.edits.flow import attributes_given, is_scalar
from loaderdoctor.repairing.edits.program import Program
from loaderdoctor.repairing.edits.program_index import Binding
from loaderdoctor.repairing.edits.repeatable import ASKING_FOR_GPUS, is_repeatable
from loaderdoctor.repairing.syntax import (
    last_name,
    local_names,
    names_called,
    names_in,
    names_loaded,
    nodes_of,
    statements_at_import,
)

_CONTAINERS = (ast.List, ast.Dict, ast.Set, ast.ListComp, ast.DictComp, ast.SetComp)
_GIVING_CONSTANTS = {
    *("bool", "int", "float", "str", "len", "range", "tuple", "frozenset", "min", "max"),
    *("Path", "resolve", "join", "dirname", "abspath", "realpath", "expanduser", "getenv"),
    *("compile", "device", "namedtuple", "TypeVar", "auto", "field", "getLogger"),
    *ASKING_FOR_GPUS,
}
"""Functions whose result cannot be changed in a way that shows in a sample."""
_READING_METHODS = {"get", "index", "count", "items", "keys", "values", "copy"}
_READING_FUNCTIONS = {
    *("len", "enumerate", "zip", "sorted", "list", "tuple", "dict", "set", "min", "max", "sum"),
    *("array", "tensor", "choice", "Normalize", "normalize", "print", "copy"),
}
"""They neither change a list or a dict that they are given, nor hand it on."""
_CHANGING_A_CONTAINER = ("append", "extend", "insert", "add", "update", "setdefault", "pop")
_KEEPING_STATE = {"defaultdict", "count", "cycle", "iter", "partial"}
_KEEPING_NO_STATE = {*sys.stdlib_module_names, "numpy", "PIL", "cv2", "torch", "torchvision"}
"""Their transforms draw from the global generators. Another library's may have one of its own."""
_CACHING = re.compile("cache|memo|once|singleton", re.IGNORECASE)


def _can_be_changed(binding: Binding, mutable: set[str]) -> bool:
    """Whether the value may be changed in place. `mutable` has the names known to be so."""
    statement = binding.statement
    code = [statement.value] if isinstance(statement, ast.AnnAssign) else [statement]
    nodes = [node for node in code if node]
    return bool(
        any(isinstance(use.ctx, ast.Store) for use in nodes_of(ast.Attribute, *nodes))
        or nodes_of(_CONTAINERS, *nodes)
        or names_called(*nodes) - _GIVING_CONSTANTS
        or names_loaded(*nodes) & mutable
    )


def _gives_constants(function: ast.FunctionDef, program: Program) -> bool:
    """Whether nothing that it returns can be changed in place."""
    functions = [function]
    for one in functions:  # The list grows as it is read.
        for result in filter(None, (statement.value for statement in nodes_of(ast.Return, one))):
            called = last_name(result.func) if isinstance(result, ast.Call) else ""
            if own := [other for other in program.functions if other.name == called]:
                functions += [other for other in own if other not in functions]
            elif not (called in _GIVING_CONSTANTS or is_scalar(result, program)):
                return False
    return True


def _keeps_an_object(function: ast.FunctionDef, program: Program) -> bool:
    """Whether it is cached, and its result can be changed or may be another in a new process."""
    decorators = " ".join(map(ast.unparse, function.decorator_list))
    if not _CACHING.search(decorators):
        return False
    # A cached property lies in the instance, and so is pickled with it.
    if "self" in names_in(function.body) and "property" not in decorators:
        return True
    if "property" not in decorators and not _gives_constants(function, program):
        return True
    return not is_repeatable([*function.body], program)


def _mutable_names(program: Program) -> set[str]:
    """The variables that may be changed in place, and the functions that keep their results."""
    mutable = {one.name for one in program.functions if _keeps_an_object(one, program)}
    while True:
        found = {binding.name for binding in program.bindings if _can_be_changed(binding, mutable)}
        if found <= mutable:
            return mutable
        mutable |= found


def _is_table_of_constants(binding: Binding, mutable: set[str], program: Program) -> bool:
    """Whether it is a list, set or dict in which nothing can be changed, but by its own methods."""
    value = getattr(binding.statement, "value", None)
    if isinstance(value, ast.BinOp) and isinstance(value.right, ast.Constant):
        value = value.left  # As in `[0.5] * 3`.
    if not isinstance(value, _CONTAINERS):
        return False
    sources = [part.iter for part in nodes_of(ast.comprehension, value)]
    # A comprehension takes its members from other variables, which may hold containers.
    names = names_loaded(*sources) & mutable - {binding.name}
    for other in (one for one in program.bindings if one.name in names):
        if not _is_table_of_constants(other, mutable - {binding.name}, program):
            return False
    members = set(ast.walk(value)) - {value, *nodes_of(ast.AST, *sources)}
    return not any(
        isinstance(member, (ast.Call, *_CONTAINERS)) or getattr(member, "id", None) in mutable
        for member in members
    )


def _only_reads(use: ast.expr, parent: ast.AST, program: Program) -> bool:
    """Whether this use of a table of constants can neither change it nor hand it on."""
    if isinstance(parent, ast.Subscript):
        return isinstance(parent.ctx, ast.Load)
    if isinstance(parent, ast.Assign):  # Such an attribute is followed too.
        is_kept = isinstance(use, ast.Name) and isinstance(parent.targets[0], ast.Attribute)
        return is_kept or use is not parent.value
    if isinstance(parent, ast.Attribute):
        return parent.attr in _READING_METHODS
    if isinstance(parent, ast.Call):
        is_kept = last_name(parent.func) == "dict" and use not in parent.args
        name = last_name(parent.func)
        is_own = name in program.class_names or any(one.name == name for one in program.functions)
        return name in _READING_FUNCTIONS and not (is_kept or is_own)
    return isinstance(parent, (ast.Compare, ast.For, ast.comprehension, ast.BinOp, ast.Starred))


def _places(program: Program) -> Iterator[tuple[ast.AST, set[str]]]:
    """Each function, main guard and statement of a module or a class, with its local names."""
    for function in program.functions:
        declared = {name for node in nodes_of(ast.Global, function) for name in node.names}
        imported = {name for node in nodes_of(ast.alias, function) for name in local_names(node)}
        yield function, set(local_names(function)) - declared - imported
    for tree in program.trees:
        for statement in (*statements_at_import(tree), *filter(is_main_guard, tree.body)):
            yield statement, set()
    for cls in program.classes:
        for statement in statements_at_import(cls):
            yield statement, set()


def _uses_in(place: ast.AST, names: set[str]) -> Iterator[tuple[ast.expr, ast.AST]]:
    """Each use of a variable or an attribute with one of the names, and the node that holds it."""
    for parent in ast.walk(place):
        children = list(ast.iter_child_nodes(parent))
        if isinstance(parent, ast.Call):
            children += [keyword.value for keyword in parent.keywords]
        for child in [] if isinstance(parent, ast.keyword) else children:
            if isinstance(child, (ast.Name, ast.Attribute)) and last_name(child) in names:
                yield child, parent


def _spellings(name: str, program: Program) -> set[str]:
    """The name, and those under which it is imported or is kept as an attribute."""
    aliases = (alias for alias in nodes_of(ast.alias, *program.trees) if alias.name == name)
    names = {name, *(alias.asname for alias in aliases if alias.asname)}
    return names | attributes_given(names, program)


def _changes_itself(cls: ast.ClassDef) -> bool:
    """Whether a method other than the constructor may change the instance."""
    methods = [method for method in nodes_of(ast.FunctionDef, cls) if method.name != "__init__"]
    return any(
        isinstance(use.ctx, ast.Store) or last_name(use) in _CHANGING_A_CONTAINER
        for use in nodes_of((ast.Attribute, ast.Subscript), *methods)
        if ast.unparse(use).startswith("self.")
    )


def _may_keep_state(bindings: list[Binding], program: Program) -> bool:
    """Whether calling the variable may change it, as in an object, a closure or an iterator."""
    code = program.with_what_it_uses([binding.statement for binding in bindings])
    called = names_called(*code)
    has_closure = any(
        len(nodes_of((ast.FunctionDef, ast.Lambda), function)) > 1
        for function in code
        if isinstance(function, ast.FunctionDef)
    )
    classes = (cls for cls in program.classes if cls.name in called)
    if names_in(nodes_of(ast.Call, *code)) & program.names_from_libraries_but(_KEEPING_NO_STATE):
        return True
    return has_closure or bool(called & _KEEPING_STATE) or any(map(_changes_itself, classes))


def _is_within_reach(name: str, program: Program, mutable: set[str]) -> bool:
    """Whether code may change the mutable variable.

    It cannot if the variable is only a table of constants or an operand, or is called in one place.
    """
    bindings = [binding for binding in program.bindings if binding.name == name]
    own_statements = {binding.statement for binding in bindings}
    spellings = _spellings(name, program)
    uses = [
        (place, use, parent)
        for place, local in _places(program)
        if place not in own_statements and spellings & names_loaded(place)
        for use, parent in _uses_in(place, spellings)
        if getattr(use, "id", None) not in local or isinstance(parent, ast.arguments)  # A default.
    ]
    is_table = bool(bindings) and all(
        _is_table_of_constants(one, mutable, program) for one in bindings
    )
    if is_table and all(_only_reads(use, parent, program) for _, use, parent in uses):
        return False
    if all(isinstance(parent, (ast.BinOp, ast.Compare)) for *_, parent in uses):
        return False
    places = {place for place, *_ in uses}
    if len(places) > 1:
        return True
    if not isinstance(place := places.pop(), ast.FunctionDef):
        return place in program.main_guards  # Or a part of another variable.
    is_only_called = all(getattr(parent, "func", None) is use for _, use, parent in uses)
    return _may_keep_state(bindings, program) or not (is_only_called and bindings)


def _defaults_that_change(function: ast.FunctionDef) -> Iterator[str]:
    """The parameters whose default is a container that the function changes, or gives out."""
    defaults = defaults_of(function).items()
    names = {parameter.arg for parameter, default in defaults if isinstance(default, _CONTAINERS)}
    for use, parent in _uses_in(function, names):
        is_set = isinstance(parent, ast.Subscript) and isinstance(parent.ctx, ast.Store)
        is_changed = isinstance(parent, ast.Attribute) and parent.attr in _CHANGING_A_CONTAINER
        if isinstance(use, ast.Name) and (is_set or is_changed or isinstance(parent, ast.Return)):
            yield use.id


def variable_that_may_change(program: Program, is_reached_by_name: bool) -> str | None:
    """The name of the first such variable, if there is one.

    `is_reached_by_name` says that the code may reach any of them without spelling its name.
    """
    for function in nodes_of(ast.FunctionDef, *program.worker_code):
        if name := next(_defaults_that_change(function), None):
            return name
    mutable = _mutable_names(program)
    names = sorted(mutable & program.read_by_workers)
    if not is_reached_by_name:
        names = [name for name in names if _is_within_reach(name, program, mutable)]
    return next(iter(names), None)
