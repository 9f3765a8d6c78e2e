"""Tells the user's code from installed libraries and from our own. Any process may use it."""

import functools
import os
import sys
from itertools import product

OUR_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
STANDARD_LIBRARY = os.path.dirname(functools.__file__) + os.sep
"""Its folder as frames spell it. sysconfig may differ in case on Windows, or by a link."""
_INSTALLED = (f"{os.sep}site-packages{os.sep}", f"{os.sep}dist-packages{os.sep}")
_CYTHON = (".pyx", ".pxi", ".pxd")
"""A frame in Cython has the path that it was built from, such as numpy/random/mtrand.pyx."""
adopted_packages: list[str] = []
_judged_modules: set[str] = {"__mp_main__"}
_user_modules: list[str] = []


def adopt(module_name: str) -> None:
    """Count the package that the user named as theirs, even if it is installed."""
    top = module_name.partition(".")[0]
    if not top.startswith("torch") and top not in sys.stdlib_module_names:
        adopted_packages.append(top)
        is_user_file.cache_clear()
        _judged_modules.difference_update(
            [name for name in _judged_modules if name.partition(".")[0] == top]
        )


def is_our_file(file: str) -> bool:
    return file.startswith(OUR_FOLDER)


@functools.cache
def is_user_file(file: str) -> bool:
    """Whether the file is in an adopted package, or else is not ours, Python's or installed."""
    adopted = product(_INSTALLED, adopted_packages, "./\\")
    if any("".join(pieces) in file for pieces in adopted):
        return True
    return not (
        is_our_file(file)
        or file.startswith((STANDARD_LIBRARY, "<frozen"))
        or file.endswith(_CYTHON)
        or any(folder in file for folder in _INSTALLED)
    )


def is_installed_file(file: str) -> bool:
    """Whether the file is of an installed package other than ours and the standard library."""
    return any(folder in file for folder in _INSTALLED) and not is_our_file(file)


def file_of_module(name: str) -> str:
    """The file of the imported module of that name, or "". None of the module's code is run."""
    file = getattr(sys.modules.get(name), "__dict__", {}).get("__file__")
    return file if isinstance(file, str) else ""


def is_user_module(name: object) -> bool:
    """Whether it names the main module, or an imported one whose source file is the user's."""
    if name in ("__main__", "__mp_main__"):
        return True
    if not isinstance(name, str) or name.partition(".")[0] in sys.stdlib_module_names:
        return False
    file = file_of_module(name)
    return file.endswith(".py") and is_user_file(file)


def user_modules() -> list[str]:
    """The names of the user's imported modules, in the order of sys.modules.

    Each of torch's thousands of modules is judged once: in a fork, a look copies its pages.
    """
    if new := sys.modules.keys() - _judged_modules:
        _judged_modules.update(new)
        users = {*_user_modules, *filter(is_user_module, new)}
        _user_modules[:] = [name for name in list(sys.modules) if name in users]
    return _user_modules


def is_user_class(cls: type) -> bool:
    return is_user_module(getattr(cls, "__module__", None))


def library_of(cls: type) -> str:
    """The name of the installed package that defines the class, or "" if none does."""
    package = str(getattr(cls, "__module__", "")).partition(".")[0]
    file = file_of_module(package)
    is_library = is_installed_file(file) and not is_user_file(file)
    return package if is_library else ""
