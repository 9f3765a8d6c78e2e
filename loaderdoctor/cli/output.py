"""Where a command's progress and report go, and its exit code."""

import argparse
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from pathlib import Path

from loaderdoctor.model.errors import UsageError
from loaderdoctor.model.report import Report

EXIT_FINDINGS = 1
EXIT_UNUSABLE = 2
EXIT_INTERRUPTED = 130
FORMATS = ("text", "json")
_WIDEST = 100

Progress = Callable[[str], None]


def add_output_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("output")
    group.add_argument("--output-format", choices=FORMATS, default="text")
    group.add_argument("--output-file", type=Path, metavar="FILE", help="instead of stdout")


@contextmanager
def progress_line() -> Iterator[Progress]:
    if not sys.stderr.isatty():
        yield lambda status: None
        return
    from rich.console import Console
    from rich.text import Text

    with Console(stderr=True).status("importing torch") as spinner:
        yield lambda status: spinner.update(Text(status, no_wrap=True, overflow="ellipsis"))


def terminal_style() -> tuple[int, bool]:
    """The width to fill, and whether to use colour."""
    from rich.console import Console

    console = Console()
    return min(console.width, _WIDEST), console.is_terminal and not console.no_color


def print_out(text: str) -> None:
    encoding = sys.stdout.encoding
    with suppress(BrokenPipeError):
        sys.stdout.write(text.encode(encoding, "backslashreplace").decode(encoding))
        sys.stdout.flush()


def write_file(path: Path, text: str) -> None:
    """An earlier file of that name stays whole if the write fails."""
    path = path.resolve() if path.is_file() else path
    is_device = path.exists() and not path.is_file()
    partial = path if is_device else path.with_name(f".{path.name}.{os.getpid()}")
    try:
        partial.write_text(text, "utf-8")
        if not is_device:
            partial.replace(path)
    except OSError as error:
        if not is_device:
            with suppress(OSError):
                partial.unlink()
        raise UsageError(f"Cannot write {path}: {error.strerror}.") from None


def _rendered(report: Report, name: str, to_terminal: bool) -> str:
    renderer = import_module(f"loaderdoctor.render.{name}")
    return str(
        renderer.render(report, *(terminal_style() if name == "text" and to_terminal else ()))
    )


def deliver(report: Report, options: argparse.Namespace) -> None:
    text = _rendered(report, options.output_format, not options.output_file)
    if not options.output_file:
        return print_out(text)
    try:
        write_file(options.output_file, text)
    except UsageError:
        print_out(text)  # The measurements should not be lost with the file.
        raise
    return None


def run_and_deliver(measure: Callable[[Progress], Report], options: argparse.Namespace) -> int:
    from loaderdoctor.api import Interrupted

    if options.output_file and not options.output_file.absolute().parent.is_dir():
        raise UsageError(f"Cannot write {options.output_file}: its folder does not exist.")
    try:
        with progress_line() as progress:
            report = measure(progress)
    except Interrupted as interrupted:
        deliver(interrupted.report, options)
        return EXIT_INTERRUPTED
    deliver(report, options)
    if report.benchmark and report.benchmark.problem and not report.failing:
        return EXIT_UNUSABLE
    return 0 if report.ok else EXIT_FINDINGS
