"""What a dataset may be given after the check has ended, or by a program that it did not run.

The check says which of the objects that it met do not survive a pickle. For the others, the source
is searched. It runs in the supervisor.
"""

import ast
import sys
from collections.abc import Iterator

from loaderdoctor.objects.source import assignments, is_main_guard
from loaderdoctor.repairing.edits.flow import (
    dataset_classes,
    given_to_datasets,
    given_to_loaders_functions,
    with_sources,
)
from loaderdoctor.repairing.edits.late_changes import changed_after_the_check, made_after_the_check
from loaderdoctor.repairing.edits.program import Program
from loaderdoctor.repairing.syntax import (
    dotted_names_called,
    last_name,
    method_names,
    names_called,
    names_imported,
    names_loaded,
    nodes_of,
)

_MAY_DIFFER = "The check did not see the result, which spawn may send otherwise than fork."
_GENERATORS = ("random", "numpy.random")
_OF_A_MODEL = {"parameters", "named_parameters", "update_parameters", "requires_grad_", "eval"}
_COPYING = ("clone", "deepcopy", "tolist", "item")
_BINDING_A_METHOD = {"MethodType", "__get__"}
_HOLDING_NUMPYS_GENERATOR = {"rvs", "check_random_state", "mtrand"}
"""SciPy's distributions and scikit-learn keep NumPy's global generator, unless given another."""
_ABOUT_FRAMES = {"is_animated", "n_frames", "ImageSequence", "seek"}
_CHOOSING_STATE = {"__new__", "__getstate__", "__setstate__", "__reduce__", "__reduce_ex__"}
KNOWN_LIBRARIES = {
    *sys.stdlib_module_names,
    *("numpy", "pandas", "scipy", "sklearn", "torch", "torchvision", "torchaudio", "PIL", "cv2"),
    *("h5py", "lmdb", "yaml", "omegaconf", "albumentations", "timm", "transformers", "tokenizers"),
}
"""Their objects pickle truly or raise, and their functions seldom give a set.

An rtree arrives empty, and networkx gives sets.
"""


def _method_of_a_global_generator(program: Program) -> str | None:
    """One such as `np.random.normal`, if it is handed on. Its pickle copies the generator."""
    called = {call.func for call in nodes_of(ast.Call, *program.trees)}
    aliases = nodes_of(ast.alias, *program.trees)
    modules = {"random", *(one.asname for one in aliases if one.name in _GENERATORS)}
    for use in nodes_of(ast.Attribute, *program.trees):
        is_method = last_name(use.value) in modules and use.attr.islower()
        if is_method and use not in called and not ast.unparse(use).startswith("torch."):
            return ast.unparse(use)
    for call in nodes_of(ast.Call, *program.trees):
        holders = set(map(last_name, call.args[:1]))
        if last_name(call.func) == "getattr" and holders & modules and call not in called:
            return ast.unparse(call)
    imports = nodes_of(ast.ImportFrom, *program.trees)
    aliases = [alias for one in imports if one.module in _GENERATORS for alias in one.names]
    methods = {alias.asname or alias.name for alias in aliases if alias.name.islower()}
    uses = (use for use in nodes_of(ast.Name, *program.trees) if use not in called)
    return next((use.id for use in uses if use.id in methods and type(use.ctx) is ast.Load), None)


def _model_among(values: list[ast.expr], program: Program) -> str | None:
    """The code of a value that is a model, or a part of one."""
    called = (call.func for call in nodes_of(ast.Call, *program.trees))
    methods = (method for method in called if isinstance(method, ast.Attribute))
    receivers = [method.value for method in methods if method.attr in _OF_A_MODEL]
    variables = (one for one in with_sources(receivers, program) if isinstance(one, ast.Name))
    models = set(map(last_name, (*receivers, *variables)))
    models.discard("self")
    for value in values:
        is_part = isinstance(value, (ast.Name, ast.Attribute)) or (
            isinstance(value, ast.Call) and last_name(value.func) not in _COPYING
        )
        if is_part and models & names_loaded(value):
            return ast.unparse(value)
    return None


def _made_under_a_condition(program: Program) -> Iterator[ast.expr]:
    """What a dataset keeps for its workers only with other options, or in another program."""
    of_callers = set(nodes_of(ast.expr, *program.callers))
    conditions = [one for one in nodes_of(ast.If, *program.trees) if not is_main_guard(one)]
    chosen = set(nodes_of(ast.expr, *conditions, *nodes_of(ast.IfExp, *program.trees)))
    for function in program.functions:
        if len(results := nodes_of(ast.Return, function)) > 1:
            chosen.update(nodes_of(ast.expr, *results))
    yield from (value for value in given_to_datasets(program) if value in chosen)
    for cls in dataset_classes(program):
        branches = nodes_of((ast.If, ast.IfExp), cls)
        called = names_called(*branches)
        methods = [method for method in nodes_of(ast.FunctionDef, cls) if method.name in called]
        conditional = set(nodes_of(ast.expr, *branches, *methods))
        for target, value, _ in assignments(cls):
            is_read = isinstance(target, ast.Attribute) and target.attr in program.read_by_workers
            if is_read and (value in conditional or value in of_callers):
                yield value
            elif is_read and isinstance(value, ast.Call):  # It may call a factory that chooses.
                yield from (one for one in with_sources([value], program) if one in chosen)


def _classes_that_may_be_chosen(optional: list[ast.expr], program: Program) -> list[ast.ClassDef]:
    """The user's classes whose objects a dataset may get with other options."""
    names = names_loaded(*optional)
    fields = [value for cls in dataset_classes(program) for _, value, _ in assignments(cls)]
    for call in (*given_to_datasets(program), *fields):
        if isinstance(call, ast.Call) and (
            isinstance(call.func, (ast.Subscript, ast.Call))
            or (isinstance(call.func, ast.Name) and call.func.id in program.variables)
        ):
            names |= program.names_used_as_values  # As in `INDEXES[name](points)`.
    return [cls for cls in program.classes if cls.name in names]


def _fields_of(classes: list[ast.ClassDef]) -> list[ast.expr]:
    pairs = ((target, value) for cls in classes for target, value, _ in assignments(cls))
    return [value for target, value in pairs if isinstance(target, ast.Attribute)]


def _object_of_an_unknown_library(optional: list[ast.expr], program: Program) -> str | None:
    """The class or function that makes one, if the check cannot have met that in the dataset."""
    of_callers = set(nodes_of(ast.expr, *program.callers))
    values = [value for value in given_to_datasets(program) if value in of_callers]
    libraries = program.names_from_libraries_but(KNOWN_LIBRARIES)
    for value in (*optional, *values):
        if isinstance(value, ast.Call) and ast.unparse(value.func).partition(".")[0] in libraries:
            return ast.unparse(value.func)
    return None


def _class_that_chooses_its_state(chosen: list[ast.ClassDef], program: Program) -> str | None:
    """The name of such a class, if it is among the `chosen` or another program may give one."""
    for cls in program.classes:
        is_given = cls in chosen or cls.name in program.given_by_callers
        if is_given and method_names(cls) & _CHOOSING_STATE:
            return cls.name
    return None


def _class_that_shares_its_dict(program: Program) -> str | None:
    """The name of a class that does as `self.__dict__ = self` does. A pickle parts the two."""
    for cls in program.classes:
        if any(last_name(target) == "__dict__" for target, _, _ in assignments(cls)):
            return cls.name
    return None


def what_unseen_objects_may_change(program: Program) -> str:
    """A sentence on an object that a spawned worker may get otherwise than a forked one, or ""."""
    if changed := changed_after_the_check(program):
        return f"Your code changes {changed} as it runs. {_MAY_DIFFER}"
    if made := made_after_the_check(program):
        return f"Your code makes another {made} once it has begun to train. {_MAY_DIFFER}"
    optional = with_sources(list(_made_under_a_condition(program)), program)
    sent = [*optional, *given_to_datasets(program), *given_to_loaders_functions(program)]
    if model := _model_among(sent, program):
        return f"Spawned workers share the model in {model}, and will see it being trained."
    chosen = _classes_that_may_be_chosen(optional, program)
    if cls := _class_that_chooses_its_state(chosen, program):
        return f"A spawned worker gets only what {cls} puts into its pickle."
    if cls := _class_that_shares_its_dict(program):
        return f"In a spawned worker, each {cls} has a __dict__ that nothing else shares."
    if maker := _object_of_an_unknown_library(optional + _fields_of(chosen), program):
        return f"A spawned worker gets only what {maker} puts into its pickle."
    if any(name.endswith("Image.open") for name in dotted_names_called(*optional)):
        return "A spawned worker gets only what an image of Pillow's puts into its pickle."
    if _ABOUT_FRAMES & program.read_by_workers and "PIL" in names_imported(*program.trees):
        return "A spawned worker gets only the current frame of an image that the dataset holds."
    if _BINDING_A_METHOD & names_called(*program.trees):
        return "Your code may give an object a method, and a spawned worker gets that of its class."
    if method := _method_of_a_global_generator(program):
        return f"A spawned worker may get {method} with a copy of its generator, and repeat draws."
    if _HOLDING_NUMPYS_GENERATOR & names_loaded(*program.trees):
        return "Spawned workers may get equal copies of NumPy's generator, and repeat draws."
    return ""
