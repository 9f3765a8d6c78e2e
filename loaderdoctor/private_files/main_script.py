"""Has a Python run its script as the view shows it, and see its arguments by their own names.

Python opens its script in native code, and would run the original of one that a launcher has
replaced. It runs in every Python that a session starts.
"""

import os
import sys
from importlib.machinery import SourceFileLoader
from typing import Any

from loaderdoctor.private_files.view import View


def _is_redirected(script: str, view: View) -> bool:
    try:
        entry = view.find(script)
    except OSError:
        return False
    return entry.is_redirected and entry.location is not None


def _run(script: str) -> None:
    """Run the file as __main__, as Python itself would."""
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = os.path.dirname(os.path.realpath(script))
    main = vars(sys.modules["__main__"])
    main.update(__file__=script, __cached__=None, __loader__=SourceFileLoader("__main__", script))
    with open(script, "rb") as file:
        code = compile(file.read(), script, "exec", dont_inherit=True)
    exec(code, main)


def install(view: View) -> None:
    if not view.change_count():
        return
    # The parent could not know that it starts a Python, and has named files by their locations.
    sys.argv[:] = map(view.shown, sys.argv)
    script = os.path.abspath(sys.argv[0])
    if not _is_redirected(script, view):
        return

    def run_instead(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "cpython.run_file":  # It comes just before Python opens the script.
            _run(script)
            sys.exit()

    vars(run_instead)["__cantrace__"] = True
    sys.addaudithook(run_instead)
