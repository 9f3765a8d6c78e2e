"""Whether code gives the same result when a spawned worker runs it again.

Too many functions read a file, the time or chance for a list of them to be whole. So a library's
function passes only if it is known to compute from its arguments. It runs in the supervisor.
"""

import ast
import builtins
import math
import re

from loaderdoctor.repairing.edits.program import Program
from loaderdoctor.repairing.syntax import names_called, names_loaded, nodes_of

_NOT_REPEATABLE = re.compile(
    r"open|load|read|from_?(pretrained|file|txt)|^File$|glob$|listdir|scandir|iterdir|walk|exists|is_?file"
    r"|time|now|today|rand|rng|shuffle|permut|uuid|temp|getpid|cwd|^set$|^hash$|^id$|^input$"
    # Layers start from random weights.
    r"|^linear$|^conv(transpose)?\dd$|^embedding|^(lstm|gru|rnn)|attention$|model$|net\d*$",
    re.IGNORECASE,
)
_RANDOM_TRANSFORM = re.compile(r"Random(?!State)[A-Z]\w+|RandAugment")
"""One of torchvision's draws only when it is called."""
_SEEDING_AS_THEY_MAKE_A_TRANSFORM = ("albumentations", "imgaug", "monai")
_COMPUTING = {
    *(name for kind in (builtins, math, str, list, dict) for name in dir(kind)),
    *("array", "asarray", "tensor", "as_tensor", "from_numpy", "zeros", "ones", "full", "eye"),
    *("arange", "linspace", "meshgrid", "stack", "cat", "concatenate", "outer", "mean", "dtype"),
    *("view", "reshape", "unsqueeze", "transpose", "permute", "astype", "to", "tolist", "device"),
    *("float16", "float32", "float64", "uint8", "int32", "int64", "finfo", "iinfo", "deg2rad"),
    *("dirname", "basename", "abspath", "realpath", "resolve", "absolute", "expanduser"),
    *("joinpath", "with_name", "with_suffix", "splitext", "normpath", "getenv", "escape"),
    *("namedtuple", "defaultdict", "partial", "product", "chain", "field", "auto", "getLogger"),
    *("lru_cache", "cache", "wraps", "dataclass"),
    *("add_argument", "parse_args", "parse_known_args", "category", "normalize"),
}
ASKING_FOR_GPUS = {"is_available", "device_count"}
_FOLLOWING_LINKS = {"realpath", "resolve"}
_ADDING_THE_FOLDER = {"abspath", "absolute"}


def _may_hide_gpus(program: Program) -> bool:
    """Whether the program names a variable such as CUDA_VISIBLE_DEVICES, which workers inherit."""
    return any("VISIBLE_DEVICES" in ast.unparse(tree) for tree in program.trees)


def _calls_that_fill(code: list[ast.AST], program: Program) -> list[ast.AST]:
    """The top-level statements such as `parser.add_argument(...)`, on a variable of the code."""
    variables = names_loaded(*code) & {binding.name for binding in program.bindings}
    found: list[ast.AST] = []
    for statement in nodes_of(ast.Expr, *program.import_code):
        method = getattr(statement.value, "func", None)
        may_fill = isinstance(method, ast.Attribute) and method.attr != "mkdir"
        if method and may_fill and names_loaded(method) & variables:
            found.append(statement)
    return found


def is_repeatable(code: list[ast.AST], program: Program) -> bool:
    """Whether the code, with all of the user's that it names, calls only what is repeatable."""
    code = program.with_what_it_uses(code)
    code = program.with_what_it_uses([*code, *_calls_that_fill(code, program)])
    loaded, called = names_loaded(*code), names_called(*code)
    if called & _FOLLOWING_LINKS and "__file__" not in loaded:  # One such as `latest` may move.
        return False
    depends_on_folder = called & _ADDING_THE_FOLDER and "__file__" not in loaded
    if depends_on_folder and names_loaded(*program.trees) & {"chdir", "hydra"}:
        return False
    if not program.names_from_libraries(_SEEDING_AS_THEY_MAKE_A_TRANSFORM):
        called = {name for name in called if not _RANDOM_TRANSFORM.fullmatch(name)}
    if "random" in loaded or any(map(_NOT_REPEATABLE.search, called)):
        return False
    own = {function.name for function in program.functions} | program.class_names
    others = called - own - _COMPUTING
    if others & ASKING_FOR_GPUS and not _may_hide_gpus(program):
        others -= ASKING_FOR_GPUS
    return all(name[:1].isupper() for name in others)  # A class, such as one of transforms.
