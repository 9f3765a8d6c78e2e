"""Which of a project's code may run in a worker, and which runs when a file is imported.

It goes by bare names, and so errs towards too much. It runs in the supervisor.
"""

import ast
import re
from collections.abc import Iterator
from functools import cached_property

from loaderdoctor.objects.source import assignments
from loaderdoctor.repairing.edits.program_index import ProgramIndex
from loaderdoctor.repairing.syntax import (
    arguments_of,
    last_name,
    method_names,
    names_called,
    names_in,
    names_loaded,
    nodes_of,
    nodes_that_run,
    statements_at_import,
)

_READING_METHODS = {"__getitem__", "__getitems__", "__iter__", "__call__"}
_MAKING_A_LAYER = re.compile(
    r"torch\.nn\.[A-Z]\w+|torchvision\.models\..+|timm\.create_model"
    r"|transformers\.\w*(Model|For[A-Z])\w*\.from_pretrained"
)
_TAKING_MEMBERS_BY_NAME = {"methodcaller", "attrgetter", "getmembers", "__getattribute__"}
_OWN_CLASS = re.compile(r"cls|type\(\w+\)|\w+\.__class__")


class Program(ProgramIndex):
    """A program, with the code that its workers and its imports may reach."""

    @cached_property
    def _models(self) -> list[ast.ClassDef]:
        """The classes that are made of PyTorch's layers. No dataset may hold one."""
        models: list[ast.ClassDef] = []
        candidates = [cls for cls in self.classes if "forward" in method_names(cls)]
        for cls in candidates:
            code = self.with_functions_called([*filter(_is_constructor, cls.body)], ["__init__"])
            callees = (call.func for call in nodes_of(ast.Call, *code))
            paths = (path for callee in callees for path in self.scopes.library_paths(callee))
            if any(map(_MAKING_A_LAYER.fullmatch, paths)):
                models.append(cls)
        for model in models:  # The list grows as it is read.
            holders = (cls for cls in candidates if model.name in names_called(cls))
            models += [cls for cls in holders if cls not in models]
        return models

    def _methods_called_unseen(self) -> Iterator[ast.FunctionDef]:
        """The methods that Python or a library may call in a worker, though no code names them."""
        for cls in (cls for cls in self.classes if cls not in self._models):
            methods = nodes_of(ast.FunctionDef, cls)
            has_base = bool(names_loaded(*cls.bases) - {"object"})
            if has_base or any(method.name in _READING_METHODS for method in methods):
                yield from methods
            else:
                yield from (method for method in methods if method.name.startswith("__"))

    def _may_be_registered(self, function: ast.FunctionDef) -> bool:
        """Whether a decorator may put the function in a table, from which a dataset takes it."""
        names = names_loaded(*function.decorator_list)
        is_own = any(other.name in names for other in self.functions)
        return is_own or any("regist" in name for name in names)

    def _is_local(self, use: ast.expr) -> bool:
        """Whether it is a variable that only assignments bind, and so no function's own name."""
        binders = self.scopes.binders_of(use) if isinstance(use, ast.Name) else []
        return bool(binders) and all(isinstance(one, (ast.Name, ast.arg)) for one in binders)

    def _takes_methods_by_name(self) -> bool:
        """Whether any code may take one from an object, as `getattr(steps, name)` does."""
        names = [call.args[1] for call, _ in self.calls_by_name["getattr"] if len(call.args) > 1]
        is_computed = not all(isinstance(name, ast.Constant) for name in names)
        return is_computed or bool(names_loaded(*self.trees) & _TAKING_MEMBERS_BY_NAME)

    def _functions_handed_on(self) -> list[ast.FunctionDef]:
        """The functions that are used as values, as a transform or a collate_fn is."""
        if self.looks_up_members_by_name:
            return self.functions
        called = {call.func for call in nodes_of(ast.Call, *self.trees)}
        for definition in nodes_of((ast.FunctionDef, ast.ClassDef), *self.trees):
            called.update(definition.decorator_list)
        uses = nodes_of((ast.Name, ast.Attribute), *self.trees)
        names = {last_name(use) for use in uses if use not in called and not self._is_local(use)}
        names |= {one.name for one in self.functions if self._may_be_registered(one)}
        if self._takes_methods_by_name():
            names.update(*(method_names(cls) for cls in self.classes if cls not in self._models))
        names = self._with_originals(names)
        return [function for function in self.functions if function.name in names]

    def _constructors_handed_on(self) -> list[ast.stmt]:
        """Those of the classes that are used as values, as in `collate_fn=Batch` or a list."""
        names = self._with_originals(self.names_used_as_values)
        # A dataset's own constructor runs in a worker only if another object is given the class.
        made = (call for name in self.class_names for call, _ in self.calls_by_name[name])
        given = [
            one for call in made for one in arguments_of(call) if not isinstance(one, ast.Call)
        ]
        given += [one for part in nodes_of(ast.arguments, *self.classes) for one in part.defaults]
        given += [value for cls in self.classes for _, value, _ in assignments(cls)]
        kept = {last_name(one) for one in given if isinstance(one, (ast.Name, ast.Attribute))}
        return [
            method
            for cls, method in self._constructors
            if cls.name in names
            if cls.name in kept or "Dataset" not in " ".join(names_loaded(*cls.bases))
        ]

    def _names_reached(self, code: list[ast.AST]) -> set[str]:
        """The names that the code reads, or may look up in a module or a class with getattr."""
        names = names_loaded(*code)
        calls = nodes_of(ast.Call, *code)
        called = {call.func for call in calls}
        for call in calls:
            if last_name(call.func) in ("getattr", "hasattr") and len(call.args) > 1:
                holder, name = call.args[:2]
                if isinstance(name, ast.Constant):
                    names.add(str(name.value))
                elif last_name(holder) in self.holder_names | {"self"}:
                    names |= self._defined_names
                elif call in called or ast.unparse(holder).startswith("self."):
                    names |= {method.name for method in nodes_of(ast.FunctionDef, *self.classes)}
        if names_called(*code) & {"query", "eval"}:  # pandas takes "@name" for a variable.
            texts = [str(one.value) for one in nodes_of(ast.Constant, *self.trees)]
            names.update(re.findall(r"@(\w+)", " ".join(texts)))
        if names_in(code) & {"globals", "eval"}:
            names |= self._defined_names
        return self._with_originals(names)

    @cached_property
    def _defined_names(self) -> set[str]:
        functions = {function.name for function in self.functions}
        return functions | {binding.name for binding in self.bindings}

    @cached_property
    def _constructors(self) -> list[tuple[ast.ClassDef, ast.stmt]]:
        """Each class with each constructor of its own, and of the classes that it derives from."""
        found = []
        for cls in self.classes:
            family = [cls]
            for member in family:  # The list grows as it is read.
                bases = names_loaded(*member.bases)
                family += [one for one in self.classes if one.name in bases and one not in family]
                found += [(cls, method) for method in member.body if _is_constructor(method)]
        return found

    def _classes_made_unnamed(self, code: list[ast.AST]) -> set[str]:
        """Those that the code may make with `cls(...)`, `type(self)(...)` or `replace`."""
        names: set[str] = set()
        for call in nodes_of(ast.Call, *code):
            cls = self.scopes.class_around(call)
            if cls and _OWN_CLASS.fullmatch(ast.unparse(call.func)):
                names.update(member.name for member in self.family_of(cls))
            elif "dataclasses.replace" in self.scopes.library_paths(call.func):
                names.update(one.name for one in self.classes if one.decorator_list)
        return names

    def with_what_it_uses(self, code: list[ast.AST]) -> list[ast.AST]:
        """The code, with the functions, constructors and bindings that it names, and so on."""
        named: list[tuple[str, ast.AST]] = [
            (function.name, function) for function in self.functions
        ]
        named += [(binding.name, binding.statement) for binding in self.bindings]
        at_top_level = {statement for tree in self.trees for statement in tree.body}
        found = dict.fromkeys(code)
        new = code
        while new:
            names = self._names_reached(new) - {"__init__"} | self._classes_made_unnamed(new)
            # `self.resnet` does not name the module's class resnet.
            only_on_self = _names_only_on_self(new)
            new = [node for name, node in named if name in names]
            new += [
                method
                for cls, method in self._constructors
                if cls.name in names and not (cls.name in only_on_self and cls in at_top_level)
            ]
            new = [node for node in new if node not in found]
            found |= dict.fromkeys(new)
        return list(found)

    @cached_property
    def worker_code(self) -> list[ast.AST]:
        """The code that may run in a worker, and the statements that make what it reads."""
        functions = [*self._methods_called_unseen(), *self._functions_handed_on()]
        code = [*filter(_may_run_in_a_worker, functions), *self._constructors_handed_on()]
        return self.with_what_it_uses([*code])

    @cached_property
    def worker_nodes(self) -> list[ast.AST]:
        """Each node of `worker_code`, apart from annotations."""
        return nodes_that_run(*self.worker_code)

    @cached_property
    def outside_functions_handed_on(self) -> set[str]:
        """The builtins and libraries' members that are used as values, as in `log=print`."""
        found = set()
        for use in nodes_of((ast.Name, ast.Attribute), *self.trees):
            parent = self.scopes.parents[use]
            is_called = getattr(parent, "func", None) is use
            is_builtin = isinstance(use, ast.Name) and not self.scopes.binders_of(use)
            if not (is_called or isinstance(parent, ast.Attribute)):
                found.update([last_name(use)] if is_builtin else self.scopes.library_paths(use))
        return found

    @cached_property
    def read_by_workers(self) -> set[str]:
        """The names that `worker_code` reads, and what those stand for in an import."""
        return self._names_reached(self.worker_code)

    @cached_property
    def code_run_after_import(self) -> list[ast.AST]:
        """Each function, main guard and loop of a module, and each module that is imported late."""
        statements = (statement for tree in self.trees for statement in tree.body)
        return [
            *self.functions,
            *self.main_guards,
            *(one for one in statements if isinstance(one, (ast.For, ast.While))),
            *(one for tree in self.imported_late for one in statements_at_import(tree)),
        ]

    @cached_property
    def import_code(self) -> list[ast.AST]:
        """The code that importing the files runs, with all that it calls."""
        code: list[ast.AST] = []
        holders: list[ast.Module | ast.ClassDef] = [*self.trees]
        for holder in holders:  # The list grows as it is read.
            code += statements_at_import(holder)
            holders += [node for node in holder.body if isinstance(node, ast.ClassDef)]
            for node in holder.body:
                code += getattr(node, "decorator_list", [])
                if isinstance(node, ast.FunctionDef):
                    code += nodes_of(ast.Call, node.args)  # Its defaults.
        by_name: list[tuple[str, ast.AST]] = [(one.name, one) for one in self.functions]
        by_name += [(cls.name, method) for cls, method in self._constructors]
        new = code
        while new:
            # A function that is handed on, as a default_factory is, may be called too.
            given = (one for call in nodes_of(ast.Call, *new) for one in arguments_of(call))
            handed_on = {last_name(one) for one in given if not self._is_local(one)}
            called = self._with_originals(names_called(*new) - {"__init__"} | handed_on)
            new = [node for name, node in by_name if name in called and node not in code]
            code = code + new
        return code


def _names_only_on_self(code: list[ast.AST]) -> set[str]:
    """The names that the code spells as `self.name`, and in no other way."""
    uses = nodes_of((ast.Name, ast.Attribute), *code)
    on_self = {use for use in uses if ast.unparse(getattr(use, "value", use)) == "self"}
    return set(map(last_name, on_self)) - set(map(last_name, set(uses) - on_self))


def _is_constructor(node: ast.AST) -> bool:
    return isinstance(node, ast.FunctionDef) and node.name in ("__init__", "__post_init__")


def trains(function: ast.FunctionDef) -> bool:
    return "DataLoader" in names_loaded(function) or "backward" in names_called(function)


def _may_run_in_a_worker(function: ast.FunctionDef) -> bool:
    """False for a constructor or for code that trains, which run in one only if it calls them."""
    return function.name in _READING_METHODS or not (trains(function) or _is_constructor(function))
