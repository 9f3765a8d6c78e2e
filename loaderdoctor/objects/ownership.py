"""Telling the user's code from installed libraries and from our own."""

import functools
import os
import sys

_OUR_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
STANDARD_LIBRARY = os.path.dirname(functools.__file__) + os.sep
"""As frames spell it. sysconfig may differ in case on Windows, or by a link."""
_INSTALLED = (f"{os.sep}site-packages{os.sep}", f"{os.sep}dist-packages{os.sep}")
adopted_folders: list[str] = []


def adopt(module_name: str) -> None:
    """Count the package that the user named as theirs, even if it is installed."""
    top = module_name.partition(".")[0]
    if not top.startswith("torch") and top not in sys.stdlib_module_names:
        adopted_folders.extend(f"{folder}{top}{end}" for folder in _INSTALLED for end in "./\\")
        is_user_file.cache_clear()


def is_our_file(file: str) -> bool:
    return file.startswith(_OUR_FOLDER)


@functools.cache
def is_user_file(file: str) -> bool:
    if any(folder in file for folder in adopted_folders):
        return True
    return not (
        is_our_file(file)
        or file.startswith((STANDARD_LIBRARY, "<frozen"))
        or any(folder in file for folder in _INSTALLED)
    )


def is_user_module(name: object) -> bool:
    if name in ("__main__", "__mp_main__"):
        return True
    if not isinstance(name, str) or name.partition(".")[0] in sys.stdlib_module_names:
        return False
    file = getattr(sys.modules.get(name), "__dict__", {}).get("__file__")
    return isinstance(file, str) and file.endswith(".py") and is_user_file(file)


def is_user_class(cls: type) -> bool:
    return is_user_module(getattr(cls, "__module__", None))
