"""Reads a notebook as one more program that may use a repaired file. It runs in the supervisor."""

import ast
import functools
import json
import re
from contextlib import suppress
from pathlib import Path

_MAGIC_LINE = re.compile(r"^([ \t]*)[%!](?![= ]).*", re.MULTILINE)
_RESULT_OF_A_MAGIC = re.compile(r"^([\w, \t]+= *)[%!].*", re.MULTILINE)


def _statements_of(cell: str) -> list[ast.stmt]:
    """Without IPython's own lines. If the rest is not Python, each line that is so by itself."""
    code = _RESULT_OF_A_MAGIC.sub(r"\1input()", _MAGIC_LINE.sub(r"\1pass", cell))
    with suppress(SyntaxError):
        return ast.parse(code).body
    statements = []
    for line in code.splitlines():
        with suppress(SyntaxError):
            statements += ast.parse(line.strip()).body
    return statements


@functools.lru_cache(maxsize=256)
def notebook_as_script(path: Path, modified_ns: int) -> str:
    """The notebook's cells under a main guard, since a spawned worker runs none of them.

    `modified_ns` keeps the cache fresh, which is there since each search asks again and outputs
    make a notebook large.
    """
    script = ast.parse("if __name__ == '__main__': pass")
    (guard,) = script.body
    assert isinstance(guard, ast.If)
    notebook = json.loads(path.read_bytes())
    for cell in notebook.get("cells", ()) if isinstance(notebook, dict) else ():
        if cell.get("cell_type") == "code":
            guard.body += _statements_of("".join(cell.get("source", "")))
    return ast.unparse(script)
