"""nn.ipynb: the derivation, and the assignment's three steps with the programs that lie beside it."""

import json
import re
from typing import Any

from handgrad.model import Network
from handgrad.report import render
from handgrad.report.derivation.diagram import diagram
from handgrad.report.description import describe, formula_parts
from handgrad.report.document import Paragraph
from handgrad.report.export.programs import CELL, EPOCHS, exported_step, python_cells, templates, title_of


def notebook(net: Network, batch: int, language: str = "en") -> str:
    """A cell of the template is code, text, one of nn.py's parts, or one of the two that describe the network."""
    step, about = exported_step(net, batch), describe(net, language)
    python = python_cells(net, step, language)
    facts = {"step": step, "epochs": EPOCHS, "name": "NET" if net.family == "own" else net.name}
    facts["imports"] = re.findall(r"(?m)^import (math)$", python["opening"])
    _, *parts = CELL.split(templates(language).get_template("nn.ipynb.jinja").render(facts))
    described = {  # the diagram goes into the text, because Colab shows no attachments
        "title": f"# {render.markdown([Paragraph(title_of(net, language)), *formula_parts(about, language)])}",
        "derivation": render.markdown([*filter(None, [diagram(net, language)]), *about.steps], holds_figures=True),
    }
    cells = []
    for number, (kind, text) in enumerate(zip(parts[::2], parts[1::2], strict=True)):
        cell: dict[str, Any] = {"cell_type": "code", "execution_count": None, "outputs": []}
        if kind == "text" or kind in described:
            cell, text = {"cell_type": "markdown"}, described.get(kind) or re.sub(r"(?m)^# ?", "", text)
        source = python.get(kind, text).strip().splitlines(keepends=True)
        cells.append(cell | {"id": f"cell-{number}", "metadata": {}, "source": source})
    kernel = {"display_name": "Python 3", "language": "python", "name": "python3"}
    metadata = {"kernelspec": kernel, "language_info": {"name": "python"}}
    whole = {"cells": cells, "metadata": metadata, "nbformat": 4, "nbformat_minor": 5}
    return json.dumps(whole, ensure_ascii=False, indent=1) + "\n"
