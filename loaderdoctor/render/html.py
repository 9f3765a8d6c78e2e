"""The report as HTML, for a notebook or as one file. It has no scripts and fetches nothing."""

import functools

import jinja2
from markupsafe import Markup, escape

from loaderdoctor.model import words
from loaderdoctor.model.report import Report
from loaderdoctor.render import chart, comparison, figures, parts, phrases, repairs, timeline


def _with_code(text: str) -> Markup:
    """Prose in which `names` become code."""
    pieces = phrases.printable(text).split("`")
    if len(pieces) % 2 == 0:
        return escape("`".join(pieces))
    return Markup().join(
        Markup("<code>{}</code>").format(p) if at % 2 else p for at, p in enumerate(pieces)
    )


def _printable(value: object) -> object:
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
        phrases=phrases,
        figures=figures,
        words=words,
        chart=chart,
        parts=parts,
        timeline=timeline,
        repairs=repairs,
    )
    return environment


def _page(title: str, body: str) -> str:
    page = _templates().get_template("page.html").render(title=title, body=Markup(body))
    return page.encode("ascii", "xmlcharrefreplace").decode()  # Whatever encoding stdout has.


def fragment(report: Report) -> str:
    return _templates().get_template("report.html").render(report=report)


def render(report: Report) -> str:
    return _page(report.target, fragment(report))


def render_comparison(first: Report, second: Report, names: tuple[str, str]) -> str:
    template = _templates().get_template("comparison.html")
    body = template.render(
        sections=comparison.sections(first, second),
        names=names,
        heading=comparison.heading(first, second, names),
    )
    return _page(" and ".join(names), body)
