"""Has the operators by which TorchScript writes a file call Python, whose writes are redirected.

It runs in a session and in every Python that the session starts, where the overlays miss a folder.
"""

import sys
from collections.abc import Callable
from typing import Any

_OUR_SAVE = "loaderdoctor::save"
_libraries: list[Any] = []
"""An operator lasts only as long as its library is held."""


def redirect_save() -> None:
    """Define an operator that calls `torch.save`, and have TorchScript compile that as ours."""
    torch = sys.modules["torch"]
    _libraries.append(library := torch.library.Library("loaderdoctor", "DEF"))
    # Without that analysis, a call that returns nothing would be optimised away.
    library.define("save(Any item, str filename) -> ()", alias_analysis="CONSERVATIVE")
    library.impl("save", torch.save, "CompositeExplicitAutograd")
    torch.jit._builtins._register_builtin(torch.save, _OUR_SAVE)


def _redirect_saves_in(method: Any) -> None:
    if not method.inlined_graph.findAllNodes("aten::save"):
        return
    graph = method.graph
    sys.modules["torch"]._C._jit_pass_inline(graph)  # It may save in a function that it calls.
    for node in graph.findAllNodes("aten::save"):
        graph.create(_OUR_SAVE, list(node.inputs()), 0).insertBefore(node)
        node.destroy()


def load(original: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    """Replaces torch.jit.load, and puts our operator into code that was compiled elsewhere."""
    loaded = original(*arguments, **keywords)
    one_of_each_type = {str(module._c._type()): module._c for module in loaded.modules()}
    for module in one_of_each_type.values():
        for name in module._method_names():
            _redirect_saves_in(module._get_method(name))
    return loaded


def compiled_function_that_saves() -> str | None:
    """The name of one that has PyTorch's own operator, which cannot be replaced once it has run."""
    functions = sys.modules["torch"].jit._state._python_cu.get_functions()
    return next((one.name for one in functions if one.graph.findAllNodes("aten::save")), None)


def _write_file(filename: str, data: Any) -> None:
    with open(filename, "wb") as file:
        file.write(data.numpy().tobytes())


def redirect_image_writes() -> None:
    """Replace the operator by which torchvision writes an image."""
    torch = sys.modules["torch"]
    if hasattr(torch.ops.image, "write_file"):  # Its native library may have failed to load.
        _libraries.append(library := torch.library.Library("image", "IMPL"))
        library.impl("write_file", _write_file, "CPU")
