"""The `except` clauses that go on in another way when a process cannot start.

A repair that lets it start would take that way from the program. It runs in the supervisor.
"""

import ast
from collections.abc import Iterator

from loaderdoctor.repairing.edits.flow import values_by_name
from loaderdoctor.repairing.edits.program import Program
from loaderdoctor.repairing.syntax import last_name, names_called, names_in, names_loaded, nodes_of

_ERRORS_OF_A_START = {
    *("BaseException", "Exception", "TypeError", "AttributeError", "RuntimeError"),
    *("PicklingError", "PickleError"),
}
STARTING_A_PROCESS = ("Process", "spawn", "start_processes", "Pool", "ProcessPoolExecutor")
_STARTING_WORKERS_TOO = {*STARTING_A_PROCESS, "iter", "start", "fit"}


def _attributes_set(code: ast.AST) -> set[str]:
    return {use.attr for use in nodes_of(ast.Attribute, code) if isinstance(use.ctx, ast.Store)}


def _always_ends(handler: ast.ExceptHandler) -> bool:
    last = handler.body[-1]
    ends = isinstance(last, ast.Raise) or (
        isinstance(last, ast.Expr) and "exit" in names_called(last)
    )
    return ends and not nodes_of((ast.Return, ast.Continue, ast.Break), handler)


def _is_last_of_all(statement: ast.Try, program: Program) -> bool:
    """Whether nothing follows it in its function or its main guard."""
    places: list[ast.If | ast.FunctionDef] = [*program.main_guards, *program.functions]
    return any(place.body[-1] is statement for place in places)


def _may_catch_a_failed_start(
    handler: ast.ExceptHandler, statement: ast.Try, program: Program
) -> bool:
    """Whether it catches an error of pickling, and the program may then do more than report it."""
    if handler.type and not names_loaded(handler.type) & _ERRORS_OF_A_START:
        return False
    calls_own_code = names_called(handler) & {function.name for function in program.functions}
    does_more = calls_own_code or nodes_of((ast.Return, ast.Pass, ast.Assign), *handler.body)
    goes_on = bool(does_more) or not _is_last_of_all(statement, program)
    return goes_on and not _always_ends(handler)


def _names_of_loaders(makers: set[str], program: Program) -> set[str]:
    """The variables, attributes and parameters that may be given a loader."""
    values = list(values_by_name(program))
    loaders = {name for name, value in values if names_called(value) & makers}
    while others := {name for name, value in values if last_name(value) in loaders} - loaders:
        loaders |= others
    return loaders


def _may_start_a_process(
    statement: ast.Try, makers: set[str], loaders: set[str], program: Program
) -> bool:
    """Whether its body, or a function that this calls, may start one or go through a loader."""
    code = program.with_functions_called(statement.body)
    callees = (call.func for call in nodes_of(ast.Call, *statement.body))
    variables = (callee for callee in callees if isinstance(callee, ast.Name))
    binders = (binder for one in variables for binder in program.scopes.binders_of(one))
    if any(isinstance(binder, ast.arg) for binder in binders):  # As in a decorator that retries.
        return True
    return bool(
        names_called(*code) & (makers | _STARTING_WORKERS_TOO) or names_loaded(*code) & loaders
    )


def _suppressions_as_tries(program: Program) -> Iterator[ast.Try]:
    """Each block under contextlib.suppress, as the `try` statement that it stands for."""
    for block in nodes_of(ast.With, *program.trees):
        for call in nodes_of(ast.Call, *block.items):
            if last_name(call.func) == "suppress":
                handler = ast.ExceptHandler(ast.Tuple(call.args, ast.Load()), None, [ast.Pass()])
                yield ast.Try(block.body, [handler], [], [])


def falls_back_on_an_error(program: Program) -> bool:
    """Whether the code may go on in another way if its workers cannot start."""
    makers = {one.name for one in program.functions if "DataLoader" in names_called(one)}
    makers.add("DataLoader")
    loaders = _names_of_loaders(makers, program)
    for statement in (*nodes_of(ast.Try, *program.trees), *_suppressions_as_tries(program)):
        for handler in statement.handlers:
            changed = " ".join(names_in([handler], ast.Store) | _attributes_set(handler))
            if "workers" in changed or names_called(handler) & makers:
                return True
            may_catch = _may_catch_a_failed_start(handler, statement, program)
            if may_catch and _may_start_a_process(statement, makers, loaders, program):
                return True
    return False
