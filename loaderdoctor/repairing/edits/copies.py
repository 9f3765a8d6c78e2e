"""Copying what a sample shares with the dataset, with later samples or with a large tensor.

It runs in the supervisor.
"""

import ast
import re

from loaderdoctor.model.remedies import CloneView, CopyBeforeChange, ReturnCopy
from loaderdoctor.objects.source import assignments
from loaderdoctor.repairing.edits.base import (
    Context,
    Proposals,
    is_on_self,
    parts_by_path,
    returned_values,
    uses_of,
)
from loaderdoctor.repairing.source import NoRepair, SourceFile
from loaderdoctor.repairing.syntax import nodes_of

_MOST_TRIED = 3
_COPYING_METHODS = {"Tensor": "clone", "ndarray": "copy"}


def _deep_copy(source: SourceFile, node: ast.expr) -> None:
    source.replace(node, f"{source.imported('copy', 'deepcopy')}({source.text(node)})")


def return_copy(remedy: ReturnCopy, context: Context) -> Proposals:
    """Propose returning a copy of the field that samples share.

    It uses deepcopy, since a class may return arrays with one transform and tensors with another.
    """
    cls = context.class_at(remedy.reads_at)
    method = cls.source.definition_at(remedy.reads_at.line)
    for value in returned_values(method):
        parts = [
            part for path, part in parts_by_path(value).items() if remedy.field.startswith(path)
        ]
        if not parts:
            raise NoRepair(f"{method.name} does not plainly return that field")
        _deep_copy(cls.source, parts[0])
    yield cls.proposal(f"Return a copy from {cls.node.name}.{method.name}.")


def copy_before_change(remedy: CopyBeforeChange, context: Context) -> Proposals:
    """Propose copying each item that __getitem__ or __iter__ takes out of the attribute."""
    place = remedy.place
    cls = context.owner_of(place)
    name = str(place.attribute)
    source = cls.source
    found = False
    readers = [
        method for method in cls.methods.values() if re.match("__(getitem|iter)__", method.name)
    ]
    for use in filter(is_on_self, uses_of(name, *readers)):
        node = above = source.parents[use]
        while isinstance(above, ast.Subscript) and isinstance(above.ctx, ast.Load):
            node, above = above, source.parents[above]
        if (
            isinstance(node, ast.Subscript)
            and isinstance(node.ctx, ast.Load)
            and not isinstance(above, ast.Attribute)
        ):
            found = True
            if place.directly_held and (copying := _COPYING_METHODS.get(place.type_name)):
                source.replace(node, f"{source.text(node)}.{copying}()")
            else:
                _deep_copy(source, node)
    if not found:
        raise NoRepair(f"{cls.node.name} does not plainly take its sample from {name}")
    yield cls.proposal(f"Copy each sample out of {cls.node.name}.{name} before it is changed.")


def _views(method: ast.AST) -> list[ast.expr]:
    """The parts of what the method returns that may be views, likeliest first."""
    sliced = {
        ast.unparse(target)
        for target, value, _ in assignments(method)
        if nodes_of(ast.Slice, value)
    }
    parts = [part for value in returned_values(method) for part in parts_by_path(value).values()]
    parts = [part for part in parts if isinstance(part, (ast.Subscript, ast.Name, ast.Call))]
    return sorted(
        parts, key=lambda part: not (nodes_of(ast.Slice, part) or ast.unparse(part) in sliced)
    )


def clone_view(remedy: CloneView, context: Context) -> Proposals:
    """Propose cloning each returned part that may be a view, one part at a time."""
    for number in range(_MOST_TRIED):
        cls = context.class_at(remedy.reads_at)
        method = cls.source.definition_at(remedy.reads_at.line)
        views = _views(method)
        if number < len(views):
            view = views[number]
            cls.source.replace(view, f"{cls.source.text(view)}.clone()")
            yield cls.proposal(f"Return a clone of the slice from {cls.node.name}.{method.name}.")
