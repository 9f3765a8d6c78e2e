"""Copying what a sample shares with the dataset, with later samples or with a large tensor."""

import ast
import re

from loaderdoctor.model.remedies import CloneView, CopyBeforeChange, ReturnCopy
from loaderdoctor.objects.source import assignments
from loaderdoctor.repairing.edits.base import Context, Proposals, is_on_self, uses_of
from loaderdoctor.repairing.source import NoRepair, SourceFile, nodes_of, own_nodes

_MOST_TRIED = 3
_COPYING_METHODS = {"Tensor": "clone", "ndarray": "copy"}


def _returned(method: ast.AST) -> list[ast.expr]:
    found = (one for one in own_nodes(method) if isinstance(one, (ast.Return, ast.Yield)))
    return [one.value for one in found if one.value]


def _parts(value: ast.expr) -> dict[str, ast.expr]:
    """By their paths in the sample."""
    if isinstance(value, (ast.Tuple, ast.List)):
        return {f"[{at}]": one for at, one in enumerate(value.elts)}
    if isinstance(value, ast.Dict):
        return {
            f"[{ast.unparse(key)}]": one
            for key, one in zip(value.keys, value.values, strict=True)
            if key
        }
    return {"": value}


def _deep_copy(source: SourceFile, node: ast.expr) -> None:
    source.replace(node, f"{source.imported('copy', 'deepcopy')}({source.text(node)})")


def return_copy(remedy: ReturnCopy, context: Context) -> Proposals:
    """By deepcopy, since a class may return arrays with one transform and tensors with another."""
    cls = context.class_at(remedy.reads_at)
    method = cls.source.definition_at(remedy.reads_at.line)
    for value in _returned(method):
        parts = [one for path, one in _parts(value).items() if remedy.field.startswith(path)]
        if not parts:
            raise NoRepair(f"{method.name} does not plainly return that field")
        _deep_copy(cls.source, parts[0])
    yield cls.proposal(f"Return a copy from {cls.node.name}.{method.name}.")


def copy_before_change(remedy: CopyBeforeChange, context: Context) -> Proposals:
    place = remedy.place
    cls, name = context.owner_of(place), str(place.attribute)
    source, found = cls.source, False
    readers = [one for one in cls.methods.values() if re.match("__(getitem|iter)__", one.name)]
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
    """What it returns that may be a view, likeliest first."""
    sliced = {
        ast.unparse(target)
        for target, value, _ in assignments(method)
        if nodes_of(ast.Slice, value)
    }
    parts = [part for value in _returned(method) for part in _parts(value).values()]
    parts = [one for one in parts if isinstance(one, (ast.Subscript, ast.Name, ast.Call))]
    return sorted(
        parts, key=lambda one: not (nodes_of(ast.Slice, one) or ast.unparse(one) in sliced)
    )


def clone_view(remedy: CloneView, context: Context) -> Proposals:
    for number in range(_MOST_TRIED):
        cls = context.class_at(remedy.reads_at)
        method = cls.source.definition_at(remedy.reads_at.line)
        for view in _views(method)[number : number + 1]:
            cls.source.replace(view, f"{cls.source.text(view)}.clone()")
            yield cls.proposal(f"Return a clone of the slice from {cls.node.name}.{method.name}.")
