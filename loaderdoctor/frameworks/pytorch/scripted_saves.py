"""Redirects a `torch.save` that TorchScript compiles, which would write in native code.

It runs in a session and in every Python that the session starts.
"""

import functools
import sys
from typing import Any


@functools.cache  # The operator lasts only as long as its library is held.
def compile_as_calls_of_python() -> Any:
    """Have TorchScript compile `torch.save` as an operator that calls the Python function."""
    torch = sys.modules["torch"]
    library = torch.library.Library("loaderdoctor", "DEF")
    # Without that analysis, a call that returns nothing would be optimised away.
    library.define("save(Any item, str filename) -> ()", alias_analysis="CONSERVATIVE")
    library.impl("save", torch.save, "CompositeExplicitAutograd")
    torch.jit._builtins._register_builtin(torch.save, "loaderdoctor::save")
    return library
