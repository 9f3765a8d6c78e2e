"""The globals and class attributes that workers read, and that may not stay as they were imported.

A forked worker gets them as they are by then, and a spawned one as they were at first.

It runs in the supervisor.
"""

import ast
from collections import defaultdict
from collections.abc import Iterator

from loaderdoctor.objects.source import assignments, is_main_guard
from loaderdoctor.repairing.edits.flow import dataset_classes, given_to_datasets, with_sources
from loaderdoctor.repairing.edits.mutables import variable_that_may_change
from loaderdoctor.repairing.edits.process_state import what_a_new_process_may_answer
from loaderdoctor.repairing.edits.program import Program, trains
from loaderdoctor.repairing.edits.program_index import Binding
from loaderdoctor.repairing.edits.repeatable import is_repeatable
from loaderdoctor.repairing.edits.settings import (
    changed_list_of_sys,
    environment_set,
    library_settings,
)
from loaderdoctor.repairing.project import IMPORTING_BY_NAME
from loaderdoctor.repairing.syntax import (
    DEFINITIONS,
    last_name,
    local_names,
    names_called,
    names_imported,
    names_in,
    names_loaded,
    nodes_of,
    own_nodes,
    statements_at_import,
)

_IMPORTS = (ast.Import, ast.ImportFrom)
_NAMESPACES = ("globals", "locals", "vars")
_SETTING_BY_NAME = {*_NAMESPACES, "setattr", "exec"}
_COPYING_A_DICT = ("dict", "list", "sorted", "str", "print", "dumps", "deepcopy")
_ASKING_A_DICT = ("get", "items", "keys", "values", "copy")
_SHARED_BY_FORKS = {
    *("Lock", "RLock", "Semaphore", "BoundedSemaphore", "Event", "Condition"),
    *("Value", "Array", "Queue", "Manager"),
}


def _is_holder(node: ast.expr, holders: set[str]) -> bool:
    text = ast.unparse(node)
    is_own_attribute = text.startswith("self.") and not text.endswith("__class__")
    return text.startswith(("type(", "sys.modules[")) or (
        last_name(node) in holders and not is_own_attribute
    )


def _members_read(program: Program) -> set[str]:
    """The names that workers may read from a module or a class, rather than from an instance."""
    values = program.names_used_as_values
    dataclasses = [
        cls
        for cls in program.classes
        if "dataclass" in names_loaded(*cls.decorator_list) and cls.name not in values
    ]
    fields = {one for cls in dataclasses for one in cls.body if isinstance(one, ast.AnnAssign)}
    names = {binding.name for binding in program.bindings if binding.statement not in fields}
    # Functions and the members of an Enum are sent by name, without their attributes.
    functions = {function.name for function in program.functions} - program.variables
    for use in nodes_of(ast.Attribute, *program.worker_code):
        if _is_holder(use.value, program.holder_names) or ast.unparse(use.value) in functions:
            names.add(use.attr)
    of_enums = nodes_of(ast.Attribute, *program.enums)
    names |= {use.attr for use in of_enums if isinstance(use.ctx, ast.Store)}
    return names & program.read_by_workers


def _globals_that_workers_read(tree: ast.Module, program: Program) -> set[str]:
    """The file's globals that its functions read in a worker, however they came to be there."""
    functions = set(nodes_of(ast.FunctionDef, tree)).intersection(program.worker_code)
    return {name for one in functions for name in names_in(one.body) - set(local_names(one))}


def _imported_again(tree: ast.Module, later: list[ast.stmt]) -> set[str]:
    """The names that the `later` statements import otherwise than the top level does."""
    at_first = set(map(ast.unparse, nodes_of(_IMPORTS, *statements_at_import(tree))))
    others = (one for one in nodes_of(_IMPORTS, *later) if ast.unparse(one) not in at_first)
    return {name for statement in others for name in local_names(statement)}


def _bound_again(program: Program) -> Iterator[str]:
    """The variables that workers read, and that a statement gives another value after import."""
    read = program.read_by_workers
    members = _members_read(program)
    # A global that is a lambda or a namedtuple's class takes attributes as a function does.
    functions = {function.name for function in program.functions} | {
        name
        for name, statement in program.bindings
        if nodes_of(ast.Lambda, statement) or "namedtuple" in names_called(statement)
    }
    for statement in nodes_of((ast.Global, ast.Nonlocal), *program.trees):
        yield from read.intersection(statement.names)
    for tree in program.trees:
        made = names_in(list(statements_at_import(tree)), ast.Store)
        loops = (node for node in tree.body if isinstance(node, (ast.For, ast.While)))
        later: list[ast.stmt] = [*loops, *filter(is_main_guard, tree.body)]
        of_workers = made & read | _globals_that_workers_read(tree, program)
        defined = {str(getattr(one, "name", "")) for one in nodes_of(DEFINITIONS, *later)}
        yield from (names_in(later, ast.Store) | defined) & of_workers
        imported = _imported_again(tree, later)
        yield from of_workers & (read if "*" in imported else imported)
    for use in nodes_of(ast.Attribute, *program.code_run_after_import):
        if isinstance(use.ctx, ast.Load):
            continue
        # Any variable may hold the module or the class. A library's base class may read anything.
        may_be_member = use.attr in members and ast.unparse(use.value) != "self"
        holders = program.holder_names | functions if use.attr in read else program.class_names
        if may_be_member or _is_holder(use.value, holders):
            yield ast.unparse(use)


def _set_though_no_worker_names_it(program: Program) -> Iterator[str]:
    """The members of a module or a class that are set later, if a worker may reach any of them.

    That is so once one is used as a value, as in `vars(config)`, or a class looks at its own.
    """
    lists_members = bool(program.read_by_workers & {"vars", "dir", "__dict__", "getattr"})
    used_whole = program.names_used_as_values & program.holder_names
    if not (lists_members or program.read_by_workers & used_whole):
        return
    members = {binding.name for binding in program.bindings}
    for use in nodes_of(ast.Attribute, *program.code_run_after_import):
        is_set = isinstance(use.ctx, ast.Store) and ast.unparse(use.value) != "self"
        if is_set and (use.attr in members or _is_holder(use.value, program.holder_names)):
            yield ast.unparse(use)


def _set_for_other_functions(program: Program) -> Iterator[str]:
    """The globals that one function sets and another reads, wherever that other may run."""
    setters: dict[str, list[ast.FunctionDef]] = defaultdict(list)
    for function in program.functions:
        for statement in nodes_of(ast.Global, function):
            for name in names_in([function], ast.Store).intersection(statement.names):
                setters[name].append(function)
    for name, functions in setters.items():
        others = (one for one in program.functions if one not in functions)
        if any(
            name in names_loaded(one) - set(local_names(one)) for one in others if not trains(one)
        ):
            yield name


def _set_by_a_classmethod(program: Program) -> Iterator[str]:
    """What workers read, and one sets on its class, which it may call `self`."""
    for method in program.functions:
        if "classmethod" in names_loaded(*method.decorator_list) and method.args.args:
            for use in nodes_of(ast.Attribute, method):
                is_set = not isinstance(use.ctx, ast.Load) and use.attr in program.read_by_workers
                if is_set and ast.unparse(use.value) == method.args.args[0].arg:
                    yield ast.unparse(use)


def _set_on_a_class_in_a_variable(program: Program) -> Iterator[str]:
    """What workers read, and the code sets on a variable that may hold a class.

    That is one which it calls, or any if the dataset is given a class, which is sent by name.
    """
    classes = {cls.name for cls in program.classes}
    if not program.names_used_as_values & classes:
        return
    given = {last_name(value) for value in given_to_datasets(program)}
    for cls in dataset_classes(program):
        given |= {last_name(value) for _, value, _ in assignments(cls)}
        given |= {last_name(one) for part in nodes_of(ast.arguments, cls) for one in part.defaults}
    called = {ast.unparse(call.func) for call in nodes_of(ast.Call, *program.trees)}
    for use in nodes_of(ast.Attribute, *program.code_run_after_import):
        is_set = not isinstance(use.ctx, ast.Load) and use.attr in program.read_by_workers
        holder = ast.unparse(use.value)
        if is_set and holder != "self" and (given & classes or holder in called):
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
    holders = program.names_used_as_values & read_from - {"cls"}
    if names_called(*program.trees) & IMPORTING_BY_NAME and read_from & program.module_names:
        return holders or {"a module that it imports by name"}
    return holders


def _holders_of_kept_namespaces(program: Program) -> Iterator[ast.expr]:
    """Each `x` whose `vars(x)` or `x.__dict__` is kept or handed on, and so may be changed."""
    uses = nodes_of(ast.Attribute, *program.trees)
    namespaces: dict[ast.AST, ast.expr] = {use: use.value for use in uses if use.attr == "__dict__"}
    namespaces |= {call: call.args[0] for call, _ in program.calls_by_name["vars"] if call.args}
    for namespace, holder in namespaces.items():
        parent = program.scopes.parents[namespace]
        is_copied = isinstance(parent, ast.Call) and last_name(parent.func) in _COPYING_A_DICT
        is_unpacked = isinstance(parent, ast.keyword) and not parent.arg
        is_read = isinstance(parent, (ast.Subscript, ast.Compare, ast.For, ast.comprehension))
        is_asked = isinstance(parent, ast.Attribute) and parent.attr in _ASKING_A_DICT
        if not (is_copied or is_unpacked or is_read or is_asked):
            yield holder


def _set_by_name(program: Program) -> Iterator[str]:
    """The modules and classes whose members may be set without being spelled out."""
    at_import = (one for tree in program.trees for one in statements_at_import(tree))
    setting = (one for one in at_import if names_called(one) & _SETTING_BY_NAME)
    code = [
        *program.code_run_after_import,
        *(one for one in setting if not is_repeatable([one], program)),
    ]
    calls = nodes_of(ast.Call, *code)
    targets = [call.args[0] for call in calls if last_name(call.func) == "setattr" and call.args]
    for call in calls:
        if last_name(call.func) in ("parse_args", "parse_known_args"):  # It fills a namespace.
            targets += call.args[1:]
            targets += [keyword.value for keyword in call.keywords if keyword.arg == "namespace"]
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
        parent = program.scopes.parents[call]
        is_used_here = isinstance(parent, (ast.Subscript, ast.Attribute, ast.Compare))
        hands_on_globals = ast.unparse(call) == "globals()" and not is_used_here
        if hands_on_globals or ast.unparse(call.func) in ("exec", "reload", "importlib.reload"):
            yield "its globals"
    if any("mock" in ast.unparse(one) for one in nodes_of(_IMPORTS, *program.trees)):
        yield "what it patches"
    for target in (*targets, *_holders_of_kept_namespaces(program)):
        sources = with_sources([target], program)
        if holders := [one for one in sources if _is_holder(one, program.holder_names)]:
            yield f"attributes of {ast.unparse(holders[0])}"
        elif ast.unparse(target) != "self":
            yield from (f"attributes of {name}" for name in _holders_used_as_values(program))


def _may_be_seeded_by_an_import(program: Program) -> bool:
    """Whether a worker may be the first to import a module that seeds a generator."""
    if not names_imported(*program.worker_code) & program.module_names:
        return False
    top_level = [one for tree in program.imported_late for one in statements_at_import(tree)]
    return any("seed" in name for name in names_called(*top_level))


def _may_reach_members_by_name(program: Program) -> bool:
    """Whether the code may take a member of a module or a class without spelling its name."""
    takes_by_name = bool(names_called(*program.trees) & {"getattr", "vars"})
    return program.looks_up_members_by_name or (
        takes_by_name and bool(_holders_used_as_values(program))
    )


def _made_anew_for_a_closure(program: Program) -> str | None:
    """A variable that a decorator or a factory makes at import, for a function of workers."""
    decorators = names_loaded(*(one for used in program.functions for one in used.decorator_list))
    for maker in program.functions:
        inner = [one for one in nodes_of(ast.FunctionDef, maker) if one is not maker]
        if not (inner and (maker.name in decorators or maker in program.import_code)):
            continue
        read = names_in([function for function in inner if function in program.worker_code])
        for statement in (one for one in own_nodes(maker) if isinstance(one, ast.Assign)):
            names = names_in([statement], ast.Store) & read
            is_shared = names_called(statement) & _SHARED_BY_FORKS
            if names and (is_shared or not is_repeatable([statement.value], program)):
                return min(names)
    return None


def _members_set_at_import(program: Program) -> Iterator[Binding]:
    """What a top level sets in another module or in a class, as `data.GAIN = 2` does."""
    for statement in (one for tree in program.trees for one in statements_at_import(tree)):
        for use in nodes_of(ast.Attribute, statement):
            if isinstance(use.ctx, ast.Store) and last_name(use.value) in program.holder_names:
                yield Binding(use.attr, statement)


def _registers_late(program: Program) -> bool:
    bodies = [statement for function in program.functions for statement in function.body]
    return "register" in names_loaded(*bodies, *program.main_guards, *program.imported_late)


def what_a_worker_may_miss(program: Program) -> str:
    """A sentence on a variable that a spawned worker may see otherwise than a forked one, or ""."""
    searches = (
        _bound_again,
        _set_though_no_worker_names_it,
        _set_for_other_functions,
        _set_by_a_classmethod,
        _set_on_a_class_in_a_variable,
        _set_by_name,
        environment_set,
        library_settings,
    )
    names = [name for search in searches for name in search(program)]
    if names:
        verb = "calls" if min(names).endswith("()") else "sets"
        return f"Your code {verb} {min(names)} as it runs, and a spawned worker will not see that."
    if changed := changed_list_of_sys(program):
        return f"Your code changes {changed}, and a spawned worker imports with the changed one."
    if answer := what_a_new_process_may_answer(program):
        return answer
    if _may_be_seeded_by_an_import(program):
        return "A spawned worker imports a file of yours that sets a seed, and may repeat draws."
    if "__subclasses__" in program.read_by_workers and program.imported_late:
        return "A spawned worker lacks the subclasses in a module that your code imports late."
    if "singledispatch" in names_loaded(*program.trees) and _registers_late(program):
        return "A spawned worker lacks the overloads that your code registers after import."
    for function in nodes_of(ast.FunctionDef, *program.worker_code):
        if not is_repeatable([*nodes_of(ast.Call, function.args)], program):
            return (
                f"A spawned worker makes the defaults of {function.name} anew, and may get others."
            )
    for binding in (*program.bindings, *_members_set_at_import(program)):
        is_read = binding.name in program.read_by_workers
        if is_read and not is_repeatable([binding.statement], program):
            return f"A spawned worker makes {binding.name} anew, and may get another value."
    if made := _made_anew_for_a_closure(program):
        return f"A spawned worker makes {made} anew, and may get another value."
    if changeable := variable_that_may_change(program, _may_reach_members_by_name(program)):
        return (
            f"Your code may change {changeable} as it runs, and a spawned worker will not see that."
        )
    return ""
