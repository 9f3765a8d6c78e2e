"""render a saved JSON report again, or two side by side"""

import argparse
from pathlib import Path

from loaderdoctor.cli import output
from loaderdoctor.model.errors import UsageError
from loaderdoctor.model.report import Report
from loaderdoctor.model.saved import read_report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("saved", type=Path, metavar="SAVED.json", help="or a --debug folder")
    parser.add_argument("other", type=Path, metavar="OTHER.json", nargs="?")
    output.add_output_arguments(parser)


def _opened(path: Path) -> Report:
    if not path.is_dir():
        return read_report(path)
    from loaderdoctor.debugging import judged_again

    return judged_again(path)


def run(options: argparse.Namespace) -> int:
    first = _opened(options.saved)
    if not options.other:
        return output.deliver(first, options)
    second, names = _opened(options.other), (str(options.saved), str(options.other))
    if (name := output.output_format(options)) == "text":
        from loaderdoctor.render import comparison

        text = comparison.render(first, second, names, *output.text_style(options))
    elif name == "html":
        from loaderdoctor.render import html

        text = html.render_comparison(first, second, names)
    else:
        raise UsageError(f"Two reports can be compared as text or html, not as {name}.")
    output.deliver_text(text, options)
    return 0
