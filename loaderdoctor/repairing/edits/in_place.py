"""The writes into a tensor or an array that tell a spawned worker from a forked one.

Pickling for a worker moves a tensor to shared memory, and turns a view of an array into a copy.
It runs in the supervisor.
"""

import ast
import builtins
import re
from collections.abc import Iterator

from loaderdoctor.objects.source import assignments
from loaderdoctor.repairing.edits.base import is_on_self
from loaderdoctor.repairing.edits.flow import (
    attributes_given,
    dataset_classes,
    given_to_datasets,
    members_or_choices,
    values_by_name,
    with_sources,
)
from loaderdoctor.repairing.edits.program import Program
from loaderdoctor.repairing.syntax import (
    arguments_of,
    dotted_names_called,
    last_name,
    local_names,
    names_called,
    names_in,
    nodes_of,
)

_SHARING_WITH_AN_ARRAY = re.compile(
    r"from_numpy|as_tensor|numpy|asarray|frombuffer|from_dlpack|(Float|Double|Long|Int|Byte)?Tensor"
)
_TRANSFORMS_WITH_INPLACE = ("Normalize", "RandomErasing")
_MAKING_A_TENSOR = re.compile(
    r"\b(torch\.(?!device)([a-z_]+|\w*Tensor)|from_numpy|as_tensor|to_tensor)\(|return_tensors"
)
_LIBRARIES_OF_TENSORS = {
    *("torch", "torchvision", "torchaudio", "torchcodec", "safetensors", "kornia", "monai")
}
_ADDING = ("append", "extend", "insert", "setdefault", "update")
_CONJUGATING = {"conj", "adjoint"}
"""These only set a bit on a tensor, which PyTorch does not send to a worker."""
_MAKING_WEIGHTS = ("Parameter", "from_pretrained")
_WRITING_INTO_AN_ARGUMENT = re.compile(
    r"[a-z]\w*_|shuffle|copyto|putmask|fill_diagonal|all_reduce|all_gather\w*|broadcast|recv"
)
_VIEW_ATTRIBUTES = ("T", "flat", "real", "imag")
_MAKING_A_VIEW = "reshape|view|ravel|squeeze|transpose|swapaxes|moveaxis|(array_|[hv])?split"
_KEEPING_MEMORY = re.compile(
    f"{_MAKING_A_VIEW}|detach|enumerate|zip|list|tuple|values|items"
    "|cpu|to|float|double|long|contiguous|flatten|unsqueeze|permute"
)
_SPELLS_A_VIEW = re.compile(rf"\b({_MAKING_A_VIEW})\(|\.({'|'.join(_VIEW_ATTRIBUTES)})\b")
_GIVING_NO_VIEW = {*dir(builtins), "copy", "deepcopy", "zeros_like", "ones_like", "empty_like"}
_KEEPING_NO_ARGUMENT = {*_GIVING_NO_VIEW, "save", "stack", "cat", "bincount", "unique"}
_WITHOUT_DEFAULT_COLLATE = re.compile(r"collate_fn|batch_size(=|': )None")


def _changes_in_place(node: ast.AST) -> bool:
    """Whether the node is a way to write into a tensor."""
    if isinstance(node, ast.Attribute):
        return node.attr.endswith("_") and not node.attr.startswith("_")
    if isinstance(node, ast.keyword):
        return node.arg in ("out", "inplace")
    if isinstance(node, ast.Subscript):
        is_field = isinstance(getattr(node.slice, "value", None), str)
        return isinstance(node.ctx, ast.Store) and not is_field
    return isinstance(node, ast.AugAssign)


def _values_written_into(*code: ast.AST) -> Iterator[ast.AST]:
    """Each expression whose value the code may change in place."""
    for node in filter(_changes_in_place, nodes_of(ast.AST, *code)):
        yield node.target if isinstance(node, ast.AugAssign) else getattr(node, "value", node)
    for call in nodes_of(ast.Call, *code):
        is_named_so = _WRITING_INTO_AN_ARGUMENT.fullmatch(last_name(call.func))  # As `zeros_` is.
        if is_named_so or any(keyword.arg == "inplace" for keyword in call.keywords):
            yield from call.args[:1]


def _origins_of(value: ast.expr) -> Iterator[ast.expr]:
    """The expressions whose memory the value, or a member of it, may share."""
    if (members := members_or_choices(value)) is not None:
        parts = members
    elif isinstance(value, ast.ListComp):
        parts = [value.elt]
    elif isinstance(value, ast.Subscript) or (
        isinstance(value, ast.Attribute) and value.attr in _VIEW_ATTRIBUTES
    ):
        parts = [value.value]
    elif isinstance(value, ast.Call) and _KEEPING_MEMORY.fullmatch(last_name(value.func)):
        receiver = [value.func.value] if isinstance(value.func, ast.Attribute) else []
        parts = [*receiver, *value.args]
    else:
        yield value
        return
    for part in parts:
        yield from _origins_of(part)


def _other_names_for(attributes: set[str], program: Program) -> set[str]:
    """The variables and parameters that may be given one of these attributes."""
    getters: set[str] = set()

    def is_one(value: ast.expr) -> bool:
        return any(
            (isinstance(origin, ast.Attribute) and origin.attr in attributes | getters)
            or (isinstance(origin, ast.Call) and last_name(origin.func) in getters)
            for origin in _origins_of(value)
        )

    for function in program.functions:
        if any(one.value and is_one(one.value) for one in nodes_of(ast.Return, function)):
            getters.add(function.name)
    pairs = [(one.target, one.iter) for one in nodes_of(ast.For, *program.trees)]
    pairs += [(target, value) for tree in program.trees for target, value, _ in assignments(tree)]
    names = names_in([target for target, value in pairs if is_one(value)], ast.Store)
    given_one = {
        last_name(call.func)
        for call in nodes_of(ast.Call, *program.trees)
        if any(map(is_one, arguments_of(call)))
    }
    takers = [function.args for function in program.functions if function.name in given_one]
    for cls in (cls for cls in program.classes if cls.name in given_one):
        takers += [one.args for one in nodes_of(ast.FunctionDef, cls) if one.name == "__init__"]
    return names | {parameter.arg for parameter in nodes_of(ast.arg, *takers)}


def _is_a_class(callee: ast.expr) -> bool:
    return last_name(callee)[:1].isupper()


def _results_of_methods(values: list[ast.expr], program: Program) -> Iterator[ast.expr]:
    """What the user's methods return, if one of the values calls or names them."""
    names = {last_name(value.func if isinstance(value, ast.Call) else value) for value in values}
    for method in nodes_of(ast.FunctionDef, *program.classes):
        if method.name in names:
            yield from (one.value for one in nodes_of(ast.Return, method) if one.value)


def _given_to_objects(program: Program) -> list[ast.AST]:
    """The arguments that an object of the user's, such as the dataset, may keep."""
    calls = nodes_of(ast.Call, *program.trees)
    making = [call for call in calls if last_name(call.func) in program.makers]
    given = [argument for call in making for argument in arguments_of(call)]
    while True:  # One may be a library's object, such as a TensorDataset, which keeps its own.
        sources = with_sources(given, program)
        wrappers = (one for one in sources if isinstance(one, ast.Call) and _is_a_class(one.func))
        wrapped = [one for call in wrappers for one in arguments_of(call) if one not in given]
        wrapped += [one for one in _results_of_methods(sources, program) if one not in given]
        if not wrapped:
            return [*sources]
        given += wrapped


def _with_aliases(attributes: set[str], program: Program) -> set[str]:
    """The attributes, and their other names, as after `self.targets = self.labels`."""
    pairs = [
        {target.attr, value.attr}
        for tree in program.trees
        for target, value, _ in assignments(tree)
        if isinstance(target, ast.Attribute) and isinstance(value, ast.Attribute)
    ]
    return attributes.union(*(pair for pair in pairs if pair & attributes))


def _is_written_in_place(attributes: set[str], variables: set[str], program: Program) -> bool:
    """Whether any code but a constructor may write into one of these attributes or variables."""
    attributes = _with_aliases(attributes, program)
    functions = [function for function in program.functions if function.name != "__init__"]
    other_names = (variables | _other_names_for(attributes, program)) - {"self"}
    attributes |= attributes_given(other_names, program)
    for written in _values_written_into(*functions, *program.main_guards):
        if any(use.attr in attributes for use in nodes_of(ast.Attribute, written)):
            return True
        while isinstance(written, (ast.Subscript, ast.Attribute)):
            written = written.value
        if isinstance(written, ast.Name) and written.id in other_names:
            return True
    return False


def workers_may_write_in_place(program: Program) -> bool:
    """Whether their code spells such a write, or uses OpenCV, which draws into its argument."""
    nodes = nodes_of(ast.AST, *program.worker_code)
    return "cv2" in program.read_by_workers or any(map(_changes_in_place, nodes))


def view_that_is_written(program: Program) -> str | None:
    """An attribute that holds a view of another, if either is written in place."""
    for tree in program.trees:
        for target, value, _ in assignments(tree):
            origins: list[ast.expr] = []
            is_view = nodes_of(ast.Slice, value) or _SPELLS_A_VIEW.search(ast.unparse(value))
            if is_view:
                origins += _origins_of(value)
            if isinstance(value, ast.Call) and last_name(value.func) not in _GIVING_NO_VIEW:
                origins += value.args  # It may return a view of one.
            if isinstance(target, ast.Attribute):
                wholes = {one.attr for one in origins if isinstance(one, ast.Attribute)}
                variables = {one.id for one in origins if isinstance(one, ast.Name)}
                if is_view:
                    wholes |= attributes_given(variables, program) - {target.attr}
                if wholes and _is_written_in_place({target.attr, *wholes}, set(), program):
                    return ast.unparse(target)
    return None


def _values_kept(cls: ast.ClassDef) -> Iterator[tuple[ast.expr, ast.expr]]:
    """Each variable or attribute in the class with a value that it is given, or has added to it."""
    for target, value, _ in assignments(cls):
        while isinstance(target, ast.Subscript):
            target = target.value
        yield target, value
    for call in nodes_of(ast.Call, cls):
        if isinstance(call.func, ast.Attribute) and call.func.attr in _ADDING:
            yield from ((call.func.value, argument) for argument in call.args)


def _spells_a_tensor(code: ast.AST, program: Program) -> bool:
    """Whether it has a function that is known to make one, or any of a library of tensors."""
    libraries = program.names_from_libraries(_LIBRARIES_OF_TENSORS) - {"torch"}
    for name in dotted_names_called(code):
        parts = name.split(".")
        if parts[0] in libraries and parts[-1].islower():
            return True
    return bool(_MAKING_A_TENSOR.search(ast.unparse(code)))


def _may_make_a_tensor(value: ast.expr, program: Program) -> bool:
    """Whether it spells one, or has a variable or calls a function that does."""
    code: list[ast.AST] = [*with_sources([value], program)]
    called = names_called(*code) - {"__init__"}
    code += [function for function in program.functions if function.name in called]
    return any(_spells_a_tensor(one, program) for one in code)


def attribute_given_a_tensor(program: Program) -> str | None:
    """An attribute in which a dataset may keep a tensor, later or with other arguments."""
    for cls in dataset_classes(program):
        for target, value in _values_kept(cls):
            is_attribute = isinstance(target, ast.Attribute) and is_on_self(target)
            is_read = is_attribute and last_name(target) in program.read_by_workers
            if is_read and _may_make_a_tensor(value, program):
                return f"{cls.name}.{last_name(target)}"
    if any(_spells_a_tensor(value, program) for value in given_to_datasets(program)):
        return "a tensor that the dataset is given"
    return None


def _may_be_a_tensor(value: ast.expr) -> bool:
    """False for a constant, a program's options, and a variable, whose values are judged too."""
    is_plain = isinstance(value, (ast.Constant, ast.Name))
    return not is_plain and "parse_args" not in names_called(value)


def _variable_with_another_keeper(program: Program) -> str | None:
    """A variable that a dataset is given, and something else too, which may write into it."""
    variables = {value.id for value in given_to_datasets(program) if isinstance(value, ast.Name)}
    variables &= {name for name, value in values_by_name(program) if _may_be_a_tensor(value)}
    harmless = {*dir(builtins), *(cls.name for cls in dataset_classes(program))}
    for call in nodes_of(ast.Call, *program.trees):
        if last_name(call.func) not in harmless:
            # A module such as BatchNorm writes to its own buffers when it is called.
            for used in (call.func, *arguments_of(call)):
                if isinstance(used, ast.Name) and used.id in variables:
                    return used.id
    return None


def _attribute_with_another_keeper(program: Program) -> str | None:
    """An attribute that a dataset reads, and that other code gives to a call, which may keep it."""
    datasets = dataset_classes(program)
    own = {use.attr for use in nodes_of(ast.Attribute, *datasets) if is_on_self(use)}
    fields = own & program.read_by_workers
    calls = nodes_of(ast.Call, *program.trees)
    keeping = (call for call in calls if last_name(call.func) not in _KEEPING_NO_ARGUMENT)
    given = [one for call in keeping for value in arguments_of(call) for one in _origins_of(value)]
    for origin in (one for source in with_sources(given, program) for one in _origins_of(source)):
        if not isinstance(origin, ast.Attribute) or origin.attr not in fields:
            continue
        if last_name(origin.value) not in ("self", "args"):
            return ast.unparse(origin)
    return None


def _may_share_with_weights(program: Program) -> bool:
    """Whether something that the dataset holds may share its memory with a parameter."""
    uses = nodes_of(ast.Attribute, *program.trees)
    if any(use.attr in ("detach", "data") and last_name(use.value) == "weight" for use in uses):
        return True
    calls = nodes_of(ast.Call, *program.trees)
    given = [
        part for call in calls if last_name(call.func) in _MAKING_WEIGHTS for part in call.args
    ]
    attributes = (part for part in given if isinstance(part, ast.Attribute))
    return any(attribute.attr in program.read_by_workers for attribute in attributes)


def _transform_that_cannot_be_searched(program: Program) -> str | None:
    """A variable or an attribute that workers call, and that may hold a library's code."""
    own = {function.name for function in program.functions} | program.class_names
    variables = {binding.name for binding in program.bindings}
    fields = {name for name, _ in values_by_name(program)}
    uses = nodes_of(ast.Attribute, *program.trees)
    own -= {use.attr for use in uses if isinstance(use.ctx, ast.Store)}  # A namesake of a method.
    for function in nodes_of(ast.FunctionDef, *program.worker_code):
        held = variables | set(local_names(function))
        for call in nodes_of(ast.Call, function):
            is_variable = isinstance(call.func, ast.Name) and call.func.id in held
            is_attribute = isinstance(call.func, ast.Attribute) and (
                is_on_self(call.func) or (call.func.attr in fields and names_in([call.func]) & held)
            )
            is_looked_up = isinstance(call.func, (ast.Subscript, ast.Call))
            if call.args and is_looked_up:
                return ast.unparse(call.func)
            if call.args and (is_variable or is_attribute) and last_name(call.func) not in own:
                return ast.unparse(call.func)
    return None


def what_sharing_may_change(path: str, program: Program) -> str:
    """A sentence on what may differ once the tensor has moved to shared memory, or else ""."""
    calls = nodes_of(ast.Call, *program.trees)
    transforms = [call for call in calls if last_name(call.func) in _TRANSFORMS_WITH_INPLACE]
    if any(map(_changes_in_place, nodes_of(ast.AST, *program.worker_code, *transforms))):
        return f"Spawned workers share {path}, so one may overwrite what another is using."
    if transform := _transform_that_cannot_be_searched(program):
        return f"Spawned workers share {path}, which {transform} may overwrite in place."
    if any(_WITHOUT_DEFAULT_COLLATE.search(ast.unparse(tree)) for tree in program.trees):
        return (
            f"Spawned workers share {path}. Without the default collate_fn a batch may be a part "
            "of it, and a write to that reaches every process."
        )
    given = _given_to_objects(program)
    variables = names_in(given)
    attributes = program.read_by_workers | {use.attr for use in nodes_of(ast.Attribute, *given)}
    if _is_written_in_place(attributes, variables, program):
        return (
            f"Spawned workers share {path}, so a write to it reaches every "
            "process in the middle of an epoch."
        )
    if _may_share_with_weights(program):
        return f"Spawned workers share {path}, and may see it being trained."
    given_away = _variable_with_another_keeper(program) or _attribute_with_another_keeper(program)
    if given_away:
        return f"Spawned workers share {path}, and what else is given {given_away} may write to it."
    if names_called(*program.trees) & _CONJUGATING:
        return f"If {path} is a conjugate, a spawned worker gets the values that it was made from."
    if any(map(_SHARING_WITH_AN_ARRAY.fullmatch, names_called(*program.trees))):
        return f"Sending {path} moves it to shared memory, away from any NumPy array over it."
    return ""
