"""What workers ask of their process, such as a rank, a hash or the identity of an object.

A forked worker gets the main process's answer, and a spawned one its own. It runs in the
supervisor.
"""

import ast
import re

from loaderdoctor.repairing.edits.flow import dataset_classes, given_to_datasets, values_by_name
from loaderdoctor.repairing.edits.program import Program
from loaderdoctor.repairing.syntax import (
    last_name,
    names_called,
    names_in,
    names_loaded,
    nodes_of,
)

_ASKING_FOR_RANKS = {"is_initialized", "get_rank", "get_world_size"}
_ABOUT_RANKS = re.compile("(^|_)rank|world|by_node|distrib|main_process|(Partial|Accelerator)State")
_WITH_STATE_IN_A_LIBRARY = re.compile(
    r"isEnabledFor|getEffectiveLevel|linecache|getline|is_(grad|inference|autocast|anomaly)\w*"
    r"|get_current_\w+|active_run|wandb|mlflow|comet_ml|neptune|clearml"
)
_LOGGING_A_MESSAGE = ("debug", "info", "warn", "warning", "error", "exception", "critical", "log")
_READING_OPENCVS_GENERATOR = re.compile(r"\bcv2?\.rand\w+")
_GIVING_COLUMNS = re.compile("unique|value_counts|read_(csv|table|excel|parquet|json|feather|sql)")


def _value_known_by_identity(program: Program) -> str | None:
    """A global, field or constant that workers compare with `is`. A pickle brings another."""
    enum_members = names_in(program.enums, ast.Store)
    singular = {binding.name for binding in program.bindings} - enum_members | {"nan"}
    # The dtypes of torch are sent by name.
    of_libraries = program.names_from_libraries_but({"torch"})
    for comparison in nodes_of(ast.Compare, *program.worker_code):
        if not isinstance(comparison.ops[0], (ast.Is, ast.IsNot)):
            continue
        other = ast.unparse(comparison.comparators[0])
        name = other.rpartition(".")[2]
        is_global = name in singular
        is_literal = isinstance(comparison.comparators[0], ast.Constant)
        is_imported = other.partition(".")[0] in of_libraries and name.islower()
        is_field = other.startswith("self.")  # A pickle keeps no number's identity.
        is_singleton = other in ("None", "True", "False", "...")
        if is_global or is_imported or is_field or (is_literal and not is_singleton):
            return other
    return None


def _looks_up_in_a_field(program: Program) -> bool:
    """Whether workers ask an attribute for a value with `get` or `in`, which hide a miss."""
    holders = [
        use.value for use in nodes_of(ast.Attribute, *program.worker_code) if use.attr == "get"
    ]
    for comparison in nodes_of(ast.Compare, *program.worker_code):
        if isinstance(comparison.ops[0], (ast.In, ast.NotIn)):
            holders.append(comparison.comparators[0])
    return any(ast.unparse(holder).startswith("self.") for holder in holders)


def _may_look_up_nan(program: Program) -> bool:
    """Whether workers have a container with NaN, in which only that very object is found.

    One that is made from a table's column has one if another file has a gap.
    """
    given = given_to_datasets(program)
    makers = names_called(*dataset_classes(program), *given)
    asks = "get" in names_called(*program.worker_code) or nodes_of(ast.In, *program.worker_code)
    if "unique" in makers and asks:
        return True
    if any(map(_GIVING_COLUMNS.fullmatch, makers)) and _looks_up_in_a_field(program):
        return True
    code = [*program.worker_code, *dataset_classes(program), *given]
    containers = nodes_of((ast.Tuple, ast.List, ast.Set, ast.Dict), *code)
    members = (member for container in containers for member in ast.iter_child_nodes(container))
    return any(last_name(member) == "nan" for member in members)


def _may_ask_for_ranks(program: Program) -> bool:
    """Whether workers may ask torch.distributed, themselves or through a library."""
    if program.read_by_workers & _ASKING_FOR_RANKS:
        return True
    own = {function.name for function in program.functions}
    if any(map(_ABOUT_RANKS.search, names_called(*program.worker_code) - own)):
        return True
    return "split_by_node" in names_loaded(*program.trees)  # It is handed to a pipeline.


def _asked_of_a_logger(program: Program) -> list[str]:
    """What workers use of a logger, apart from logging. It is sent by name, without its level."""
    loggers = {
        name for name, value in values_by_name(program) if "getLogger" in names_called(value)
    }
    return [
        ast.unparse(use)
        for use in nodes_of(ast.Attribute, *program.worker_code)
        if last_name(use.value) in loggers or last_name(use.value).startswith("getLogger(")
        if use.attr not in _LOGGING_A_MESSAGE
    ]


def what_a_new_process_may_answer(program: Program) -> str:
    """A sentence on something that a spawned worker gets another answer to, or else ""."""
    if _may_ask_for_ranks(program):
        return "A spawned worker has no process group, and may act as if it were the only rank."
    stateful = [*filter(_WITH_STATE_IN_A_LIBRARY.fullmatch, program.read_by_workers)]
    if stateful := stateful or _asked_of_a_logger(program):
        return f"A spawned worker lacks what {min(stateful)} has kept in the main process."
    if names := _READING_OPENCVS_GENERATOR.findall(" ".join(map(ast.unparse, program.worker_code))):
        return f"Each spawned worker starts {names[0]} from the same state, and repeats its draws."
    not_for_dicts = [one for one in program.worker_code if getattr(one, "name", "") != "__hash__"]
    called = names_called(*not_for_dicts) | (names_in(not_for_dicts) - program.variables)
    if "hash" in called:
        return "Each spawned worker has another `hash` of a string than the main process."
    if "id" in called:
        return "In a spawned worker, each object has another `id` than in the main process."
    if compared := _value_known_by_identity(program):
        return f"In a spawned worker, `is {compared}` is false for a value that was sent to it."
    if _may_look_up_nan(program):
        return "A spawned worker will not find a NaN that was sent to it in a list or a dict."
    return ""
