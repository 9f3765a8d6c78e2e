"""Putting a function of ours in the place of one of Python's or a library's, under every name.

It runs in a session and in every Python that the session starts.
"""

import copyreg
import functools
import operator
import sys
from abc import ABCMeta
from collections.abc import Callable, Iterable
from contextlib import suppress
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

Original = Callable[..., Any]
"""A function that has been replaced. Ours is called with it, and then with its arguments."""
_replacements: dict[int, Callable[..., Any]] = {}
"""Each function's replacement, by the id of the original."""
_implementations: dict[int, tuple[Callable[..., Any], Callable[..., Any], str]] = {}
"""By the id of a Replacement: our function, the original, and the module that defines it."""
_MAY_HAVE_SUBCLASSES = 1 << 10
"""Py_TPFLAGS_BASETYPE, which lmdb's classes lack."""
_CLASSES_THAT_KEEP_FUNCTIONS = ("pathlib", "glob", "tempfile")


class Replacement:
    """Stands for a built-in function. Like one, it is no method in a class, and pickles by name.

    It holds nothing itself, so that a walk through the user's objects finds nothing in it.
    """

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        function, original, _ = _implementations[id(self)]
        return function(original, *arguments, **keywords)

    def __reduce__(self) -> str:
        return str(_implementations[id(self)][1].__name__)

    def __repr__(self) -> str:
        return repr(_implementations[id(self)][1])

    # The original may be a class that cannot have a subclass, such as safetensors.safe_open.

    def __instancecheck__(self, obj: object) -> bool:
        return type(obj) is _implementations[id(self)][1]

    def __or__(self, other: Any) -> Any:
        return operator.or_(_implementations[id(self)][1], other)

    def __ror__(self, other: Any) -> Any:
        return operator.or_(other, _implementations[id(self)][1])


def _reduce_built_in(function: Any) -> Any:
    """Pickle a built-in function that we have replaced as a look-up of its name.

    A live dataset may hold the original, which pickle no longer finds under its name.
    """
    if id(function) not in _replacements:
        return function.__reduce__()
    from pkgutil import resolve_name

    module = _implementations[id(_replacements[id(function)])][2]
    return resolve_name, (f"{module}:{function.__name__}",)


def replace_function(module: ModuleType, name: str, function: Callable[..., Any]) -> None:
    """Put `function` in place of the module's `name`, if it has one.

    `function` is called with the original, and then with the caller's arguments.
    """
    if original := getattr(module, name, None):
        replacement = Replacement()
        if not isinstance(original, type):  # lmdb.open is a class, which keeps its other name.
            _replacements[id(original)] = replacement
        _implementations[id(replacement)] = function, original, module.__name__
        for attribute in ("__name__", "__qualname__", "__module__", "__doc__"):
            setattr(replacement, attribute, getattr(original, attribute, None))
        setattr(module, name, replacement)
        copyreg.pickle(BuiltinFunctionType, _reduce_built_in)


def replace_scriptable(module: ModuleType, name: str, function: Callable[..., Any]) -> None:
    """As `replace_function`, for a Python function. TorchScript still compiles the original."""
    original = getattr(module, name)

    @functools.wraps(original)
    def replacement(*arguments: Any, **keywords: Any) -> Any:
        return function(original, *arguments, **keywords)

    vars(replacement)["__prepare_scriptable__"] = lambda: original
    _replacements[id(original)] = replacement
    setattr(module, name, replacement)


def replace_method(cls: type, name: str, function: Callable[..., Any]) -> None:
    """Put `function` in place of the class's method or property `name`, if it has one.

    `function` is called with the original, the instance, and the caller's arguments.
    """
    original: Any = getattr(cls, name, None)
    if isinstance(original, property):
        setattr(cls, name, property(lambda instance: function(original.fget, instance)))
    elif original:

        def method(*arguments: Any, **keywords: Any) -> Any:
            return function(original, *arguments, **keywords)

        is_static = isinstance(vars(cls).get(name), staticmethod)
        with suppress(TypeError):  # Some builds of a library have classes that cannot be changed.
            setattr(cls, name, staticmethod(method) if is_static else method)


def replace_constructor(module: ModuleType, name: str, function: Callable[..., Any]) -> None:
    """Put a stand-in, which calls `function`, in place of a native class that cannot be changed.

    The stand-in is equal to the class and has its instances. A subclass calls `function` too.
    """
    original = getattr(module, name)

    class StandIn(ABCMeta):  # A subclass may be abstract too.
        def __call__(cls, *arguments: Any, **keywords: Any) -> Any:
            if cls is stand_in:
                return function(original, *arguments, **keywords)
            return super().__call__(*arguments, **keywords)

        def __instancecheck__(cls, obj: object) -> bool:
            return cls.__subclasscheck__(type(obj))

        def __subclasscheck__(cls, other: type) -> bool:
            return type.__subclasscheck__(original if cls is stand_in else cls, other)

        def __eq__(cls, other: object) -> bool:
            """A reducer that is registered for this must be found by the type of an instance."""
            return other is cls or (other is original and cls is stand_in)

        def __hash__(cls) -> int:
            return hash(original)

    def initialize(instance: object, *arguments: Any, **keywords: Any) -> None:
        def initialized(*arguments: Any, **keywords: Any) -> object:
            original.__init__(instance, *arguments, **keywords)
            return instance

        function(initialized, *arguments, **keywords)

    bases = (original,) if original.__flags__ & _MAY_HAVE_SUBCLASSES else ()
    stand_in = StandIn(name, bases, {"__init__": initialize, "__module__": module.__name__})
    setattr(module, name, stand_in)


def replacement_of(original: object) -> object:
    """What has replaced `original`, or else `original` itself."""
    return _replacements.get(id(original), original)


def _rebind_in(holder: ModuleType | type) -> None:
    """Swap each replaced function that a module or a class holds for its replacement.

    A class may also hold one as a method's default, as tempfile does with os.unlink.
    """
    for name, value in list(vars(holder).items()):
        function = value.__func__ if type(value) is staticmethod else value
        if id(function) in _replacements:
            setattr(holder, name, _replacements[id(function)])
        elif isinstance(holder, type) and type(function) is FunctionType and function.__defaults__:
            function.__defaults__ = tuple(map(replacement_of, function.__defaults__))


def rebind(module_names: Iterable[str]) -> None:
    """Give our replacements to modules that already hold the originals.

    A module takes an original by name with, for example, `from os import remove`.
    """
    for name in list(module_names):
        module = sys.modules.get(name)
        if type(module) is not ModuleType or name.startswith(str(__package__)):
            continue
        _rebind_in(module)
        if name.partition(".")[0] in _CLASSES_THAT_KEEP_FUNCTIONS:
            for value in list(vars(module).values()):
                if isinstance(value, type) and value.__module__ == name:
                    _rebind_in(value)
