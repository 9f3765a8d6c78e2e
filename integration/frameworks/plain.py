"""What a framework does with a loader by itself, with no loaderdoctor in the process."""

import json
import os
import signal
import subprocess
import sys
from contextlib import suppress
from importlib import import_module

_SECONDS = 25


def outcome(module, name):
    """One of "ok", "fails", "hangs", "wrong rows", "repeated rows" and "repeated draws"."""
    command = [sys.executable, "-m", __name__, module, name]
    with subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True) as child:
        try:
            child.wait(_SECONDS)
        except subprocess.TimeoutExpired:
            return "hangs"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
        if child.returncode:
            return "fails"
        values, indices = zip(*json.loads(child.stdout.read().splitlines()[-1]), strict=True)
    if len(set(indices)) < len(indices):
        return "repeated rows"
    if all(0 < value < 1 for value in values):
        return "repeated draws" if len(set(values)) < len(values) else "ok"
    return "ok" if values == indices else "wrong rows"


if __name__ == "__main__":
    rows = []
    for values, indices in getattr(import_module(sys.argv[1]), sys.argv[2])():
        rows += zip(values.numpy()[:, 0].tolist(), indices.numpy().ravel().tolist(), strict=True)
    print(json.dumps(rows))
