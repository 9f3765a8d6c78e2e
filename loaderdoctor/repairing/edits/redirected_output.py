"""Where a program sends what its workers print or log, once it has been imported.

A forked worker inherits that, and a spawned one does not. It runs in the supervisor.
"""

import ast
import re
from collections.abc import Iterator

from loaderdoctor.objects.source import assignments
from loaderdoctor.repairing.edits.program import Program
from loaderdoctor.repairing.syntax import arguments_of, dotted_names_called, last_name, nodes_of

_PRINTING = re.compile(r"print|echo|warn|(std(out|err)|tqdm)\.write")
_LOGGING = re.compile(
    r"((\b|_)log|logger|logging|getLogger\(.*\))\.(debug|info|warn\w*|error|exception|critical|log)$",
    re.IGNORECASE,
)
_LEVELS = ("debug", "warning", "error", "exception", "critical", "success")
"""`info` is also what libraries call the header of a sound file."""
_REDIRECTING = re.compile(r"(redirect_std(out|err)|dup2|captureWarnings)$")
_DESTINATIONS = ("sys.stdout", "sys.stderr", "warnings.showwarning")
_ABOUT_WARNINGS = re.compile("stderr|warning|dup2", re.IGNORECASE)
_WRITING_MODE = re.compile(r"[wax][bt+]*")
_SAME_STREAM = re.compile(r"sys\.std(out|err)\.(fileno|buffer)")
"""One is opened again for another encoding or buffer."""


def _prints_elsewhere(code: ast.AST) -> bool:
    """Whether it replaces `print`, and may do more than silence the other ranks or add the time."""
    text = ast.unparse(code)
    return bool(re.search(r"builtin\w*\.print =", text) and re.search(r"file=|write|logg", text))


def _redirections(program: Program) -> Iterator[str]:
    """The names of what sends printed text elsewhere."""
    for code in program.code_run_after_import:
        if _prints_elsewhere(code):
            yield "your own print"
        for target, value, _ in assignments(code):
            if ast.unparse(target) in _DESTINATIONS and not _SAME_STREAM.search(ast.unparse(value)):
                yield ast.unparse(target)
    yield from filter(_REDIRECTING.search, dotted_names_called(*program.code_run_after_import))


def _logs(call: ast.Call) -> bool:
    """Whether it is a logger's method, by its spelling or by the text that it is given."""
    if _LOGGING.search(ast.unparse(call.func)):
        return True
    has_text = any(map(_is_text, nodes_of(ast.Constant, *call.args[:1])))
    return last_name(call.func) in _LEVELS or (last_name(call.func) == "info" and has_text)


def _is_text(constant: ast.Constant) -> bool:
    return isinstance(constant.value, str) and " " in constant.value


def _leaves_a_file_open(program: Program) -> bool:
    """Whether a worker may open one to write, outside a `with` statement."""
    for call in nodes_of(ast.Call, *program.worker_code):
        modes = (str(one.value) for one in arguments_of(call) if isinstance(one, ast.Constant))
        writes = last_name(call.func) == "open" and any(map(_WRITING_MODE.fullmatch, modes))
        if writes and not isinstance(program.scopes.parents[call], ast.withitem):
            return True
    return False


def what_messages_may_miss(program: Program) -> str:
    """A sentence on the messages of workers, if they may go elsewhere under spawn, or else "".

    Any library may set up logging, as Hydra does, so no search can rule that out.
    """
    of_workers = dotted_names_called(*program.worker_code)
    if call := next(filter(_logs, nodes_of(ast.Call, *program.worker_code)), None):
        method = ast.unparse(call.func)
        return f"A spawned worker sets up logging anew, so {method} may not reach your log."
    prints = any(map(_PRINTING.search, [*of_workers, *program.outside_functions_handed_on]))
    for redirection in _redirections(program):
        if prints or _ABOUT_WARNINGS.search(redirection):  # A library may warn in any worker.
            return f"A spawned worker misses {redirection}, so its messages may not reach your log."
    if _leaves_a_file_open(program):
        return "A spawned worker flushes the files that it leaves open, and a forked one does not."
    return ""
