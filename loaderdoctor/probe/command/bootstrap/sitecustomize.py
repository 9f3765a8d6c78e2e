"""Python imports this as it starts. It may be any Python, with or without loaderdoctor."""

import contextlib
import os
import sys


class StopAtFramework:
    """A Python that we cannot hook must not go on to train."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name in ("torch", "paddle", "mindspore"):
            sys.stderr.flush()
            os._exit(2)


def install() -> None:
    probed = os.environ.get("LOADERDOCTOR_SESSION")
    folder = probed or os.environ.get("LOADERDOCTOR_WATCH")
    if not folder:
        return
    try:
        from loaderdoctor.model.version import VERSION

        if os.environ["LOADERDOCTOR_VERSION"] == VERSION:
            __import__(
                "loaderdoctor." + ("probe.command" if probed else "watching.inside") + ".entry"
            )
            return
    except (ImportError, SyntaxError):
        pass
    if probed:
        sys.meta_path.insert(0, StopAtFramework())
    with contextlib.suppress(OSError), open(os.path.join(folder, "foreign-python"), "w") as note:
        note.write(sys.executable)


def run_the_one_we_hide() -> None:
    here = os.path.dirname(__file__)
    sys.path[:] = [entry for entry in sys.path if entry != here]
    ours = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", ours)


if __name__ == "sitecustomize":
    if "LOADERDOCTOR_OVERLAY" in os.environ:
        __import__("loaderdoctor_overlay").install(os.environ["LOADERDOCTOR_OVERLAY"])
    try:
        run_the_one_we_hide()
    finally:
        install()
