"""The bodies of nn.py's three functions of the network: `forward`, `backward` and `torch_loss`."""

import textwrap
from collections.abc import Collection, Iterable, Sequence

from handgrad.compiler.codegen.equations import Names
from handgrad.compiler.cpu.general import General
from handgrad.compiler.export.step import Equation, Step, equations, passes
from handgrad.model import Value, needed

_WIDTH = 116  # of a line, less its indentation


def python_bodies(step: Step) -> dict[str, list[str]]:
    general, names = step.derivation, Names(step.derivation)
    program, (forward, backward) = general.program, passes(general, names)
    given, gradients = [equation.value for equation in forward], list(general.gradients.values())
    saved = [names[value] for value in needed(program.values, gradients, given) if value in given]
    results = [f'"{name}": {names[program.outputs[name]]}' for name in step.net.shapes]
    plain, plain_loss = step.plain, [step.plain.program.outputs["loss"]]
    formula = equations(plain.program, Names(plain), plain_loss, language="torch")
    comma = "," * (len(saved) == 1)
    unpacked = [f"{', '.join(saved)}{comma} = saved"] if len(", ".join(saved)) < _WIDTH - 8 else None
    return {
        "forward": [
            *_body(step, general, forward, given),
            *_bracketed("return loss.item(), (", [f"{name}{comma}" for name in saved], ")"),
        ],
        "backward": [
            *(unpacked or _bracketed("(", saved, ") = saved")) * bool(saved),
            *_body(step, general, backward, gradients, given),
            *_bracketed("return {", results, "}"),
        ],
        "torch_loss": [*_body(step, plain, formula, plain_loss), "return loss"],
    }


def rows_of(items: Iterable[str], width: int) -> list[list[str]]:
    """Cuts the items into rows that are at most `width` long, with a comma and a space after each item."""
    rows: list[list[str]] = []
    for item in items:
        if not rows or sum(len(each) + 2 for each in [*rows[-1], item]) > width:
            rows.append([])
        rows[-1].append(item)
    return rows


def _bracketed(opening: str, items: Sequence[str], closing: str) -> list[str]:
    if len(line := opening + ", ".join(items) + closing) <= _WIDTH:
        return [line]
    return [opening, *(f"    {', '.join(row)}," for row in rows_of(items, _WIDTH - 4)), closing]


def _assignment(equation: Equation) -> list[str]:
    if len(line := f"{equation.name} = {equation.text}") <= _WIDTH:
        return [line]
    lines = textwrap.wrap(equation.text, _WIDTH - 4, break_long_words=False, break_on_hyphens=False)
    return [f"{equation.name} = (", *(f"    {line}" for line in lines), ")"]


def _body(
    step: Step, general: General, found: list[Equation], results: list[Value], given: Collection[Value] = ()
) -> list[str]:
    """Gives the sizes, the data and the parameters in use their short names, and then writes the equations."""
    inputs = [value.detail for value in needed(general.program.values, results, given) if value.op == "input"]
    lines = [line for equation in found for line in _assignment(equation)]
    sources = [
        [f"{size.name}=sizes.{size.name}" for size in general.sizes_in(lines)],
        [f'{name}=data["{name}"]' for name in general.program.inputs if name in inputs and name not in step.net.shapes],
        [f'{name}=p["{name}"]' for name in step.net.shapes if name in inputs],
    ]
    rows = ([pair.split("=") for pair in row] for pairs in sources for row in rows_of(pairs, _WIDTH - len(pairs) - 2))
    return [*(" = ".join(map(", ".join, zip(*row, strict=True))) for row in rows), "", *lines]
