"""Prints the structs that tell a caller which sizes and parameters a network has."""

from collections.abc import Iterable
from typing import Any

from handgrad.compiler.codegen.infix import number
from handgrad.compiler.cpu.general import General


def size_text(size: Any) -> str:
    return str(number(size, cpp=True))


def indented(lines: Iterable[str]) -> list[str]:
    return [f"    {line}" if line else "" for line in lines]


def size_copies(general: General, code: Iterable[str]) -> list[str]:
    """Local copies of the sizes that `code` uses."""
    used = general.sizes_in(line for line in code if not line.strip().startswith("//"))
    return [f"const Index {', '.join(f'{size.name} = sizes.{size.name}' for size in used)};"] if used else []


def generate_shapes(general: General) -> str:
    net, y = general.net, general.recording.inputs.get("y")
    derived = [f"Index {size.name} = {number(size, cpp=True, define=True)};" for size in general.derived_sizes]
    shapes = [
        f'{{"{name}", {", ".join(map(size_text, (*shape, net.fan_in(name))))}}},'
        for name, shape in net.matrix_shapes.items()
    ]
    members = [
        f"Index {', '.join(general.sizes)};",
        *derived,
        "",
        f"Index x_columns() const {{ return {size_text(net.n)}; }}",
        f"Index y_columns() const {{ return {size_text(y.shape[1]) if y else 0}; }}",
        f"Index classes() const {{ return {size_text(net.outputs) if net.target == 'labels' else 0}; }}",
        "",
        "std::array<Shape, kParameters> parameter_shapes() const {",
        *indented(["return {{", *indented(shapes), "}};"]),
        "}",
    ]
    counts = f"constexpr int kParameters = {len(shapes)}, kDropoutSites = {net.dropout_sites};"
    return "\n".join([counts, "", "struct Sizes {", *indented(members), "};", ""])
