"""Giving each worker, in each epoch, random numbers of its own.

It runs in the supervisor.
"""

import ast
import re
from collections.abc import Sequence
from textwrap import indent

import libcst as cst

from loaderdoctor.model.harms import Seeding
from loaderdoctor.model.remedies import SeedInWorkers, VaryWorkerSeeds
from loaderdoctor.repairing.edits.base import Context, Proposal, Proposals, UserClass, uses_of
from loaderdoctor.repairing.source import NoRepair, SourceFile, statements
from loaderdoctor.repairing.syntax import (
    Definition,
    last_name,
    local_names,
    names_in,
    nodes_of,
    spans_line,
)
from loaderdoctor.rules.shared.snippets import seeding_lines

_WHY = '"""Each worker starts with a copy of one generator, so seed each copy differently."""'


def _worker_info(source: SourceFile) -> str:
    """How the file writes get_worker_info, which is imported if need be."""
    return source.imported("torch.utils.data", "get_worker_info")


def _generator_code(seeding: Seeding, source: SourceFile) -> str:
    """How a worker_init_fn in this file reaches the generator."""
    path, module = seeding.place.path, seeding.module
    if not module:
        return f"info.{path}"
    if module == "__main__" or module.rpartition(".")[2] == source.path.stem:
        return path.removeprefix(f"{module}.")
    return source.imported(module) + path.removeprefix(module)


def _reseeding_code(remedy: SeedInWorkers, source: SourceFile) -> str:
    """The lines of a worker_init_fn that seed the remedy's generators, or else OpenCV's."""
    lines = seeding_lines(
        remedy.seedings, [_generator_code(seeding, source) for seeding in remedy.seedings]
    )
    text = "\n".join(lines).replace("get_worker_info", _worker_info(source))
    return text if remedy.seedings else text.replace("cv2", source.imported("cv2"))


def _add_reseeding_function(remedy: SeedInWorkers, source: SourceFile, before: ast.AST) -> str:
    """Add a function that seeds the generators, ahead of `before`, and return its name."""
    name = source.unused_name("reseed_worker")
    body = indent(f"{_WHY}\n{_reseeding_code(remedy, source)}", "    ")
    source.add_definition(before, *statements(f"def {name}(worker_id):\n{body}"))
    return name


def _with_keyword(call: cst.Call, name: str, value: str) -> cst.Call:
    """The call with `name=value` as its last argument, laid out like the others."""
    equal = cst.AssignEqual(cst.SimpleWhitespace(""), cst.SimpleWhitespace(""))
    *most, last = call.args
    new = last.with_changes(value=cst.Name(value), keyword=cst.Name(name), equal=equal, star="")
    comma = most[-1].comma if most else cst.MaybeSentinel.DEFAULT
    plain = cst.SimpleWhitespace("")
    if isinstance(comma, cst.Comma) and isinstance(
        comma.whitespace_after, cst.ParenthesizedWhitespace
    ):
        gap = comma.whitespace_after
        comma = comma.with_changes(
            whitespace_after=gap.with_changes(first_line=cst.TrailingWhitespace(), empty_lines=[])
        )
    return call.with_changes(
        args=[*most, last.with_changes(comma=comma, whitespace_after_arg=plain), new]
    )


def _loader_call(source: SourceFile, line: int) -> ast.Call:
    """The call on that line that makes a loader. It must have arguments, and no `**`."""
    calls = [
        call
        for call in nodes_of(ast.Call, source.tree)
        if spans_line(call, line) and ast.unparse(call.func).endswith("Loader")
    ]
    if (
        len(calls) != 1
        or not (calls[0].args or calls[0].keywords)
        or any(keyword.arg is None for keyword in calls[0].keywords)
    ):
        raise NoRepair("no plain DataLoader call of yours makes the loader")
    return calls[0]


def _add_to_own_init_fn(remedy: SeedInWorkers, source: SourceFile, line: int) -> None:
    """Have the user's worker_init_fn, which starts on that line, end by seeding the generators."""
    own = source.definition_at(line)
    uses = [name for name in nodes_of(ast.Name, source.tree) if name.id == own.name]
    if (
        not isinstance(own, ast.FunctionDef)
        or own not in source.tree.body
        or not own.args.args
        or nodes_of(ast.Return, own)
        or len(uses) > 1
    ):
        raise NoRepair("your worker_init_fn has other uses, or cannot simply be added to")
    reseed = _add_reseeding_function(remedy, source, own)
    source.insert_after(own.body[-1], f"{reseed}({own.args.args[0].arg})")


def _in_init_fn(remedy: SeedInWorkers, context: Context) -> Proposal:
    """The proposal that seeds the generators in a worker_init_fn, the user's own or a new one."""
    made_at = context.made_at()
    source = context.project.source(made_at)
    assert made_at  # Or `source` would have raised NoRepair.
    call = _loader_call(source, made_at.line)
    function = source.function_around(call)
    is_in_dataset = any(not seeding.module for seeding in remedy.seedings)
    if is_in_dataset and function and function.args.args and not context.has_all_loaders:
        raise NoRepair(f"{function.name} may make loaders of other datasets too")
    if remedy.init_fn:
        source = context.project.source(remedy.init_fn)
        _add_to_own_init_fn(remedy, source, remedy.init_fn.line)
    else:
        name = _add_reseeding_function(remedy, source, call)
        source.edit(call, lambda old: _with_keyword(old, "worker_init_fn", name))
    what = ", ".join(seeding.place.path for seeding in remedy.seedings) or "OpenCV's generator"
    return Proposal(f"Seed {what} in a worker_init_fn.", context.project.with_edits(source))


def _methods_that_draw(cls: UserClass, name: str) -> list[ast.FunctionDef]:
    """The methods that use the generator in the attribute `name`. None may be decorated."""
    methods = [
        method
        for method in cls.methods.values()
        if uses_of(name, method) and not re.match(r"__(init|[gs]etstate)__", method.name)
    ]
    if not methods or any(method.decorator_list for method in methods):
        raise NoRepair(f"no plain method of {cls.node.name} draws from it")
    return methods


def _condition_for_seeding(cls: UserClass, name: str, code: str) -> str:
    """Code that tests whether `code` can seed self.name, or "" if it always can."""
    is_given = False  # By a caller of __init__, who may give None.
    if init := cls.methods.get("__init__"):
        variables = set(local_names(init)) - {"self"}
        values = (getattr(statement, "value", None) for statement in cls.statements_setting(name))
        is_given = any(
            names_in([value]) & variables
            for value in values
            if value and not isinstance(value, ast.Call)
        )
    if method := re.match(r"\{it\}\.(set_random_seed)", code):
        return f'hasattr(self.{name}, "{method[1]}")'
    return f"self.{name} is not None" if is_given else ""


def _in_class(remedy: SeedInWorkers, context: Context) -> Proposal:
    """The proposal that has a class seed its generator, for when the loader is made elsewhere.

    The seed is drawn, so that instances differ too.
    """
    seeding = next(iter(remedy.seedings), None)
    users: Sequence[Definition]
    if seeding and not seeding.module:
        cls = context.owner_of(seeding.place)
        name = str(seeding.place.attribute)
        if not seeding.place.directly_held:
            raise NoRepair(f"it lies inside {cls.node.name}.{name}, and is no attribute of its own")
        users = _methods_that_draw(cls, name)
        generator = f"self.{name}"
        code = seeding.code
        condition = _condition_for_seeding(cls, name, code)
    else:
        cls = context.class_at(remedy.reads_at)
        name = "generator"
        assert remedy.reads_at
        users = [cls.source.definition_at(remedy.reads_at.line)]
        generator = _generator_code(seeding, cls.source) if seeding else cls.source.imported("cv2")
        code = seeding.code if seeding else "{it}.setRNGSeed({seed})"
        condition = ""
    source = cls.source
    stem = name.strip("_")
    marker = f"_{stem}_seeded_for"
    method_name = f"_seed_{stem}_in_worker"
    if method_name in cls.methods:
        raise NoRepair(f"{cls.node.name} has {method_name} already")
    test = f"info and self.{marker} != info.seed"
    if condition:
        test += f" and {condition}"
    lines = [
        f"self.{marker} = info.seed",
        "# torch's own generator differs in each worker and epoch.",
        f"seed = int({source.imported('torch')}.randint(2**31, ()))",
        code.format(it=generator, seed="seed").replace("seed % 2**32", "seed"),
    ]
    reseeding = indent("\n".join(lines), "    ")
    body = f"{_WHY}\ninfo = {_worker_info(source)}()\nif {test}:\n{reseeding}"
    source.insert_first(cls.node, f"{marker} = None", blank_lines=1)
    for user in users:
        source.insert_first(user, f"self.{method_name}()")
    source.add_method(cls.node, f"def {method_name}(self):\n{indent(body, '    ')}")
    return cls.proposal(
        f"Have {cls.node.name} seed {generator.removeprefix('self.')} anew in each worker."
    )


def seed_in_workers(remedy: SeedInWorkers, context: Context) -> Proposals:
    """Propose seeding in a worker_init_fn, or else in the class that draws the numbers."""
    try:
        proposal = _in_init_fn(remedy, context)
    except NoRepair:
        proposal = _in_class(remedy, context)
    yield proposal


def vary_seeds(remedy: VaryWorkerSeeds, context: Context) -> Proposals:
    """Propose adding the worker's seed to each seed that the user's worker_init_fn sets.

    The user's own term stays, since it may tell ranks apart.
    """
    source = context.project.source(remedy.init_fn)
    function = source.definition_at(remedy.init_fn.line)
    if any(ast.unparse(call.func) == function.name for call in nodes_of(ast.Call, source.tree)):
        raise NoRepair(f"{function.name} is also called outside workers")
    calls = [
        call
        for call in nodes_of(ast.Call, function)
        if "seed" in last_name(call.func).lower() and len(call.args) == 1
    ]
    if not calls:
        raise NoRepair(f"no line of {function.name} plainly sets a seed")
    for call in calls:
        argument = call.args[0]
        seed = source.text(argument)
        is_simple = isinstance(argument, (ast.Name, ast.Constant, ast.Attribute, ast.Call))
        is_sum_or_product = isinstance(getattr(argument, "op", None), (ast.Add, ast.Mult))
        if not (is_simple or is_sum_or_product):
            seed = f"({seed})"
        source.replace(argument, f"({seed} + {_worker_info(source)}().seed) % 2**32")
    yield Proposal(
        f"Make the seeds in {function.name} differ by worker and epoch.",
        context.project.with_edits(source),
    )
