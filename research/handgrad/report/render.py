"""Sections as one HTML page that needs no other file, and as Markdown with its figures beside it."""

import base64
import re
from collections.abc import Sequence

import jinja2
from markupsafe import Markup, escape

from handgrad.report.document import Figure, Maths, Part, Section
from handgrad.report.latex import Typesetter, each_formula

_RAISED = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")


def _markdown_text(text: str) -> str:
    """GitHub takes a formula for text if a space comes before its closing sign."""
    if isinstance(text, Maths):
        return each_formula(text, _escaped, lambda latex: f"${latex.strip()}$")
    return _escaped(" ".join(text.split()))


def _escaped(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&~$])", r"\\\1", text)


def _html_text(text: str, typesetter: Typesetter) -> str:
    """A line does not break before a dash or a unit, in an exponent or a range, or after a formula and before a sign.

    A Russian number, which has a decimal comma, is written with a power of ten.
    """
    glued = re.sub(r"(?<=\b\d,\d)e\+?(-?)0?(\d+)", lambda m: "·10" + (m[1] + m[2]).translate(_RAISED), text)
    glued = re.sub(r" (?=—|мс\b)", "\u00a0", re.sub(r"(?<=\de)-(?=\d)", "−", glued))
    glued = re.sub(r"(?<=\d)–(?=\d)", "–\u2060", glued)
    if not isinstance(text, Maths):
        return glued
    html = each_formula(glued, escape, typesetter.svg)
    return Markup(re.sub(r"<svg[^>]*>(?:(?!</svg>).)*</svg>[,.;:)]?", r'<span class="whole">\g<0></span>', html))


_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("handgrad.report"),
    autoescape=jinja2.select_autoescape(["html.jinja"]),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)
_TEMPLATES.filters |= {
    "kind": lambda part: type(part).__name__,
    "base64": lambda data: base64.b64encode(data).decode(),
    "text": _markdown_text,
    "typeset": _html_text,
}


def markdown(parts: Sequence[Part], holds_figures: bool = False) -> str:
    """Unless it `holds_figures`, it refers to their files."""
    return _TEMPLATES.get_template("parts.md.jinja").render(parts=parts, holds_figures=holds_figures).strip()


def files(stem: str, title: str, sections: Sequence[Section], language: str) -> dict[str, bytes]:
    """Returns `stem`.html, and `stem`.md with the figures that it refers to."""
    facts = {"title": title, "sections": sections, "language": language, "typesetter": Typesetter()}
    chapters = (f"## {_markdown_text(section.title)}\n\n{markdown(section.parts)}" for section in sections)
    pages = {
        f"{stem}.html": _TEMPLATES.get_template("page.html.jinja").render(facts),
        f"{stem}.md": "\n\n".join([f"# {_markdown_text(title)}", *chapters]) + "\n",
    }
    figures = {f"{p.name}.png": p.png for section in sections for p in section.parts if isinstance(p, Figure)}
    return {name: text.encode(errors="replace") for name, text in pages.items()} | figures
