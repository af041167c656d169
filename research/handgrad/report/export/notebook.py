"""nn.ipynb: the derivation, and the assignment's three steps with the programs that lie beside it."""

import base64
import json
import re
from typing import Any

from handgrad.model import Network
from handgrad.report import render
from handgrad.report.derivation.section import derivation_markdown
from handgrad.report.description import describe, formula_parts
from handgrad.report.document import Paragraph
from handgrad.report.export.programs import EPOCHS, exported_step, python_cells, templates, title_of

_CELL = re.compile(r"^# %% (\w+)\n", re.MULTILINE)


def notebook(net: Network, batch: int, language: str = "en") -> str:
    """A cell of the template is code, text, one of nn.py's parts, or one of the two that describe the network."""
    step = exported_step(net, batch)
    python = python_cells(net, step, language)
    template = templates(language).get_template("nn.ipynb.jinja")
    imports = re.findall(r"(?m)^import (math)$", python["opening"])
    name = "NET" if net.family == "own" else net.name
    _, *parts = _CELL.split(template.render(step=step, epochs=EPOCHS, imports=imports, name=name))
    formula = render.markdown(formula_parts(describe(net, language), language))
    title = render.markdown([Paragraph(title_of(net, language))])
    cells = []
    for kind, text in zip(parts[::2], parts[1::2], strict=True):
        if kind == "title":
            cells.append(_markdown(f"# {title}\n\n{formula}"))
        elif kind == "derivation":
            cells.append(_markdown(*derivation_markdown(net, language)))
        elif kind == "text":
            cells.append(_markdown(re.sub(r"(?m)^# ?", "", text)))
        else:
            source = (text if kind == "code" else python[kind]).strip()
            cells.append({"cell_type": "code", "execution_count": None, "outputs": [], "source": source})
    for number, cell in enumerate(cells):
        cell |= {"id": f"cell-{number}", "metadata": {}, "source": cell["source"].splitlines(keepends=True)}
    kernel = {"display_name": "Python 3", "language": "python", "name": "python3"}
    metadata = {"kernelspec": kernel, "language_info": {"name": "python"}}
    whole = {"cells": cells, "metadata": metadata, "nbformat": 4, "nbformat_minor": 5}
    return json.dumps(whole, ensure_ascii=False, indent=1) + "\n"


def _markdown(text: str, images: dict[str, bytes] | None = None) -> dict[str, Any]:
    """The images go into the text, because Colab shows no attachments."""
    for name, png in (images or {}).items():
        text = text.replace(f"attachment:{name}", f"data:image/png;base64,{base64.b64encode(png).decode()}")
    return {"cell_type": "markdown", "source": text.strip()}
