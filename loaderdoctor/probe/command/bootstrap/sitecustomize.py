"""Python imports this as it starts. It may be any Python, with or without loaderdoctor."""

import os
import sys


class StopAtTorch:
    """A Python that we cannot hook must not go on to train."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name == "torch":
            sys.stderr.flush()
            os._exit(2)


def install() -> None:
    folder = os.environ.get("LOADERDOCTOR_SESSION")
    if not folder:
        return
    try:
        from loaderdoctor.model.version import VERSION

        if os.environ["LOADERDOCTOR_VERSION"] == VERSION:
            import loaderdoctor.probe.command.entry  # noqa: F401

            return
    except (ImportError, SyntaxError):
        pass
    with open(os.path.join(folder, "foreign-python"), "w") as note:
        note.write(sys.executable)
    sys.meta_path.insert(0, StopAtTorch())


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
    try:
        run_the_one_we_hide()
    finally:
        install()
