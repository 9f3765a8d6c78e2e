"""Hooks into multiprocessing, by its private names.

Any process may use it. Each hook changes only the process that calls it, and that process's forks.
"""

import ast
import atexit
import multiprocessing
import os
import pickle
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from multiprocessing import context, process, queues, spawn, util
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any, NamedTuple

from loaderdoctor.internals.patching import replaced
from loaderdoctor.machine import PLATFORM_START_METHOD

PACKAGE_PARENT = str(Path(__file__).parents[2])
IMPORT_OURSELVES = (
    f"import sys; sys.path.insert(0, {PACKAGE_PARENT!r}); import loaderdoctor; del sys.path[0]"
)
"""Source that makes this copy of the package importable, whatever sys.path is."""

_chosen_by_user: list[str] = []


def set_default_start_method(method: str) -> None:
    """Act as if the platform's default were `method`: user code may still set its own, once."""
    default: Any = context._default_context
    default._default_context = multiprocessing.get_context(method)
    if not _chosen_by_user:
        default._actual_context = None


def default_start_method() -> str:
    """The method that would be used now. Unlike get_start_method, asking does not fix it."""
    default: Any = context._default_context
    return str((default._actual_context or default._default_context).get_start_method())


def watch_start_method() -> None:
    """Notice when user code asks for a start method, even the default one."""
    original = multiprocessing.set_start_method
    note_start_method_choice(default_start_method())

    def set_start_method(method: str | None, force: bool = False) -> None:
        original(method, force)
        _chosen_by_user[:] = [method] if method else []

    for name in ("multiprocessing", "torch.multiprocessing"):
        if name in sys.modules:
            vars(sys.modules[name])["set_start_method"] = set_start_method


def start_method_chosen_by_user() -> str | None:
    return _chosen_by_user[0] if _chosen_by_user else None


def run_exit_handlers() -> None:
    atexit._run_exitfuncs()


def restart_forkserver(preload: list[str]) -> None:
    """Stop the forkserver, so that the next worker starts a new one that imports `preload`."""
    from multiprocessing import forkserver

    vars(forkserver)["_forkserver"]._stop()
    forkserver.set_forkserver_preload(preload)


def is_starting_up() -> bool:
    """Whether this is a spawned process that is still running the main script again."""
    return bool(getattr(process.current_process(), "_inheriting", False))


def refuse_while_starting_up() -> None:
    """Raise what starting a process would, if the main script is being run again."""
    vars(spawn)["_check_not_importing_main"]()


class _Call:
    """An object whose unpickling calls a function."""

    def __init__(self, function: Callable[..., object], *arguments: object) -> None:
        self.reduced = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self.reduced


@contextmanager
def prelude_in_children(function: Callable[..., object], *arguments: object) -> Iterator[None]:
    """Have spawned and forkserver children call `function` before they load anything else.

    Where these blocks are nested, the innermost function is called first.
    """
    original = spawn.get_preparation_data

    def get_preparation_data(name: str) -> dict[str, Any]:
        data = original(name)
        import_us, *outer = data.get("loaderdoctor", [_Call(exec, IMPORT_OURSELVES, {})])
        return {**data, "loaderdoctor": [import_us, _Call(function, *arguments), *outer]}

    with replaced(spawn, "get_preparation_data", get_preparation_data):
        yield


def on_start_failure(action: Callable[[BaseException, bool], None]) -> None:
    """Call `action` with what this spawned child raises as it starts.

    It is called in a prelude. The second argument is True if running the main script again raised,
    and False if loading did. sys.excepthook would not do, as libraries that the script imports
    replace it.
    """

    def watched(function: Callable[[Any], Any], in_main_script: bool) -> Callable[[Any], Any]:
        def call(argument: Any) -> Any:
            try:
                return function(argument)
            except Exception as error:
                action(error, in_main_script)
                raise

        return call

    loading = SimpleNamespace(load=watched(pickle.load, in_main_script=False))
    vars(spawn).update(
        prepare=watched(spawn.prepare, in_main_script=True),
        reduction=SimpleNamespace(pickle=loading),
    )


def on_queue_pickling_error(recover: Callable[[Any, Exception], object]) -> None:
    """Have a queue send what `recover` returns for a message that it cannot pickle.

    It would otherwise drop the message. This runs in a worker.
    """

    def dumps(message: object) -> memoryview:
        try:
            return ForkingPickler.dumps(message)
        except Exception as error:
            return ForkingPickler.dumps(recover(message, error))

    vars(queues)["_ForkingPickler"] = SimpleNamespace(dumps=dumps, loads=ForkingPickler.loads)


class _Descriptor:
    """Stands for a descriptor that is being sent to a child, when there is no child."""

    def __init__(self, number: int) -> None:
        self.number = number

    def detach(self) -> int:
        return os.dup(self.number)


@contextmanager
def pretending_to_spawn() -> Iterator[None]:
    """Have multiprocessing believe, inside the block, that it is starting a process.

    Locks and queues agree to be pickled only while a process is being started.
    """
    launcher = SimpleNamespace(duplicate_for_child=lambda number: number, DupFd=_Descriptor)
    previous = context.get_spawning_popen()
    context.set_spawning_popen(launcher)  # type: ignore[arg-type]
    try:
        yield
    finally:
        context.set_spawning_popen(previous)


def is_process_lock(obj: object) -> bool:
    """Whether `obj` is a lock or a semaphore of multiprocessing."""
    module = sys.modules.get("multiprocessing.synchronize")
    return module is not None and issubclass(type(obj), module.SemLock)


def is_fork_only(lock: Any) -> bool:
    """Whether a lock is from the fork context, and so has no name for a fresh process to open."""
    return os.name == "posix" and lock._semlock.name is None


class MainScript(NamedTuple):
    """The script that spawned workers run again, and how much of it they should run."""

    file: str
    package: str | None
    last_line: int | None
    """The last top-level statement that workers should run; None for all of them."""


def run_only_part_of_main(script: MainScript) -> None:
    """Have this spawned child run the main script only up to `script.last_line`.

    It must be called before multiprocessing runs the main script again.
    """

    def run_main(_: str) -> None:
        tree = ast.parse(Path(script.file).read_bytes(), script.file)
        tree.body = [
            statement for statement in tree.body if statement.lineno <= (script.last_line or 0)
        ]
        module = sys.modules["__main__"] = sys.modules["__mp_main__"] = ModuleType("__mp_main__")
        vars(module).update(__file__=script.file, __package__=script.package)
        exec(compile(tree, script.file, "exec", dont_inherit=True), vars(module))

    vars(spawn).update(_fixup_main_from_path=run_main, _fixup_main_from_name=run_main)


def note_start_method_choice(method: str) -> None:
    """Take `method` for the user's choice, unless it is the platform's default.

    This is for a choice that was made before we were watching.
    """
    if method != PLATFORM_START_METHOD:
        _chosen_by_user[:] = [method]


def run_after_fork_hooks(*, of_frameworks: bool) -> None:
    """Run the hooks from register_after_fork: multiprocessing's and torch's, or else the others."""
    for (_, _, hook), obj in sorted(vars(util)["_afterfork_registry"].items()):
        package = str(getattr(hook, "__module__", None)).partition(".")[0]
        if (package in ("multiprocessing", "torch")) == of_frameworks:
            with suppress(Exception):  # multiprocessing, too, goes on after one fails.
                hook(obj)


def disown_parents_resources(*, is_in_view: bool = True) -> None:
    """Forget the parent's children, helpers and exit handlers, which a bare fork must not end.

    Outside the private view of the files, the user's hooks are not run, as one may reopen a log.
    """
    from multiprocessing import forkserver, resource_tracker

    vars(process)["_children"] = set()
    process.current_process()._config["daemon"] = False  # type: ignore[attr-defined]
    vars(util)["_finalizer_registry"].clear()
    run_after_fork_hooks(of_frameworks=True)
    for helper in (vars(forkserver)["_forkserver"], vars(resource_tracker)["_resource_tracker"]):
        helper.__init__()
    atexit._clear()
    atexit.register(vars(util)["_exit_function"])
    finalizers: Any = weakref.finalize
    finalizers._registry.clear()
    finalizers._registered_with_atexit = False
    if is_in_view:
        run_after_fork_hooks(of_frameworks=False)


def forget_joblibs_pool() -> None:
    """Have joblib start workers of its own in this fork, which cannot reach the parent's."""
    if pools := sys.modules.get("joblib.externals.loky.reusable_executor"):
        vars(pools)["_executor"] = None


def child_settings() -> dict[str, Any]:
    """A dict that reaches the processes that are made next, under every start method."""
    return vars(process.current_process())["_config"]


def on_child_exit(action: Callable[[int, int], None]) -> None:
    """Call `action` with a child's id and exit code, whenever multiprocessing finds it ended.

    A child that its parent has terminated, as it does with persistent workers at exit, is left out.
    """

    def noting(terminate: Callable[[Any], None]) -> Callable[[Any], None]:
        def call(child: Any) -> None:
            if child.poll() is None:
                terminated.add(child)
            terminate(child)

        return call

    def watched(poll: Callable[..., int | None]) -> Callable[..., int | None]:
        def call(child: Any, *arguments: Any, **keywords: Any) -> int | None:
            code = poll(child, *arguments, **keywords)
            if code is not None and child not in terminated:
                action(child.pid, code)
            return code

        return call

    terminated: weakref.WeakSet[Any] = weakref.WeakSet()
    for name in ("popen_spawn_win32",) if os.name == "nt" else ("popen_fork", "popen_forkserver"):
        launcher = import_module(f"multiprocessing.{name}").Popen
        launcher.poll = watched(launcher.poll)
        launcher.terminate = noting(launcher.terminate)


def on_target_end(action: Callable[[], None]) -> None:
    """In a child, call `action` once its target has returned or raised, as it begins to exit."""
    threading._register_atexit(action)  # type: ignore[attr-defined]  # It precedes atexit's.


def on_queue_error(action: Callable[[Exception], None]) -> None:
    """Call `action` with the error when a queue fails to send. The queue goes on as it would."""
    original = vars(queues.Queue)["_on_queue_feeder_error"].__func__

    def report(error: Exception, message: object) -> None:
        action(error)
        original(error, message)

    queues.Queue._on_queue_feeder_error = staticmethod(report)  # type: ignore[attr-defined]
