"""Writes elementwise ops as Triton expressions, and names their results."""

import math
from collections.abc import Mapping
from typing import Any

from handgrad.compiler.codegen.infix import arithmetic
from handgrad.compiler.codegen.triton.module import KernelModule
from handgrad.compiler.gpu.plan import Stage, Tensor
from handgrad.compiler.identifiers import identifier, take_name
from handgrad.model import FUNCTIONS, Value, base
from handgrad_kernels.source import DEVICE_FUNCTIONS

_FUNCTIONS = {name: row.triton for name, row in FUNCTIONS.items()} | {"if_positive": "tl.where({} > 0, {}, {})"}
# What a callback may name beside the derivation's values. Triton's interpreter adds `interpreter_semantic`.
_LOCALS = "args acc fixed origin rows columns side_rows off_m off_n off_k pid_n pid_k tl gl float interpreter_semantic"
RESERVED = {*_LOCALS.split(), *DEVICE_FUNCTIONS}
_RESULTS = {"+": "added", "-": "difference", "*": "product", "/": "quotient", "number": "constant", "matmul": "result"}


def variable_names(stage: Stage[Any]) -> dict[Value, str]:
    """Returns the derivation's names. Any other value is named after its input, or after its op."""
    taken, names = set(RESERVED), {}
    for value in sorted(stage.body, key=lambda value: not value.name):
        wish = base(value).detail if base(value).op == "input" else ""
        wish = value.name if value.name and value.op != "number" else wish
        word = wish if wish in ("x", "y") else identifier(wish) if wish else _RESULTS.get(value.op, value.op)
        names[value] = take_name(word, taken)
    return names


def elementwise(
    value: Value, names: Mapping[Value, str], loads: Mapping[Value, Tensor], at: tuple[str, str], module: KernelModule
) -> str:
    """`at` names the tiles of row and column numbers."""
    if value.op == "number":
        return 'float("nan")' if math.isnan(value.detail) else repr(float(value.detail))
    # A single row or column may stand in a larger tile, and its own number is 0.
    rows, columns = ("origin" if size == 1 else name for size, name in zip(value.shape, at, strict=True))
    if value.op == "column_index":
        return f"{columns}.to(tl.float32)"
    if value.op == "dropout_keep":
        site, threshold = value.detail
        return f"dropout_keep({rows}, {columns}, {module.key(site)}, {threshold})"
    if value.op == "sigmoid" and value.args[0] in loads and loads[value.args[0]].buffer.dtype != "fp32":
        return f"sigmoid_of_16_bits({names[value.args[0]]})"
    return arithmetic(value, names, _FUNCTIONS)
