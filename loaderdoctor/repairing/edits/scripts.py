"""Edits to a training script's own flow: a main guard, and set_epoch.

It runs in the supervisor.
"""

import ast
from collections.abc import Iterator
from itertools import groupby

import libcst as cst

from loaderdoctor.model.remedies import CallSetEpoch, GuardMain
from loaderdoctor.objects.source import assignments, is_main_guard
from loaderdoctor.repairing.edits.base import Context, Proposal, Proposals
from loaderdoctor.repairing.source import NoRepair, SourceFile, spaced, statements
from loaderdoctor.repairing.syntax import DEFINITIONS, local_names, names_in, nodes_of, spans_line


def _stays_outside_guard(statement: ast.stmt) -> bool:
    return is_main_guard(statement) or isinstance(
        statement, (*DEFINITIONS, ast.Import, ast.ImportFrom)
    )


def _guard(source: SourceFile, run: list[ast.stmt]) -> None:
    """Put a run of consecutive top-level statements under one main guard."""
    first, *rest = (source.concrete(statement) for statement in run)
    (guard,) = statements('if __name__ == "__main__":\n    pass', 2)
    guard = guard.with_changes(body=cst.IndentedBlock([spaced(first, 0), *rest]))
    source.edit(run[0], lambda old: guard.visit(_BlankLinesStayEmpty()))
    for statement in run[1:]:
        source.edit(statement, lambda old: [])


class _BlankLinesStayEmpty(cst.CSTTransformer):
    """Keeps blank lines free of spaces when code is indented."""

    def leave_EmptyLine(
        self, original_node: cst.EmptyLine, updated_node: cst.EmptyLine
    ) -> cst.EmptyLine:
        return updated_node.with_changes(indent=bool(updated_node.comment) and updated_node.indent)


def guard_main(remedy: GuardMain, context: Context) -> Proposals:
    """Propose putting the script's training code under `if __name__ == "__main__":`.

    What a function or class may read stays outside the guard, since a worker needs it too.
    """
    source = context.project.source(remedy.reached_at)
    body = source.tree.body
    reached = next(
        position
        for position, node in enumerate(body)
        if (node.end_lineno or 0) >= remedy.reached_at.line
    )
    definitions = [node for node in body if isinstance(node, DEFINITIONS)]
    shared = set[str]().union(*(names_in([node]) - set(local_names(node)) for node in definitions))
    start = reached
    while start:  # Take in the assignments just above, unless a function or class reads them.
        earlier = body[start - 1]
        if not isinstance(earlier, ast.Assign):
            break
        if names_in(earlier.targets, ast.expr_context) & shared:
            break
        start -= 1
    guarded = [node for node in body[start:] if not _stays_outside_guard(node)]
    if lost := names_in(guarded, ast.Store) & shared:
        raise NoRepair(
            f"the training code sets `{min(lost)}`, which a spawned worker would not see"
        )
    for stays, run in groupby(body[start:], _stays_outside_guard):
        if not stays:
            _guard(source, list(run))
    summary = (
        f'Run the training code of {source.path.name} only under `if __name__ == "__main__":`.'
    )
    yield Proposal(summary, context.project.with_edits(source))


def _epoch_loops(tree: ast.Module, loader: str, line: int) -> Iterator[tuple[ast.For, str]]:
    """Each loop over numbered epochs that uses `loader`, with the name of its variable.

    A loop that contains `line`, where the loader is made, is left out.
    """
    for loop in nodes_of(ast.For, tree):
        if not isinstance(loop.target, ast.Name) or spans_line(loop, line):
            continue
        iterated = ast.unparse(loop.iter)
        counts_epochs = "range(" in iterated and "epoch" in f"{loop.target.id}{iterated}".lower()
        used = map(ast.unparse, nodes_of((ast.Name, ast.Attribute), *loop.body))
        if counts_epochs and loader in used:
            yield loop, loop.target.id


def call_set_epoch(remedy: CallSetEpoch, context: Context) -> Proposals:
    """Propose calling the sampler's set_epoch at the start of the loop over epochs."""
    source = context.project.source(remedy.made_at)
    line = remedy.made_at.line
    loaders = [
        ast.unparse(target)
        for target, _, statement in assignments(source.tree)
        if spans_line(statement, line)
    ]
    if any(attribute.attr == "set_epoch" for attribute in nodes_of(ast.Attribute, source.tree)):
        raise NoRepair(f"{source.path.name} calls set_epoch somewhere already")
    loops = list(_epoch_loops(source.tree, loaders[0], line)) if len(loaders) == 1 else []
    if len(loops) != 1 or loops[0][1] == "_":
        raise NoRepair("no one loop over numbered epochs plainly uses this loader")
    loop, epoch = loops[0]
    sampler = f"{loaders[0]}.sampler"
    source.insert_first(
        loop, f'if hasattr({sampler}, "set_epoch"):\n    {sampler}.set_epoch({epoch})'
    )
    yield Proposal("Call set_epoch at the start of each epoch.", context.project.with_edits(source))
