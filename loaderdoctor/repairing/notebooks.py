"""Reads a notebook as one more program that may use a repaired file. It runs in the supervisor."""

import ast
import functools
import json
import re
from contextlib import suppress
from pathlib import Path

_MAGIC_LINE = re.compile(r"^([ \t]*)[%!](?![= ]).*", re.MULTILINE)


@functools.lru_cache(maxsize=256)
def notebook_as_script(path: Path, modified_ns: int) -> str:
    """The notebook's cells under a main guard, since a spawned worker runs none of them.

    IPython's own lines are left out, and so is a cell that is not Python. `modified_ns` keeps the
    cache fresh, which is there since each search asks again and outputs make a notebook large.
    """
    script = ast.parse("if __name__ == '__main__': pass")
    (guard,) = script.body
    assert isinstance(guard, ast.If)
    notebook = json.loads(path.read_bytes())
    for cell in notebook.get("cells", ()) if isinstance(notebook, dict) else ():
        if cell.get("cell_type") == "code":
            with suppress(SyntaxError):
                code = _MAGIC_LINE.sub(r"\1pass", "".join(cell.get("source", "")))
                guard.body += ast.parse(code).body
    return ast.unparse(script)
