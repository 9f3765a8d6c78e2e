"""What a dataset may hold with other options, in a later epoch or in another program.

The check judges the objects that it met. For the others, the code that makes them must be known to
give plain data. It runs in the supervisor.
"""

import ast
import re

from loaderdoctor.objects.source import assignments
from loaderdoctor.repairing.edits.calls import is_called
from loaderdoctor.repairing.edits.contents import Sources
from loaderdoctor.repairing.edits.flow import dataset_classes, datasets_of_libraries
from loaderdoctor.repairing.edits.known_functions import FOR_CONTENTS, first_unknown
from loaderdoctor.repairing.edits.late_changes import changed_after_the_check, made_after_the_check
from loaderdoctor.repairing.edits.program import Program
from loaderdoctor.repairing.syntax import (
    arguments_of,
    last_name,
    method_names,
    names_loaded,
    nodes_of,
)

_MAY_DIFFER = "The check did not see the result, which spawn may send otherwise than fork."
_CHOOSING_STATE = {
    *("__new__", "__getstate__", "__setstate__", "__reduce__", "__reduce_ex__"),
    *("__getnewargs__", "__setattr__", "__setitem__"),
}
"""Unpickling calls a dict's __setitem__, and a __setattr__ for slots, on what they have stored."""
_CONTAINERS = {"list", "dict", "set", "deque", "OrderedDict", "defaultdict", "List", "Dict"}
_CALLED_AS_THEY_ARE_LOADED = {"OrderedDict", "set", "SimpleNamespace"}
"""Unpickling calls such a class, and so the constructor of one that derives from it."""
_PICKLING_A_CONTAINER = {"__iter__", "items", "append", "extend"}
_METHOD_OF_A_GLOBAL_GENERATOR = re.compile(r"(numpy\.)?random(\.[a-z_]+)?")
_ASKING_FOR_SHARED_MEMORY = ("return_tensors", "mmap_mode")
_CALLING_ITS_ARGUMENT = re.compile(r"map|apply|^(vectorize|reduce|accumulate|pipe|agg|partial)")
_BASES_THAT_PICKLE_ATTRIBUTES = re.compile(
    r"(abc|typing|typing_extensions|enum|argparse|torch|torchvision|collections\.abc)\..+"
    r"|collections\.(OrderedDict|User\w+|namedtuple)|types\.SimpleNamespace"
)
"""An array or a table, for example, leaves out those that a subclass has added."""


def _method_of_a_global_generator(contents: list[ast.AST], program: Program) -> str | None:
    """One such as `np.random.normal`, if it is handed on. Its pickle copies the generator."""
    values = (node for node in contents if not is_called(node, program))
    paths = (path for value in values for path in program.scopes.library_paths(value))
    return next(filter(_METHOD_OF_A_GLOBAL_GENERATOR.fullmatch, paths), None)


def _is_a_lambdas_name(binder: ast.AST, program: Program) -> bool:
    return isinstance(getattr(program.scopes.parents[binder], "value", None), ast.Lambda)


def _may_give_anything(callee: ast.expr, program: Program, fields: set[str]) -> bool:
    """Whether it is a variable or one of the `fields`, such as a transform."""
    if isinstance(callee, ast.Lambda):  # The calls in it are judged by themselves.
        return False
    if program.scopes.library_paths(callee):
        return False
    if isinstance(callee, ast.Attribute):
        return callee.attr in fields or callee.attr == "__get__"
    if not isinstance(callee, ast.Name):
        return True
    binders = program.scopes.binders_of(callee)
    variables = (one for one in binders if isinstance(one, (ast.Name, ast.arg)))
    is_variable = not all(_is_a_lambdas_name(variable, program) for variable in variables)
    return callee.id in ("eval", "__import__") or (is_variable and callee.id != "cls")


def _call_with_an_unknown_result(contents: list[ast.AST], program: Program) -> str | None:
    uses = nodes_of(ast.Attribute, *program.trees)
    fields = {use.attr for use in uses if isinstance(use.ctx, ast.Store)}
    fields -= {"keys", "values", "items"}  # As in `self.keys = table.keys()`.
    for call in (node for node in contents if isinstance(node, ast.Call)):
        if any(keyword.arg in _ASKING_FOR_SHARED_MEMORY for keyword in call.keywords):
            return ast.unparse(call.func)
        given = arguments_of(call)[:1] if _CALLING_ITS_ARGUMENT.search(last_name(call.func)) else []
        for callee in (call.func, *given):
            if _may_give_anything(callee, program, fields):
                return ast.unparse(callee)
    return None


def _may_keep_samples(contents: list[ast.AST], program: Program, sources: Sources) -> bool:
    """Whether it may take items out of a dataset, as it does to load all samples at first."""
    items = (node for node in contents if isinstance(node, ast.Subscript))
    containers: list[ast.AST] = [item.value for item in items if isinstance(item.ctx, ast.Load)]
    for node in contents:
        holder = program.scopes.parents[node]
        is_gone_through = getattr(holder, "iter", None) is node
        if is_gone_through or (isinstance(holder, ast.Call) and last_name(holder.func) == "list"):
            containers.append(node)
    datasets = {cls.name for cls in dataset_classes(program)} | datasets_of_libraries(program)
    makers = [one for one in sources.behind(containers) if isinstance(one, ast.Call)]
    return any(last_name(call.func) in datasets for call in makers) or any(
        last_name(container) == "self" for container in containers
    )


def _has_a_base_that_chooses(cls: ast.ClassDef, program: Program) -> bool:
    names = (getattr(base, "func", base) for base in cls.bases)
    paths = (path for name in names for path in program.scopes.library_paths(name))
    return not all(map(_BASES_THAT_PICKLE_ATTRIBUTES.fullmatch, paths))


def _class_that_chooses_its_state(contents: list[ast.AST], program: Program) -> str | None:
    """Or one that does as `self.__dict__ = self` does, since a pickle parts the two."""
    for cls in (node for node in contents if isinstance(node, ast.ClassDef)):
        targets = {last_name(target) for target, _, _ in assignments(cls)}
        choosing = {*_CHOOSING_STATE, "__dict__"}
        if names_loaded(*cls.bases) & _CONTAINERS:
            choosing |= _PICKLING_A_CONTAINER
        if names_loaded(*cls.bases) & _CALLED_AS_THEY_ARE_LOADED:
            choosing.add("__init__")
        if (method_names(cls) | targets) & choosing or _has_a_base_that_chooses(cls, program):
            return cls.name
    return None


def what_unseen_objects_may_change(
    program: Program, sources: Sources, contents: list[ast.AST]
) -> str:
    """A sentence on an object that a spawned worker may get otherwise than a forked one, or ""."""
    if changed := changed_after_the_check(program):
        return f"Your code changes {changed} as it runs. {_MAY_DIFFER}"
    if made := made_after_the_check(program):
        return f"Your code makes another {made} once it has begun to train. {_MAY_DIFFER}"
    if method := _method_of_a_global_generator(contents, program):
        return f"A spawned worker may get {method} with a copy of its generator, and repeat draws."
    maker = first_unknown(FOR_CONTENTS, contents, program.scopes)
    if maker := maker or _call_with_an_unknown_result(contents, program):
        return (
            f"The dataset may hold what {maker} gives, which spawn may share or copy otherwise "
            "than fork."
        )
    if _may_keep_samples(contents, program, sources):
        return "The dataset may hold samples, and spawned workers would share their tensors."
    if cls := _class_that_chooses_its_state(contents, program):
        return f"A spawned worker gets only what {cls} puts into its pickle."
    return ""
