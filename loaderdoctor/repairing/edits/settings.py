"""The settings of libraries and of the environment that a program makes as it runs.

A forked worker has them, and a spawned one may not. It runs in the supervisor.
"""

import ast
import builtins
import re
import sys
from collections.abc import Iterator
from itertools import dropwhile

from loaderdoctor.objects.source import assignments
from loaderdoctor.repairing.edits.flow import with_sources
from loaderdoctor.repairing.edits.program import Program
from loaderdoctor.repairing.syntax import (
    last_name,
    local_names,
    names_called,
    names_imported,
    names_in,
    names_loaded,
    nodes_of,
    statements_at_import,
)

_READING_ENVIRON = {"environ", "getenv", "expandvars"}
_CHANGING_ENVIRON = ("update", "setdefault", "pop", "clear")
_SETTING_ENVIRON = re.compile(r"environ(\[.*\] \+?=|\.(update|setdefault)\(| \|=)|putenv\(")
_VARIABLE_FOR_NO_DATA = re.compile(
    r"(CUDA|CUBLAS|CUDNN|NCCL|GLOO|MASTER|WANDB|MLFLOW|COMET|TOKENIZERS|PYTORCH|TORCH|TF|KMP)_\w+"
    r"|\w*(RANK|WORLD_SIZE|_THREADS|SEED)"
)
"""Those of training, trackers and speed. A library may read any other for a sample."""
_READ_AS_PYTHON_STARTS = re.compile(
    r"TZ|LANG|LC_\w+|PYTHON(UTF8|IOENCODING|OPTIMIZE|PATH|WARNINGS)"
)
"""Set even at the top of a script, one comes too late for it and its forks, but not for spawn."""
_CHANGING_A_LIST = ("remove", "pop", "append", "extend", "insert", "clear")
_CHANGING_A_TABLE = ("update", "setdefault")
_READING_ARGUMENTS = {"argv", "parse_args", "parse_known_args"}
_SETTER = re.compile(r"set(_|[A-Z]|err|locale|recursion)|register_|add_[a-z]|use_|(en|dis)able_")
_GETTING_SETTINGS = re.compile(r"get_?(context|config|options|settings)$", re.IGNORECASE)
_ACTIONS_THAT_RAISE_NOTHING = ("ignore", "default", "always", "module", "once")
_LOOPS = (ast.For, ast.comprehension)
_SETTING_NO_DATA = re.compile(
    r"seed|thread|device|verbos|level|logging|progress|grad|determin|trace|rng",
    re.IGNORECASE,
)
_SEEDS_THAT_FORKS_KEEP = re.compile(r"(setRNGSeed|set_determinism|\b(imgaug|ia)\.seed)$")
"""PyTorch seeds its own generator in each worker, and Python's and NumPy's, but not these."""
_SETTING_ONLY_BY_SETTERS = {
    *("torch", "nn", "dist", "np", "numpy", "os", "shutil", "random", "time", "warnings", "gc")
}
"""Modules with many functions that are called for other effects."""
_SETTING_FOR_A_BLOCK = {
    *("autocast", "errstate", "device", "option_context", "config_context", "safe_globals")
}
_SETTING_NOTHING = re.compile(
    "grad|inference_mode|profil|record_function|stream|tqdm|trange|progress|timer|catch_warnings"
    "|open|file$|temporary|connect|closing|writer|pool|executor"
    "|nullcontext|stack|suppress|lock$|run$|init",
    re.IGNORECASE,
)
"""The context managers of libraries that are known to leave a worker's samples alone."""
_ACTING_OUTSIDE = re.compile(
    "save|write|extract|dump|show|print|echo|close|destroy|wait|sleep|^(get|run$|call$)"
    "|^(rectangle|circle|line|polylines|ellipse|putText|fill(Convex)?Poly|draw[A-Z]\\w+)$",
    re.IGNORECASE,
)
_NOT_ABOUT_DATA = {
    *("backends", "cudnn", "cuda", "_dynamo", "_inductor", "autograd", "multiprocessing"),
    *("wandb", "mlflow", "logger", "logging"),
}
"""Modules whose settings are those of training or of logging."""
_FOR_PLOTS = {"plt", "sns", "rcParams"}
_DRAWING = {*_FOR_PLOTS, "matplotlib", "Figure"}
_HARMLESS_IN_PYTHON = re.compile(
    r"sys\.(std(in|out|err)|excepthook|exit|argv|path)\b|\w*builtin\w*\.print"
)
"""sys.argv, sys.path and the output have searches of their own."""


def _is_setting(node: ast.AST) -> bool:
    """Whether the assignment to an attribute, or the call, may change what a library does."""
    if isinstance(node, ast.Attribute):
        return isinstance(node.ctx, ast.Store)
    assert isinstance(node, ast.Call)
    name = last_name(node.func)
    if _SEEDS_THAT_FORKS_KEEP.search(ast.unparse(node.func)):
        return True
    if name in _CHANGING_A_TABLE and "environ" not in ast.unparse(node.func):
        return True  # It may be a table such as default_collate_fn_map.
    if name in ("simplefilter", "filterwarnings"):
        actions = [*node.args[:1], *(one.value for one in node.keywords if one.arg == "action")]
        return not all(
            getattr(one, "value", None) in _ACTIONS_THAT_RAISE_NOTHING for one in actions
        )
    return bool(_SETTER.match(name)) and not _SETTING_NO_DATA.search(name)


def _imported_beside_what_workers_read(program: Program) -> set[str]:
    """The names that `from` takes out of a module from which workers use something too."""
    imports = nodes_of(ast.ImportFrom, *program.trees)
    used = {one.module for one in imports if program.read_by_workers & set(local_names(one))}
    used -= _SETTING_ONLY_BY_SETTERS
    return {name for one in imports if one.module in used for name in local_names(one)}


def _may_be_called_for_a_setting(call: ast.Call, of_workers: set[str]) -> bool:
    """Whether a call whose result is dropped may change a library that workers use.

    `of_workers` has the names under which the code knows those libraries, or parts of them.
    """
    library = ast.unparse(call.func).partition(".")[0]
    name = last_name(call.func)
    # Any library may use one of Python's modules, as urllib uses socket.
    is_pythons = library in sys.stdlib_module_names and not nodes_of(ast.Call, call.func)
    if library in _SETTING_ONLY_BY_SETTERS or not (is_pythons or library in of_workers):
        return False
    return not (_SETTING_NO_DATA.search(name) or _ACTING_OUTSIDE.search(name))


def _settings_kept_in_variables(program: Program) -> Iterator[ast.expr]:
    """Calls such as `getcontext()`, whose result is kept in a variable and then changed."""
    uses = nodes_of(ast.Attribute, *program.code_run_after_import)
    changed = {ast.unparse(use.value) for use in uses if isinstance(use.ctx, ast.Store)}
    for tree in program.trees:
        for target, value, _ in assignments(tree):
            is_getter = isinstance(value, ast.Call) and _GETTING_SETTINGS.match(
                last_name(value.func)
            )
            if is_getter and ast.unparse(target) in changed:
                yield value


def _blocks_entered_otherwise(program: Program) -> Iterator[ast.expr]:
    """Calls such as `autocast()` that are kept or handed on, and so may be entered anywhere."""
    for name in sorted(_SETTING_FOR_A_BLOCK - {"device"}):
        for call, _ in program.calls_by_name[name]:
            if not isinstance(program.scopes.parents[call], (ast.withitem, ast.FunctionDef)):
                yield call


def _variables_for_parts_of(libraries: set[str], program: Program) -> set[str]:
    """Those such as `loader` in `loader = yaml.SafeLoader`, and the classes derived from one."""
    pairs = [
        (last_name(target), value)
        for tree in program.trees
        for target, value, _ in assignments(tree)
        if isinstance(target, ast.Name)
    ]
    pairs += [(cls.name, base) for cls in program.classes for base in cls.bases]
    dotted = ((name, ast.unparse(value)) for name, value in pairs if not nodes_of(ast.Call, value))
    return {name for name, value in dotted if value.partition(".")[0] in libraries}


def library_settings(program: Program) -> Iterator[str]:
    """The settings of libraries that the code makes after import, and that may decide a sample."""
    aliases = nodes_of(ast.alias, *program.trees)
    libraries = {name for alias in aliases for name in local_names(alias)} - program.holder_names
    libraries |= program.names_from_libraries_but(set())  # A file of the user's may be torch.py.
    if any(alias.name == "*" for alias in aliases):  # It gives the names that nothing else binds.
        bound = {name for tree in program.trees for name in local_names(tree)}
        libraries |= names_in(program.trees) - bound - set(dir(builtins))
    libraries -= {function.name for function in program.functions}
    nodes = nodes_of((ast.Attribute, ast.Call), *program.code_run_after_import)
    settings: list[ast.expr] = [node for node in nodes if _is_setting(node)]
    of_workers = program.read_by_workers | _imported_beside_what_workers_read(program)
    read_libraries = (libraries & of_workers) - _SETTING_ONLY_BY_SETTERS - program.class_names
    parts_of_libraries = _variables_for_parts_of(read_libraries, program)
    of_workers |= parts_of_libraries
    libraries |= parts_of_libraries
    for statement in nodes_of(ast.Expr, *program.code_run_after_import):
        call = statement.value
        if isinstance(call, ast.Call) and _may_be_called_for_a_setting(call, of_workers):
            settings.append(call)
    searched_elsewhere = {"environ", *(binding.name for binding in program.bindings)}
    for item in nodes_of(ast.Subscript, *program.code_run_after_import):
        if isinstance(item.ctx, ast.Store) and last_name(item.value) not in searched_elsewhere:
            settings.append(item.value)
    with_loops = {"fit", *(one.name for one in program.functions if nodes_of(_LOOPS, one))}
    for block in nodes_of(ast.With, *program.code_run_after_import):
        # A worker that is forked there stays inside the block.
        has_loop = nodes_of(ast.For, block) or names_called(block) & with_loops
        if has_loop or "loader" in ast.unparse(block).lower():
            contexts = with_sources([item.context_expr for item in block.items], program)
            calls = nodes_of(ast.Call, *contexts)
            settings += [call for call in calls if last_name(call.func) in _SETTING_FOR_A_BLOCK]
            made = (context for context in contexts if isinstance(context, ast.Call))
            settings += [call for call in made if not _SETTING_NOTHING.search(last_name(call.func))]
    for function in program.functions:
        if function.name in with_loops and function.name != "forward":
            calls = nodes_of(ast.Call, *function.decorator_list)
            settings += [call for call in calls if last_name(call.func) in _SETTING_FOR_A_BLOCK]
    settings += _settings_kept_in_variables(program)
    settings += _blocks_entered_otherwise(program)
    calls = nodes_of(ast.Call, *program.code_run_after_import)
    settings += [call.args[0] for call in calls if last_name(call.func) == "setattr" and call.args]
    if any("empty" in name for name in program.read_by_workers):  # torch then fills such a tensor.
        settings += [call for call in calls if "deterministic" in last_name(call.func)]
    not_about_data = _NOT_ABOUT_DATA | {
        alias.asname for alias in aliases if alias.name.endswith("multiprocessing")
    }
    if not program.read_by_workers & _DRAWING:
        not_about_data |= _FOR_PLOTS
    for node in settings:
        setting = ast.unparse(node.func if isinstance(node, ast.Call) else node)
        parts = re.split(r"[.(\[]", setting)  # As in `getcontext().rounding`.
        # An object such as Accelerate's has an `autocast` too.
        is_of_a_library = parts[0] in libraries or parts[-1] == "autocast"
        is_harmless = not_about_data.intersection(parts) or _HARMLESS_IN_PYTHON.match(setting)
        if is_of_a_library and (not is_harmless or parts[-1] == "set_sharing_strategy"):
            yield f"{setting}()" if isinstance(node, ast.Call) else setting


def _words_in(code: list[ast.AST]) -> set[str]:
    """The words in the code's strings, one of which may name a variable of the environment."""
    texts = (one.value for one in nodes_of(ast.Constant, *code) if isinstance(one.value, str))
    return {word for text in texts for word in re.findall(r"\b[^\W\d]\w*", text)}


def _loads_dotenv_late(tree: ast.Module, at_import: list[ast.AST]) -> bool:
    """Whether the file may load .env after some of `at_import` has read the environment."""
    if "load_dotenv" not in names_called(tree):
        return False
    top_level = list(statements_at_import(tree))
    if "load_dotenv" not in names_called(*top_level):
        return True
    elsewhere = [one for one in at_import if one not in top_level]
    return bool(names_loaded(*elsewhere) & _READING_ENVIRON)


def _set_after_an_import_read_it(program: Program) -> Iterator[str]:
    """The variables that a module may have read unset, and that a spawned worker finds set."""
    at_import = [one for one in program.worker_code if one in program.import_code]
    if any(_loads_dotenv_late(tree, at_import) for tree in program.trees):
        yield "the variables of .env"
    read = _words_in(at_import)
    for tree in program.trees:
        for statement in statements_at_import(tree):
            if _SETTING_ENVIRON.search(ast.unparse(statement)):
                yield from _words_in([statement]) & read
                if (
                    "update" in names_called(statement)
                    and names_loaded(*at_import) & _READING_ENVIRON
                ):
                    yield "os.environ"


def _reads_a_computed_variable(code: list[ast.AST]) -> bool:
    """Whether the code reads a variable of the environment whose name it does not spell out."""
    names = [
        item.slice for item in nodes_of(ast.Subscript, *code) if last_name(item.value) == "environ"
    ]
    for call in nodes_of(ast.Call, *code):
        if ast.unparse(call.func).endswith(("getenv", "environ.get", "expandvars")):
            names += call.args[:1]
    return not all(isinstance(name, ast.Constant) for name in names)


def _set_too_late_for_forks(program: Program) -> Iterator[str]:
    """The variables that Python reads as it starts, if the code may set them in any way."""
    for statement in nodes_of((ast.Assign, ast.AugAssign, ast.Expr), *program.trees):
        if _SETTING_ENVIRON.search(ast.unparse(statement)):
            keywords = {str(keyword.arg) for keyword in nodes_of(ast.keyword, statement)}
            names = filter(_READ_AS_PYTHON_STARTS.fullmatch, _words_in([statement]) | keywords)
            yield from (f"os.environ[{name!r}]" for name in names)


def environment_set(program: Program) -> Iterator[str]:
    """The variables of the environment that the code sets, and that workers may read.

    The forkserver keeps those that it was started with. A library may read one too, such as TZ.
    """
    code = program.code_run_after_import
    workers_read_some = bool(program.read_by_workers & _READING_ENVIRON)
    words_of_workers = _words_in(program.worker_code)
    workers_read_any = _reads_a_computed_variable(program.worker_code)
    for item in nodes_of(ast.Subscript, *code):
        if last_name(item.value) != "environ" or isinstance(item.ctx, ast.Load):
            continue
        name = str(item.slice.value) if isinstance(item.slice, ast.Constant) else ""
        is_read_by_workers = workers_read_some and (workers_read_any or name in words_of_workers)
        if is_read_by_workers or not _VARIABLE_FOR_NO_DATA.fullmatch(name):
            yield ast.unparse(item)
    yield from _set_too_late_for_forks(program)
    for method in nodes_of(ast.Attribute, *code):
        changes = last_name(method.value) == "environ" and method.attr in _CHANGING_ENVIRON
        if changes and (workers_read_some or method.attr == "update"):
            yield ast.unparse(method.value)
    if workers_read_some:
        yield from (word for word in words_of_workers if word.startswith("PL_"))  # By Lightning.
        yield from _set_after_an_import_read_it(program)


def _changes_arguments(node: ast.Attribute | ast.Subscript) -> bool:
    """Whether the node sets sys.argv or an item of it, or is a method that changes it."""
    if isinstance(node.ctx, ast.Load):
        return last_name(node.value) == "argv" and last_name(node) in _CHANGING_A_LIST
    return "argv" in (last_name(node), last_name(node.value))


def changed_list_of_sys(program: Program) -> str | None:
    """sys.argv or sys.path, if the code changes it so that a later import may differ."""
    nodes = nodes_of((ast.Attribute, ast.Subscript), *program.trees)
    if program.read_by_workers & _READING_ARGUMENTS and any(map(_changes_arguments, nodes)):
        return "sys.argv"
    late: list[ast.AST] = [*program.code_run_after_import]
    for tree in program.trees:  # A worker has the changed path from its first import.
        top_level = list(statements_at_import(tree))
        late += dropwhile(lambda one: not names_imported(one) & program.module_names, top_level)
    calls = nodes_of(ast.Call, *late)
    if any(ast.unparse(call.func) == "sys.path.insert" for call in calls):
        return "sys.path"
    return None
