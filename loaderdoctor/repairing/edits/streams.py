"""Giving each worker its share of a stream.

It runs in the supervisor.
"""

import ast
import re

import libcst as cst

from loaderdoctor.model.remedies import ShardStream
from loaderdoctor.repairing.edits.base import Context, Proposal, Proposals, UserClass
from loaderdoctor.repairing.source import NoRepair, spaced, statements
from loaderdoctor.repairing.syntax import names_in, nodes_of, own_nodes

_SHUFFLES = re.compile(r"shuffle|randperm|permutation|\.choices?\(|\.sample\(|\bset\(")
_SHARDS = re.compile(r"get_worker_info|num_workers|worker_id")


def _independent_loop(method: ast.FunctionDef) -> ast.For | None:
    """The one loop with all the yields, if no pass of it leaves anything for the next."""
    loops = nodes_of(ast.For, method)
    yields = nodes_of((ast.Yield, ast.YieldFrom), method)
    if not loops or not yields:
        return None
    loop = loops[0]
    if yields != nodes_of((ast.Yield, ast.YieldFrom), loop):
        return None
    inside = set(ast.walk(loop))
    set_outside = {
        name.id
        for name in nodes_of(ast.Name, method)
        if name not in inside and isinstance(name.ctx, ast.Store)
    }
    if (names_in(loop.body) | names_in(loop.body, ast.Store)) & set_outside:
        return None
    members = nodes_of((ast.Attribute, ast.Subscript), loop)
    if any(isinstance(member.ctx, ast.Store) for member in members):
        return None
    if any(loop in ast.walk(outer) for outer in nodes_of(ast.While, method)):
        return None
    # A call on a line of its own is made for its effect.
    if any(isinstance(statement.value, ast.Call) for statement in nodes_of(ast.Expr, loop)):
        return None
    if nodes_of((ast.Break, ast.Return, ast.AugAssign), loop):
        return None
    return loop


def _share_lines(cls: UserClass) -> str:
    """Code that sets `worker` and `workers` to this worker's id and the number of workers."""
    info = cls.source.imported("torch.utils.data", "get_worker_info")
    return f"info = {info}()\nworker, workers = (info.id, info.num_workers) if info else (0, 1)"


def _by_loop(cls: UserClass, method: ast.FunctionDef, loop: ast.For) -> Proposal:
    """The proposal in which each worker makes only every nth pass of the loop."""
    source = cls.source
    source.insert_first(method, _share_lines(cls))
    islice = source.imported("itertools", "islice")
    source.replace(loop.iter, f"{islice}({source.text(loop.iter)}, worker, None, workers)")
    return cls.proposal(f"Give each worker its share of the loop in {cls.node.name}.__iter__.")


def _by_sample(cls: UserClass, method: ast.FunctionDef, sharded: list[ast.ClassDef]) -> Proposal:
    """The proposal in which each worker makes all the samples, and keeps every nth.

    `sharded` has the subclasses that take a share by themselves, which keep the old __iter__.
    """
    source = cls.source
    name = "_all_samples"
    share = f"return {source.imported('itertools', 'islice')}(self.{name}(), worker, None, workers)"
    body = "".join(f"\n    {line}" for line in (*_share_lines(cls).splitlines(), share))
    (new,) = statements(f"def __iter__(self):{body}")
    source.edit(
        method,
        lambda old: [
            new.with_changes(leading_lines=old.leading_lines),
            spaced(old.with_changes(name=cst.Name(name), leading_lines=[]), 1),
        ],
    )
    for subclass in sharded:
        source.insert_first(
            subclass,
            f"__iter__ = {cls.node.name}.{name}  # It takes its share by itself.",
            blank_lines=1,
        )
    return cls.proposal(
        f"Give each worker its share of {cls.node.name}'s samples. Each still makes them all, so "
        "splitting files among workers would be faster."
    )


def shard_stream(remedy: ShardStream, context: Context) -> Proposals:
    """Propose splitting the loop in __iter__ among the workers, and then splitting its samples."""
    cls = context.class_at(remedy.reads_at)
    method = cls.methods["__iter__"]
    text = ast.unparse(cls.node)
    if _SHUFFLES.search(text):
        raise NoRepair("each worker may shuffle the stream in its own way")
    if _SHARDS.search(text) or method.decorator_list:
        raise NoRepair(f"{cls.node.name} deals with workers in its own way already")
    if any(
        isinstance(node, ast.Return) and ast.unparse(node) == "return self"
        for node in own_nodes(method)
    ):
        raise NoRepair(f"{cls.node.name} is its own iterator")
    sharded = [subclass for subclass in cls.subclasses if _SHARDS.search(ast.unparse(subclass))]
    conflicting = [
        subclass
        for _, subclass in cls.subclasses_elsewhere()
        if _SHARDS.search(ast.unparse(subclass))
    ]
    conflicting += [subclass for subclass in sharded if "__iter__" in ast.unparse(subclass)]
    if conflicting:
        name = conflicting[0].name
        raise NoRepair(f"its subclass {name} takes a share already, and would take a share of that")
    is_free = not {"info", "worker", "workers"} & names_in([method], ast.expr_context)
    if not sharded and is_free and (loop := _independent_loop(method)):
        yield _by_loop(cls, method, loop)
        cls = context.class_at(remedy.reads_at)
    yield _by_sample(cls, cls.methods["__iter__"], sharded)
