"""Generates the declarations that come before a model: its sizes, and the shapes of its parameters."""

from collections.abc import Iterable
from typing import Any

from handgrad.compiler.codegen.infix import number
from handgrad.compiler.cpu.general import General
from handgrad.model import Network
from handgrad.model.primitives import FUNCTIONS, Function


def size_text(size: Any) -> str:
    return str(number(size, cpp=True))


def indented(lines: Iterable[str]) -> list[str]:
    return [f"    {line}" if line else "" for line in lines]


def size_copies(general: General, code: Iterable[str]) -> list[str]:
    """Declares local copies of the sizes that `code` uses."""
    used = general.sizes_in(line for line in code if not line.strip().startswith("//"))
    return [f"const Index {', '.join(f'{size.name} = sizes.{size.name}' for size in used)};"] if used else []


def generate_sizes(general: General, members: Iterable[str] = ()) -> str:
    """Declares the constants and the struct `Sizes` that a model's methods use."""
    derived = [f"Index {size.name} = {number(size, cpp=True, define=True)};" for size in general.derived_sizes]
    counts = f"constexpr int kParameters = {len(general.parameters)}, kDropoutSites = {general.program.dropout_sites};"
    lines = [f"Index {', '.join(general.sizes)};", *derived, *members]
    return "\n".join([counts, "", "struct Sizes {", *indented(lines), "};", ""])


def shape_members(net: Network) -> list[str]:
    """Returns the methods of `Sizes` that tell an exported program how to draw its parameters and its data."""
    shapes = [
        f'{{"{name}", {", ".join(map(size_text, (*shape, net.fan_in(name))))}}},'
        for name, shape in net.matrix_shapes.items()
    ]
    return [
        "",
        f"Index x_columns() const {{ return {size_text(net.n)}; }}",
        f"Index y_columns() const {{ return {size_text(net.target_columns)}; }}",
        f"Index classes() const {{ return {size_text(net.outputs) if net.target == 'labels' else 0}; }}",
        "",
        "std::array<Shape, kParameters> parameter_shapes() const {",
        *indented(["return {{", *indented(shapes), "}};"]),
        "}",
    ]


def functions_used(general: General) -> list[Function]:
    used = {value.op for value in general.program.values}
    return [row for name, row in FUNCTIONS.items() if name in used]
