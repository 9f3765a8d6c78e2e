"""The code whose results a dataset may hold, with any options and in any of the user's programs.

It starts from what workers read, and goes back through assignments, calls and parameters.
Attributes and callers are matched by their bare names, and so it errs towards too much. It runs in
the supervisor.
"""

import ast
from collections.abc import Iterable, Iterator

from loaderdoctor.objects.source import assignments
from loaderdoctor.repairing.edits.additions import added_through
from loaderdoctor.repairing.edits.calls import (
    arguments_for,
    call_around,
    calls_of,
    defaults_of,
    is_called,
)
from loaderdoctor.repairing.edits.flow import (
    GIVING_A_SCALAR,
    LOADERS_FUNCTIONS,
    dataset_classes,
    datasets_of_libraries,
)
from loaderdoctor.repairing.edits.program import Program
from loaderdoctor.repairing.syntax import (
    arguments_of,
    last_name,
    method_names,
    names_loaded,
    nodes_of,
    own_nodes,
)

_NAMESPACES = ("Namespace", "SimpleNamespace")
_KEEPING_A_FUNCTION = ("partial", "Compose", "Lambda")
_BASES_THAT_READ_NOTHING = {"object", "ABC", "Generic", "Dataset", "IterableDataset"}
_REACHING_ANY_ATTRIBUTE = {"getattr", "setattr", "vars", "__dict__"}


class Sources:
    """Says for each node of a program which others its value may come from."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._scopes = program.scopes
        self._parents = program.scopes.parents
        self._values = {
            target: value for tree in program.trees for target, value, _ in assignments(tree)
        }

    def behind(self, roots: Iterable[ast.AST]) -> list[ast.AST]:
        """The roots, their sources, the sources of those, and so on."""
        found = list(dict.fromkeys(roots))
        known = set(found)
        for node in found:  # The list grows as it is read.
            new = [one for one in dict.fromkeys(self._of(node)) if one not in known]
            known.update(new)
            found += new
        return found

    def _of(self, node: ast.AST) -> Iterable[ast.AST]:
        if isinstance(node, ast.ClassDef):
            return self._of_class(node)
        if isinstance(node, ast.arg):
            return self._of_parameter(node)
        if not isinstance(node, ast.expr) or self._scopes.library_paths(node):
            return []
        if isinstance(getattr(node, "ctx", None), ast.Store):
            return self._of_target(node)
        if isinstance(node, ast.Name):
            return self._when_used(self._scopes.binders_of(node), node)
        if isinstance(node, ast.Attribute):
            return self._of_attribute(node)
        if isinstance(node, ast.Call):
            return self._of_call(node)
        return self._parts_of(node)

    def _parts_of(self, value: ast.expr) -> list[ast.expr]:
        """The parts that the value may be or hold, as against those that only choose it."""
        if isinstance(value, (ast.Compare, ast.JoinedStr)):
            return []
        if isinstance(value, ast.IfExp):
            return [value.body, value.orelse]
        if isinstance(value, ast.Subscript):
            return [value.value]
        return [part for part in ast.iter_child_nodes(value) if isinstance(part, ast.expr)]

    def _of_target(self, target: ast.expr) -> Iterator[ast.AST]:
        if isinstance(target, ast.Name):
            yield from added_through(self._scopes.uses_of(target), self._program)
        if isinstance(target, ast.Subscript):
            yield target.slice  # A dict keeps its keys.
        if target in self._values:
            yield self._values[target]
            return
        for holder in self._scopes.above(target):
            if not isinstance(holder, (ast.Tuple, ast.List, ast.Starred)):
                fields = (getattr(holder, one, None) for one in ("value", "iter", "context_expr"))
                yield from filter(None, fields)
                return

    def _is_self(self, value: ast.expr) -> bool:
        """Whether it is the first parameter of a method."""
        binders = self._scopes.binders_of(value) if isinstance(value, ast.Name) else []
        return any(map(self._is_first_of_a_method, binders))

    def _is_first_of_a_method(self, binder: ast.AST) -> bool:
        function = self._parents[self._parents[binder]] if isinstance(binder, ast.arg) else None
        return (
            isinstance(function, ast.FunctionDef)
            and isinstance(self._parents[function], ast.ClassDef)
            and function.args.args[:1] == [binder]
            and "staticmethod" not in names_loaded(*function.decorator_list)
        )

    def _is_read(self, attribute: str) -> bool:
        return attribute in self._program.read_by_workers

    def _of_parameter(self, parameter: ast.arg) -> Iterator[ast.AST]:
        function = self._parents[self._parents[parameter]]
        if self._is_first_of_a_method(parameter):
            yield self._parents[function]
        elif isinstance(function, ast.FunctionDef):
            yield from added_through(self._scopes.uses_of(parameter), self._program)
            if default := defaults_of(function).get(parameter):
                yield default
            for call in calls_of(function, self._program):
                yield from arguments_for(parameter, function, call)
            for use in self._scopes.uses_by_name[function.name]:  # As in `spawn(main, [model])`.
                launch = call_around(use, self._program)
                if launch and isinstance(use, ast.Name) and use is not launch.func:
                    yield from (one for one in arguments_of(launch) if one is not use)

    def _may_be_called_here(self, use: ast.expr) -> bool:
        """Whether a function is called, or is given to something such as `map`, and not kept."""
        call = call_around(use, self._program)
        if not call:
            return False
        name = last_name(call.func)
        keeps = name in _KEEPING_A_FUNCTION or name[:1].isupper()
        return use is call.func or not keeps

    def _when_used(self, binders: Iterable[ast.AST], use: ast.expr) -> Iterator[ast.AST]:
        """The binders, and what those return that are functions and may be called."""
        for binder in binders:
            yield binder
            if not isinstance(binder, ast.FunctionDef):
                continue
            is_property = "property" in " ".join(map(ast.unparse, binder.decorator_list))
            if is_property or self._may_be_called_here(use):
                for node in own_nodes(binder):
                    if isinstance(node, (ast.Return, ast.Yield, ast.YieldFrom)) and node.value:
                        yield node.value

    def _of_attribute(self, use: ast.Attribute) -> Iterator[ast.AST]:
        """On `self`, what the class's family keeps under that name. Otherwise, what anyone does."""
        uses = self._scopes.uses_by_name[use.attr]
        namesakes = [one for one in uses if isinstance(one, ast.Attribute)]
        namesakes = [one for one in namesakes if not is_called(one, self._program)]
        classes = self._program.classes
        own_class = self._scopes.class_around(use)
        if own_class and self._is_self(use.value):
            classes = self._program.family_of(own_class)
            namesakes = [one for one in namesakes if self._scopes.class_around(one) in classes]
        else:
            yield use.value
        yield from added_through(namesakes, self._program)
        members = [one for cls in classes for one in self._scopes.bound_in(cls, use.attr)]
        if last_name(use.value) in self._program.holder_names:
            members += self._scopes.bound_in_any_module(use.attr)
        yield from self._when_used(members, use)

    def _of_call(self, call: ast.Call) -> Iterator[ast.AST]:
        name = last_name(call.func)
        if name in GIVING_A_SCALAR:
            return
        yield call.func
        classes = [cls for cls in self._program.classes if cls.name == name]
        binders = self._scopes.binders_of(call.func) if isinstance(call.func, ast.Name) else []
        has_parameters = any(
            isinstance(one, ast.FunctionDef) and one.name == name for one in binders
        )
        has_parameters |= any("__init__" in method_names(cls) for cls in classes)
        if has_parameters:  # An argument is reached through its parameter, if that is kept.
            return
        yield from call.args
        makes_attributes = name in _NAMESPACES or any(cls.decorator_list for cls in classes)
        for keyword in call.keywords:
            if not (makes_attributes and keyword.arg and not self._uses_attribute(keyword.arg)):
                yield keyword.value

    def _uses_attribute(self, name: str) -> bool:
        """Whether a worker or a dataset's own code reads an attribute of that name."""
        return self._is_read(name) or name in names_loaded(*dataset_classes(self._program))

    def _has_a_librarys_code(self, cls: ast.ClassDef) -> bool:
        """Whether it derives from a class such as ImageFolder, or is a Module, which has layers."""
        bases = [base for member in self._program.family_of(cls) for base in member.bases]
        names = {last_name(one.value if isinstance(one, ast.Subscript) else one) for one in bases}
        return bool(names - _BASES_THAT_READ_NOTHING - self._program.class_names)

    def _of_class(self, cls: ast.ClassDef) -> Iterator[ast.AST]:
        """Its bases, and the attributes of an instance that a worker may read."""
        yield from cls.bases
        has_a_librarys_code = self._has_a_librarys_code(cls)
        looks_up_by_name = names_loaded(*self._program.family_of(cls)) & _REACHING_ANY_ATTRIBUTE
        for use in nodes_of(ast.Attribute, cls):
            may_be_read = has_a_librarys_code or looks_up_by_name or self._is_read(use.attr)
            if may_be_read and self._is_self(use.value):
                yield from added_through([use], self._program)
        for method in nodes_of(ast.FunctionDef, cls):  # A cached property keeps its result.
            if any(
                "cache" in name or "lazy" in name for name in names_loaded(*method.decorator_list)
            ):
                yield from (one.value for one in nodes_of(ast.Return, method) if one.value)
        for call in nodes_of(ast.Call, cls):
            name = last_name(call.func)
            if name == "setattr" or (name == "__init__" and has_a_librarys_code):
                yield from arguments_of(call)


def _given_to_loaders(program: Program) -> Iterator[ast.expr]:
    for call, _ in program.calls_by_name["DataLoader"]:
        yield from call.args[:1]
        yield from (keyword.value for keyword in call.keywords if keyword.arg == "dataset")
    for table in nodes_of(ast.Dict, *program.trees):  # As in `DataLoader(**options)`.
        for key, value in zip(table.keys, table.values, strict=True):
            if isinstance(key, ast.Constant) and key.value in LOADERS_FUNCTIONS:
                yield value
    for tree in program.trees:
        for target, value, _ in assignments(tree):
            key = target.slice if isinstance(target, ast.Subscript) else target
            if last_name(key).strip("'") in LOADERS_FUNCTIONS:
                yield value
    keywords = nodes_of(ast.keyword, *program.trees)
    yield from (keyword.value for keyword in keywords if keyword.arg in LOADERS_FUNCTIONS)


def code_of_contents(program: Program, sources: Sources) -> list[ast.AST]:
    """The expressions, classes and binders behind all that is sent to workers."""
    classes = [cls for cls in dataset_classes(program) if not cls.name.endswith("Sampler")]
    names = sorted({cls.name for cls in classes} | datasets_of_libraries(program))
    calls = [call for name in names for call, _ in program.calls_by_name[name]]
    return sources.behind([*classes, *calls, *_given_to_loaders(program)])
