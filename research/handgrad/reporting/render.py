"""Sections as one HTML page that needs no other file, and as Markdown with its figures beside it."""

import base64
import re
from collections.abc import Sequence

import jinja2

from handgrad.document import Figure, Section


def _markdown_text(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&~$])", r"\\\1", " ".join(text.split()))


_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("handgrad.reporting"),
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
}


def html(title: str, sections: Sequence[Section], language: str = "en") -> str:
    return _TEMPLATES.get_template("report.html.jinja").render(title=title, sections=sections, language=language)


def markdown(title: str, sections: Sequence[Section]) -> str:
    return _TEMPLATES.get_template("report.md.jinja").render(title=title, sections=sections)


def figure_files(sections: Sequence[Section]) -> dict[str, bytes]:
    """The files that the Markdown refers to."""
    return {f"{part.name}.png": part.png for section in sections for part in section.parts if isinstance(part, Figure)}
