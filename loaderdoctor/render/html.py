"""The report as HTML, for a notebook or as one file. It has no scripts and fetches nothing.

It runs in the supervisor or the watcher.
"""

import functools

import jinja2
from markupsafe import Markup, escape

from loaderdoctor.model import words
from loaderdoctor.model.report import Report
from loaderdoctor.render import (
    accounts,
    chart,
    costs,
    figures,
    forecast,
    parts,
    phrases,
    repairs,
    timeline,
)
from loaderdoctor.render.comparison import compare
from loaderdoctor.render.headline import headline
from loaderdoctor.render.next_step import next_step


def _with_code(text: str) -> Markup:
    """Escape prose for HTML, and turn what is between backticks into code."""
    pieces = phrases.printable(text).split("`")
    if len(pieces) % 2 == 0:  # A backtick has no partner.
        return escape("`".join(pieces))
    return Markup().join(
        Markup("<code>{}</code>").format(piece) if position % 2 else piece
        for position, piece in enumerate(pieces)
    )


def _printable(value: object) -> object:
    """Spell out the control characters of any plain string that a template writes."""
    return phrases.printable(value) if type(value) is str else value


@functools.cache
def _templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("loaderdoctor.render"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_printable,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["prose"] = _with_code
    environment.globals.update(
        accounts=accounts,
        phrases=phrases,
        figures=figures,
        costs=costs,
        forecast=forecast,
        words=words,
        chart=chart,
        parts=parts,
        timeline=timeline,
        repairs=repairs,
        headline=headline,
        next_step=next_step,
    )
    return environment


def _page(title: str, body: str) -> str:
    """A whole HTML document around `body`, in ASCII."""
    page = _templates().get_template("page.html").render(title=title, body=Markup(body))
    return page.encode("ascii", "xmlcharrefreplace").decode()  # Whatever encoding stdout has.


def fragment(report: Report) -> str:
    """The report without a document around it, as a notebook shows it."""
    return _templates().get_template("report.html").render(report=report)


def render(report: Report) -> str:
    return _page(report.target, fragment(report))


def render_comparison(first: Report, second: Report, names: tuple[str, str]) -> str:
    template = _templates().get_template("comparison.html")
    body = template.render(compared=compare(first, second, names), names=names)
    return _page(" and ".join(names), body)
