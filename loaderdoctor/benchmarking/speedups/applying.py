"""Making a change in this process, and undoing it. No file is written."""

import inspect
import linecache
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from types import CodeType, FunctionType
from typing import Any

from loaderdoctor.benchmarking.speedups.change import Change, Edit
from loaderdoctor.objects.links import Link
from loaderdoctor.objects.ownership import is_user_class, user_modules
from loaderdoctor.objects.transforms import transforms_in
from loaderdoctor.objects.walk import is_a


def _user_functions(dataset: Any) -> Iterator[FunctionType]:
    found = [value for name in user_modules() for value in vars(sys.modules[name]).values()]
    parts = [link.obj for link, _ in transforms_in([Link(dataset, "dataset")])]
    classes = [one for one in found if is_a(one, type)] + [type(part) for part in parts]
    for cls in {base for one in classes for base in one.__mro__ if is_user_class(base)}:
        found += vars(cls).values()
    for one in found + parts:
        one = one.__func__ if type(one) in (staticmethod, classmethod) else one
        if type(one) is FunctionType:
            yield inspect.unwrap(one)


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _edited_code(edit: Edit, edits: Sequence[Edit]) -> CodeType:
    lines = [line.rstrip("\n") for line in linecache.getlines(edit.file)]
    taken: set[int] = set()
    for one in (one for one in edits if one.file == edit.file):
        span = range(one.line - 1, one.line - 1 + len(one.lines))
        if taken.intersection(span):
            raise ValueError("Two changes edit the same line.")
        taken.update(span)
        lines[span.start : span.stop] = one.lines
    module = compile("\n".join(lines), edit.file, "exec", dont_inherit=True)
    wanted = edit.function, edit.function_line
    return next(code for code in _nested(module) if (code.co_name, code.co_firstlineno) == wanted)


def _restore(holder: Any, contents: Any) -> None:
    holder.clear()
    (holder.extend if isinstance(holder, list) else holder.update)(contents)


def _defined(change: Change) -> dict[str, Any]:
    names: dict[str, Any] = {"__name__": __name__}
    exec(change.definitions, names)
    return names


@contextmanager
def applied(change: Change | None, dataset: Any, collate_fn: Any) -> Iterator[tuple[Any, Any]]:
    """Yields the dataset and the collate_fn to read with."""
    if change is None:
        yield dataset, collate_fn
        return
    names = _defined(change)
    with ExitStack() as undo:
        for edit in change.edits:
            place = edit.file, edit.function, edit.function_line
            function = next(
                one
                for one in _user_functions(dataset)
                if (one.__code__.co_filename, one.__code__.co_name, one.__code__.co_firstlineno)
                == place
            )
            undo.callback(setattr, function, "__code__", function.__code__)
            function.__code__ = _edited_code(edit, change.edits)
            for name in names.keys() - function.__globals__.keys():
                function.__globals__[name] = names[name]
                undo.callback(function.__globals__.pop, name)
        names["dataset"] = dataset
        for path in change.touched:
            holder = eval(path, names)
            holder = holder if isinstance(holder, list) else vars(holder)
            undo.callback(_restore, holder, holder.copy())
        exec(change.statements, names)
        own_collate = change.arguments.get("collate_fn")
        yield names["dataset"], eval(own_collate, names) if own_collate else collate_fn


def loop_statement(change: Change) -> Callable[[Any, Any], Any]:
    """The change's part of the training loop, as a function of the batch and the device."""
    names = _defined(change)
    code = compile(change.in_loop, "<speed-up>", "exec")

    def run(batch: Any, device: Any) -> Any:
        own = {"batch": batch, "device": device}
        exec(code, names, own)
        return own["batch"]

    return run
