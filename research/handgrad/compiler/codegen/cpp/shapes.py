"""Generates the declarations of the sizes, which come before a model."""

from collections.abc import Iterable
from typing import Any

from handgrad.compiler.codegen.infix import number
from handgrad.compiler.cpu.general import General


def size_text(size: Any) -> str:
    return str(number(size, cpp=True))


def indented(lines: Iterable[str]) -> list[str]:
    return [f"    {line}" if line else "" for line in lines]


def size_copies(general: General, code: Iterable[str]) -> list[str]:
    """Declares local copies of the sizes that `code` uses."""
    used = general.sizes_in(line for line in code if not line.strip().startswith("//"))
    return [f"const Index {', '.join(f'{size.name} = sizes.{size.name}' for size in used)};"] if used else []


def generate_sizes(general: General) -> str:
    """Declares the constants and the struct `Sizes` that a model's methods use."""
    derived = [f"Index {size.name} = {number(size, cpp=True, define=True)};" for size in general.derived_sizes]
    counts = f"constexpr int kParameters = {len(general.parameters)}, kDropoutSites = {general.program.dropout_sites};"
    lines = [f"Index {', '.join(general.sizes)};", *derived]
    return "\n".join([counts, "", "struct Sizes {", *indented(lines), "};", ""])
