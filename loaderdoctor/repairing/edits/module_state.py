"""The globals and class attributes that workers read, and that may not stay as they were imported.

A forked worker gets them as they are by then, and a spawned one as they were at first. Python has
too many ways to change an object for a search to find them all. So a variable passes only if it
cannot be changed, or if nothing else can reach it. It runs in the supervisor.
"""

import ast
import re
from collections.abc import Iterator

from loaderdoctor.objects.source import assignments, is_main_guard
from loaderdoctor.repairing.edits.program import (
    Binding,
    Program,
    names_called,
    names_loaded,
    statements_at_import,
)
from loaderdoctor.repairing.edits.settings import environment_set, library_settings
from loaderdoctor.repairing.syntax import last_name, local_names, names_in, nodes_of

_CONTAINERS = (ast.List, ast.Dict, ast.Set, ast.ListComp, ast.DictComp, ast.SetComp)
_GIVING_CONSTANTS = {
    *("bool", "int", "float", "str", "len", "range", "tuple", "frozenset", "min", "max"),
    *("Path", "resolve", "join", "dirname", "abspath", "realpath", "expanduser", "getenv"),
    *("compile", "device", "namedtuple", "TypeVar", "auto", "field", "getLogger"),
}
"""Functions whose result cannot be changed in a way that shows in a sample."""
_ONLY_READING = {
    *("get", "index", "count", "items", "keys", "values", "copy"),
    *("len", "enumerate", "zip", "sorted", "list", "tuple", "dict", "set", "min", "max", "sum"),
    *("array", "tensor", "choice", "Normalize", "normalize", "print"),
}
"""The methods of a list or a dict, and the functions, that neither change it nor hand it on."""
_NOT_REPEATABLE = re.compile(
    r"open|load|read|from_?(pretrained|file|txt)|^File$|glob$|listdir|scandir|iterdir|walk|exists|is_?file"
    r"|time|now|today|rand|rng|shuffle|permut|uuid|temp|getpid|cwd|^set$|^hash$"
    r"|^linear$|^conv\dd$|^embedding$|model$|net\d*$",  # Layers start from random weights.
    re.IGNORECASE,
)
_MAKING_AN_OBJECT = re.compile("^[A-Z]|load|parse|dict|list|create|build|make")
_ASKING_FOR_RANKS = {"is_initialized", "get_rank", "get_world_size"}
_KEEPING_THE_ORDER = ("list", "tuple", "enumerate", "zip", "iter", "join")
_IMPORTS = (ast.Import, ast.ImportFrom)
_NAMESPACES = ("globals", "vars")


def _can_be_changed(binding: Binding, mutable: set[str]) -> bool:
    """Whether the value may be changed in place. `mutable` has the names known to be so."""
    statement = binding.statement
    code = [statement.value] if isinstance(statement, ast.AnnAssign) else [statement]
    nodes = [node for node in code if node]
    return bool(
        nodes_of(_CONTAINERS, *nodes)
        or names_called(*nodes) - _GIVING_CONSTANTS
        or names_loaded(*nodes) & mutable
    )


def _keeps_an_object(function: ast.FunctionDef) -> bool:
    """Whether it is cached, and makes or loads something that each caller then shares."""
    is_cached = any("cache" in ast.unparse(decorator) for decorator in function.decorator_list)
    called = names_called(*function.body)
    makes_one = any(
        _MAKING_AN_OBJECT.search(name) or _NOT_REPEATABLE.search(name) for name in called
    )
    return is_cached and (makes_one or bool(nodes_of(_CONTAINERS, function)))


def _mutable_names(program: Program) -> set[str]:
    """The variables that may be changed in place, and the functions that keep their results."""
    mutable = {function.name for function in program.functions if _keeps_an_object(function)}
    while True:
        found = {binding.name for binding in program.bindings if _can_be_changed(binding, mutable)}
        if found <= mutable:
            return mutable
        mutable |= found


def _is_table_of_constants(binding: Binding, mutable: set[str]) -> bool:
    """Whether it is a list, set or dict in which nothing can be changed, but by its own methods."""
    value = getattr(binding.statement, "value", None)
    if isinstance(value, ast.BinOp) and isinstance(value.right, ast.Constant):
        value = value.left  # As in `[0.5] * 3`.
    if not isinstance(value, _CONTAINERS):
        return False
    sources = [part.iter for part in nodes_of(ast.comprehension, value)]
    members = set(ast.walk(value)) - {value, *nodes_of(ast.AST, *sources)}
    return not any(
        isinstance(member, (ast.Call, *_CONTAINERS)) or getattr(member, "id", None) in mutable
        for member in members
    )


def _only_reads(use: ast.expr, parent: ast.AST) -> bool:
    """Whether this use of a table of constants can neither change it nor hand it on."""
    if isinstance(parent, ast.Subscript):
        return isinstance(parent.ctx, ast.Load)
    if isinstance(parent, ast.Assign):  # Such an attribute is followed too.
        is_kept = isinstance(use, ast.Name) and isinstance(parent.targets[0], ast.Attribute)
        return is_kept or use is not parent.value
    if isinstance(parent, ast.Attribute):
        return parent.attr in _ONLY_READING
    if isinstance(parent, ast.Call):
        return last_name(parent.func) in _ONLY_READING
    return isinstance(parent, (ast.Compare, ast.For, ast.comprehension, ast.BinOp, ast.Starred))


def _places(program: Program) -> Iterator[tuple[ast.AST, set[str]]]:
    """Each function, main guard and statement of a module, with the names that are local to it."""
    for function in program.functions:
        declared = {name for node in nodes_of(ast.Global, function) for name in node.names}
        imported = {name for node in nodes_of(ast.alias, function) for name in local_names(node)}
        yield function, set(local_names(function)) - declared - imported
    for tree in program.trees:
        for statement in (*statements_at_import(tree), *filter(is_main_guard, tree.body)):
            yield statement, set()


def _uses(place: ast.AST, names: set[str]) -> Iterator[tuple[ast.expr, ast.AST]]:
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
    return names | {
        target.attr
        for tree in program.trees
        for target, value, _ in assignments(tree)
        if isinstance(target, ast.Attribute) and getattr(value, "id", None) in names
    }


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
        for use, parent in _uses(place, spellings)
        if getattr(use, "id", None) not in local
    ]
    is_table = bool(bindings) and all(_is_table_of_constants(one, mutable) for one in bindings)
    if is_table and all(_only_reads(use, parent) for _, use, parent in uses):
        return False
    if all(isinstance(parent, (ast.BinOp, ast.Compare)) for *_, parent in uses):
        return False
    places = {place for place, *_ in uses}
    if len(places) > 1:
        return True
    if not isinstance(places.pop(), ast.FunctionDef):  # It is a part of another variable.
        return False
    is_only_called = all(getattr(parent, "func", None) is use for _, use, parent in uses)
    return not (is_only_called and bindings)


def _is_holder(node: ast.expr, holders: set[str]) -> bool:
    text = ast.unparse(node)
    is_own_attribute = text.startswith("self.") and not text.endswith("__class__")
    return text.startswith(("type(", "sys.modules[")) or (
        last_name(node) in holders and not is_own_attribute
    )


def _members_read(program: Program) -> set[str]:
    """The names that workers may read from a module or a class, rather than from an instance."""
    dataclasses = (
        cls for cls in program.classes if "dataclass" in names_loaded(*cls.decorator_list)
    )
    fields = {one for cls in dataclasses for one in cls.body if isinstance(one, ast.AnnAssign)}
    names = {binding.name for binding in program.bindings if binding.statement not in fields}
    for use in nodes_of(ast.Attribute, *program.worker_code):
        if _is_holder(use.value, program.holder_names):
            names.add(use.attr)
    return names & program.read_by_workers


def _bound_again(program: Program) -> Iterator[str]:
    """The variables that workers read, and that a statement gives another value after import."""
    read = program.read_by_workers
    members = _members_read(program)
    functions = {node.name for node in nodes_of(ast.FunctionDef, *program.imported)}
    for statement in nodes_of((ast.Global, ast.Nonlocal), *program.trees):
        yield from read.intersection(statement.names)
    for tree in program.trees:
        made = names_in(list(statements_at_import(tree)), ast.Store)
        loops = (node for node in tree.body if isinstance(node, (ast.For, ast.While)))
        later = [*loops, *filter(is_main_guard, tree.body)]
        yield from names_in(later, ast.Store) & made & read
    for use in nodes_of(ast.Attribute, *program.code_run_after_import):
        if isinstance(use.ctx, ast.Load):
            continue
        # Any variable may hold the module or the class. A library's base class may read anything.
        may_be_member = use.attr in members and ast.unparse(use.value) != "self"
        holders = program.holder_names | functions if use.attr in read else program.class_names
        if may_be_member or _is_holder(use.value, holders):
            yield ast.unparse(use)


def _holders_used_as_values(program: Program) -> set[str]:
    """The modules and classes that workers read from, and that a variable may come to hold."""
    attributes = nodes_of(ast.Attribute, *program.worker_code)
    read_from = {last_name(use.value) for use in attributes} & program.holder_names
    for cls in program.classes:  # It may be read as `self.cfg`.
        if names_in(list(statements_at_import(cls)), ast.Store) & program.read_by_workers:
            read_from.add(cls.name)
    if any(binding.name in program.read_by_workers for binding in program.bindings):
        read_from |= program.holder_names - program.class_names
    harmless: set[ast.AST] = {use.value for use in nodes_of(ast.Attribute, *program.trees)}
    harmless |= {call.func for call in nodes_of(ast.Call, *program.trees)}
    harmless |= {base for cls in program.classes for base in cls.bases}
    uses = (name for name in nodes_of(ast.Name, *program.trees) if name not in harmless)
    return {name.id for name in uses} & read_from - {"cls"}


def _set_by_name(program: Program) -> Iterator[str]:
    """The modules and classes whose members may be set without being spelled out."""
    code = program.code_run_after_import
    calls = nodes_of(ast.Call, *code)
    targets = [call.args[0] for call in calls if last_name(call.func) == "setattr" and call.args]
    for node in nodes_of((ast.Attribute, ast.Subscript), *code):
        if not isinstance(node.ctx, ast.Store) and getattr(node, "attr", None) != "update":
            continue
        if isinstance(node.value, ast.Attribute) and node.value.attr == "__dict__":
            targets.append(node.value.value)
        elif isinstance(node.value, ast.Call) and last_name(node.value.func) in _NAMESPACES:
            if not node.value.args:
                yield "its globals"
            targets += node.value.args
    for call in calls:
        is_given_globals = any(ast.unparse(argument) == "globals()" for argument in call.args)
        if is_given_globals or ast.unparse(call.func) in ("exec", "reload", "importlib.reload"):
            yield "its globals"
    if any("mock" in ast.unparse(one) for one in nodes_of(_IMPORTS, *program.imported)):
        yield "what it patches"
    for target in targets:
        if _is_holder(target, program.holder_names):
            yield f"attributes of {ast.unparse(target)}"
        elif ast.unparse(target) != "self":
            yield from (f"attributes of {name}" for name in _holders_used_as_values(program))


def _set_that_workers_go_through(program: Program) -> str | None:
    """An attribute that holds a set, if workers may depend on the order of its members."""
    sets = {
        target.attr
        for tree in program.imported
        for target, value, _ in assignments(tree)
        if isinstance(target, ast.Attribute)
        if isinstance(value, (ast.Set, ast.SetComp)) or _called_name(value) in ("set", "frozenset")
    }
    for code in program.worker_code:
        for use, parent in _uses(code, sets):
            is_loop = isinstance(parent, (ast.For, ast.comprehension, ast.Starred))
            if is_loop or _called_name(parent) in _KEEPING_THE_ORDER:
                return ast.unparse(use)
    return None


def _called_name(node: ast.AST) -> str:
    return last_name(node.func) if isinstance(node, ast.Call) else ""


def what_a_worker_may_miss(program: Program) -> str:
    """A sentence on a variable that a spawned worker may see otherwise than a forked one, or ""."""
    searches = (_bound_again, _set_by_name, environment_set, library_settings)
    names = [name for search in searches for name in search(program)]
    if names:
        return f"Your code sets {min(names)} as it runs, and a spawned worker will not see that."
    if program.read_by_workers & _ASKING_FOR_RANKS:
        return "A spawned worker has no process group, and may act as if it were the only rank."
    not_for_dicts = (one for one in program.worker_code if getattr(one, "name", "") != "__hash__")
    if "hash" in names_called(*not_for_dicts):
        return "Each spawned worker has another `hash` of a string than the main process."
    if unordered := _set_that_workers_go_through(program):
        return f"Each spawned worker may find the members of {unordered} in another order."
    for binding in program.bindings:
        if binding.name in program.read_by_workers:
            code = program.with_what_it_uses([binding.statement])
            if "random" in names_loaded(*code) or any(
                map(_NOT_REPEATABLE.search, names_called(*code))
            ):
                return f"A spawned worker makes {binding.name} anew, and may get another value."
    mutable = _mutable_names(program)
    for name in sorted(mutable & program.read_by_workers):
        if _is_within_reach(name, program, mutable):
            return (
                f"Your code may change {name} as it runs, and a spawned worker will not see that."
            )
    return ""
