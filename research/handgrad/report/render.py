"""Sections as one HTML page that needs no other file, and as Markdown with its figures beside it."""

import base64
import re
from collections.abc import Sequence

import jinja2

from handgrad.report.document import Figure, Section


def _markdown_text(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&~$])", r"\\\1", " ".join(text.split()))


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
}


def files(stem: str, title: str, sections: Sequence[Section], language: str) -> dict[str, bytes]:
    """Returns `stem`.html, and `stem`.md with the figures that it refers to."""
    facts = {"title": title, "sections": sections, "language": language}
    pages = {f"{stem}.{kind}": _TEMPLATES.get_template(f"page.{kind}.jinja").render(facts) for kind in ("html", "md")}
    figures = {f"{p.name}.png": p.png for section in sections for p in section.parts if isinstance(p, Figure)}
    return {name: text.encode(errors="replace") for name, text in pages.items()} | figures
