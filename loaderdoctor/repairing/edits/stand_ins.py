"""Sending workers something else in place of one attribute.

Copies and saves keep the real one.

It runs in the supervisor.
"""

import ast
import re

from loaderdoctor.model.code import Place
from loaderdoctor.model.remedies import LeaveOutOfPickle, NewLockInWorker
from loaderdoctor.model.words import with_article
from loaderdoctor.repairing.edits.base import (
    Context,
    Proposal,
    Proposals,
    UserClass,
    is_on_self,
    uses_of,
)
from loaderdoctor.repairing.edits.helpers import add_helpers
from loaderdoctor.repairing.edits.program_files import program_around
from loaderdoctor.repairing.edits.spawning import (
    what_a_new_lock_may_change,
    what_sending_may_change,
)
from loaderdoctor.repairing.source import NoRepair
from loaderdoctor.repairing.syntax import last_name, nodes_of

_OUTSIDE_WORKERS = ("__init__", "__repr__", "__str__", "__getstate__", "__reduce_ex__")
_READING_FUNCTION = re.compile("getitem|iter__|next__|call__|collate")
_CLASS_PREFIX = re.compile(r"^_[A-Za-z]\w*?(?=__\w)")
"""The class's name, which Python puts before a private attribute's."""
_ONE_STEP = re.compile(r"\.(\w+)|\['(\w+)'\]")


def _names_to(place: Place) -> list[str]:
    """The owner's attribute, and the member of that if the culprit is one."""
    attribute = str(place.attribute)
    if place.directly_held:
        return [attribute]
    if step := _ONE_STEP.fullmatch(place.path.rpartition(f".{attribute}")[2]):
        return [attribute, step[1] or step[2]]
    raise NoRepair(f"it lies deep inside {place.owner}.{attribute}")


def _send_instead(
    context: Context, cls: UserClass, place: Place, helper: str, chooser: str, summary: str
) -> Proposal:
    """The proposal that has workers sent something else in place of the attribute.

    `chooser` is the helper's function that says what is sent in place of a value.

    The class itself is left as it is, so that no other pickler can tell.
    """
    source = cls.source
    if cls.node not in source.tree.body:
        raise NoRepair(f"{cls.node.name} is not defined at the top level of {source.path.name}")
    names = ", ".join(f'"{name}"' for name in _names_to(place))
    add_helpers(source, "send_instead", helper)
    source.insert_after(
        cls.node, f"_send_instead({cls.node.name}, [{names}], {chooser})", blank_lines=2
    )
    changes = what_sending_may_change(source, cls.project, context.runs, context.made_at())
    return cls.proposal(summary)._replace(changes=changes)


def _is_handed_on(node: ast.AST, parents: dict[ast.AST, ast.AST]) -> bool:
    """Whether the whole object is used, rather than one member that the source names."""
    above = parents.get(node)
    if isinstance(above, ast.Attribute):
        call = parents.get(above)
        if above.attr in ("get", "pop") and isinstance(call, ast.Call) and call.args:
            return not isinstance(call.args[0], ast.Constant)
        return above.attr in ("items", "values", "__dict__", "__getattribute__")
    return not isinstance(getattr(above, "slice", None), ast.Constant)


def _looks_up_names_at_run_time(methods: list[ast.FunctionDef]) -> bool:
    """Whether the methods may reach an attribute of self without spelling out its name."""
    for call in nodes_of(ast.Call, *methods):
        if ast.unparse(call.func) in ("getattr", "hasattr") and len(call.args) > 1:
            is_ours = ast.unparse(call.args[0]).partition(".")[0] == "self"
            if is_ours and not isinstance(call.args[1], ast.Constant):
                return True
    return bool(re.search(r"vars\(self\)|self\.__dict__", "\n".join(map(ast.unparse, methods))))


def _reading_functions(trees: list[ast.Module], outside: tuple[str, ...]) -> list[ast.FunctionDef]:
    """The functions that may run in a worker, going by their names, classes and callers.

    `outside` has the names of the methods that run only in the main process.
    """
    functions = nodes_of(ast.FunctionDef, *trees)
    readers = [
        function
        for function in functions
        if _READING_FUNCTION.search(function.name) or "get_worker_info" in ast.unparse(function)
    ]
    for cls in nodes_of(ast.ClassDef, *trees):
        methods = nodes_of(ast.FunctionDef, cls)
        if any(method in readers for method in methods):
            readers += [method for method in methods if method.name not in outside]
    called = {last_name(call.func) for call in nodes_of(ast.Call, *readers)}
    return readers + [
        function
        for function in functions
        if function.name in called and function.name not in outside
    ]


def _workers_may_use(cls: UserClass, names: list[str], project: list[ast.Module]) -> bool:
    """Whether code that runs in a worker may read the attribute, or member, that `names` lead to.

    A use that this misses ends the worker. But a repair that does so is of no use.
    """
    names = [_CLASS_PREFIX.sub("", name) for name in names]
    name = names[-1]
    functions = nodes_of(ast.FunctionDef, *cls.family, *cls.bases)
    closes_itself = any(function.name == "__del__" for function in functions)
    outside = _OUTSIDE_WORKERS if closes_itself else (*_OUTSIDE_WORKERS, "close")
    methods = [function for function in functions if function.name not in outside]
    if _looks_up_names_at_run_time(methods):
        return True
    parents = {
        child: node for node in nodes_of(ast.AST, *methods) for child in ast.iter_child_nodes(node)
    }
    holders: list[ast.expr] = [node for node in nodes_of(ast.Name, *methods) if node.id == "self"]
    if len(names) > 1:
        holders += uses_of(names[0], *methods)
    trees: list[ast.AST] = list(methods)
    if any(_is_handed_on(holder, parents) for holder in holders):
        trees += [
            function
            for function in nodes_of(ast.FunctionDef, *project)
            if function.name not in outside
        ]
    # Another class, a collate_fn or a worker_init_fn may reach into this one.
    readers = _reading_functions(project, outside)
    uses = [
        *uses_of(name, *trees),
        *(use for use in uses_of(name, *readers) if not is_on_self(use)),
    ]
    is_text = any(constant.value == name for constant in nodes_of(ast.Constant, *trees))
    return is_text or any(isinstance(use.ctx, ast.Load) for use in uses)


def leave_out(remedy: LeaveOutOfPickle, context: Context) -> Proposals:
    """Propose not sending the attribute to workers, if none of them needs it."""
    place = remedy.place
    cls = context.class_at(place.owner_at)
    names = _names_to(place)
    # Code is kept in order to be called, and importing a module may set something up.
    is_code = place.kind in ("lambda", "function", "class", "module")
    program = program_around(cls.source, context.project, context.runs, context.made_at())
    if is_code or _workers_may_use(cls, names, program.trees):
        raise NoRepair(
            f"workers may need it, and no repair can send {with_article(place.type_name)}"
        )
    summary = f"Keep `{'.'.join(names)}` out of what {cls.node.name} sends to workers."
    yield _send_instead(context, cls, place, "not_sent", "_leave_out_if_unsendable", summary)


def new_lock(remedy: NewLockInWorker, context: Context) -> Proposals:
    """Propose giving each spawned worker a new lock, in place of one that cannot be sent."""
    place = remedy.place
    cls = context.class_at(place.owner_at)
    summary = f"Give each spawned worker a new {cls.node.name}.{place.attribute}."
    proposal = _send_instead(context, cls, place, "new_lock", "_renew_if_thread_lock", summary)
    program = program_around(cls.source, context.project, context.runs, context.made_at())
    yield proposal._replace(changes=proposal.changes or what_a_new_lock_may_change(program))
