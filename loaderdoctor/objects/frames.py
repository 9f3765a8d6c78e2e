"""Stacks and exceptions as plain records that can leave the process.

Any process may use it.
"""

import linecache
import os
import re
import sys
import traceback
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from types import FrameType

from loaderdoctor.model.code import Error, Frame
from loaderdoctor.model.secrets import redact, redact_message
from loaderdoctor.model.words import shortened
from loaderdoctor.objects.ownership import OUR_FOLDER, STANDARD_LIBRARY, is_our_file, is_user_file

START_FOLDER_VARIABLE = "LOADERDOCTOR_FOLDER"
_MOST_FRAMES = 30
_LONGEST_MESSAGE = 500
_LONGEST_LINE = 200
_LONGEST_LINE_REDACTED = 2000
_PROBE_ENTRIES = ("run_session", "_guarded")
"""The functions that a probe begins in.

Frames above these are the program that a probe was forked from or has taken over.
"""
_MULTIPROCESSING = f"{STANDARD_LIBRARY}multiprocessing"
_PROCESS_ENTRIES = ("_main", "_bootstrap")
"""The functions that a child of multiprocessing begins in.

Above these is the line that multiprocessing starts a Python with, which is not the user's.
"""
_FILE_FUNCTIONS = f"{OUR_FOLDER}private_files"
"""The folder of our file functions, whose frames are left out: they stand for built-in ones."""
_FRAMES_OF_ANOTHER_THREAD = re.compile(
    r"(?<=Original Traceback \(most recent call last\):)(\n  .*)+\n"
)
"""A traceback that torch puts into a message, where it would push the cause past the cut."""
_ADVICE_AFTER_CUDA_ERROR = re.compile(
    r"\n(Search for `cudaError|CUDA kernel errors might be|For debugging consider passing CUDA_"
    r"|Compile with `TORCH_USE_CUDA_DSA`).*"
)
"""The lines that torch adds to every error of CUDA's."""
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")


def _display_name(file: str) -> str:
    """A file's name as a report shows it: a notebook's cell, or a relative path where possible.

    That is shorter, and keeps home folders out of reports. A command may change its folder, so this
    starts from the one that loaderdoctor was run in.
    """
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    name_cell = getattr(getattr(shell, "compile", None), "format_code_name", None)
    if name_cell and (cell := name_cell(file)):
        return " ".join(cell)
    file = re.sub(r".*[/\\](site|dist)-packages[/\\]", "", file).removeprefix(STANDARD_LIBRARY)
    with suppress(OSError):
        file = file.removeprefix((os.environ.get(START_FOLDER_VARIABLE) or os.getcwd()) + os.sep)
    return file


def frame_at(file: str, line: int, function: str) -> Frame:
    """The Frame for a line of a file, with its code redacted and shortened."""
    code = shortened(
        redact(linecache.getline(file, line).strip()[:_LONGEST_LINE_REDACTED]), _LONGEST_LINE
    )
    return Frame(_display_name(file), line, function, code, is_user_file(file))


def user_stack(entries: Iterable[tuple[str, int, str]]) -> tuple[Frame, ...]:
    """From (file, line, function), outermost first, the frames that begin at the user's code."""
    kept: list[tuple[str, int, str]] = []
    for entry in entries:
        file, _, function = entry
        if file.startswith(_MULTIPROCESSING) and function in _PROCESS_ENTRIES:
            kept.clear()
        elif file.startswith(_FILE_FUNCTIONS):
            continue
        elif is_our_file(file):
            in_users_code = any(is_user_file(outer) and outer != "<string>" for outer, _, _ in kept)
            if function in _PROBE_ENTRIES or not in_users_code:
                kept.clear()
        elif not file.startswith("<frozen importlib"):
            is_repeat = bool(kept) and kept[-1] == entry
            if not is_repeat:
                kept.append(entry)
    return tuple(frame_at(*entry) for entry in kept[-_MOST_FRAMES:])


def _entries(frames: Iterable[tuple[FrameType, int]]) -> list[tuple[str, int, str]]:
    """The (file, line, function) of each frame that a walk of a stack or traceback gives."""
    return [(frame.f_code.co_filename, line or 0, frame.f_code.co_name) for frame, line in frames]


def stack_from(frame: FrameType | None) -> tuple[Frame, ...]:
    """The user's stack that leads to a running frame, outermost first."""
    return user_stack(reversed(_entries(traceback.walk_stack(frame))))


def describe_error(error: BaseException) -> Error:
    """An exception as a record: its type, its redacted and shortened message, and its frames."""
    try:
        message = str(error)
    except Exception:
        message = "(its __str__ raises)"
    message = _ADVICE_AFTER_CUDA_ERROR.sub("", message)
    if len(message) > _LONGEST_MESSAGE:
        message = _FRAMES_OF_ANOTHER_THREAD.sub("\n", message)
    message = _ADDRESS.sub("", redact_message(message[: 10 * _LONGEST_MESSAGE])).strip("\0 \n")
    frames = user_stack(_entries(traceback.walk_tb(error.__traceback__)))
    return Error(type(error).__name__, shortened(message, _LONGEST_MESSAGE), frames)


def describe_own_error(error: BaseException) -> Error:
    """An exception as a record, with only our own frames, which `describe_error` leaves out."""
    entries = _entries(traceback.walk_tb(error.__traceback__))
    frames = (
        Frame(f"loaderdoctor/{file.removeprefix(OUR_FOLDER)}", line, function, "", yours=False)
        for file, line, function in entries
        if is_our_file(file)
    )
    return replace(describe_error(error), frames=tuple(frames))
