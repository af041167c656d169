"""Writes elementwise ops as Triton expressions, and names their results."""

import keyword
from collections.abc import Mapping
from typing import Any

from handgrad.compiler.codegen.expressions import arithmetic, value_names
from handgrad.compiler.codegen.triton.module import KernelModule
from handgrad.compiler.gpu.plan import Stage, Tensor
from handgrad.model.recorder import Value
from handgrad_kernels.source import DEVICE_FUNCTIONS

_FUNCTIONS = {
    "exp": "tl.exp({})",
    "log": "tl.log({})",
    "abs": "tl.abs({})",
    "sigmoid": "sigmoid({})",
    "tanh": "tanh({})",
    "if_positive": "tl.where({} > 0, {}, {})",
}
# What a callback may name beside the derivation's values. Triton's interpreter adds `interpreter_semantic`.
_LOCALS = "args acc fixed origin rows columns side_rows off_m off_n off_k pid_n pid_k tl float interpreter_semantic"
_RESERVED = {*_LOCALS.split(), *DEVICE_FUNCTIONS, *keyword.kwlist}


def variable_names(stage: Stage[Any]) -> dict[Value, str]:
    """Returns the derivation's names. None of those ends in an underscore, so a reserved one is given that."""
    return {value: f"{name}_" if name in _RESERVED else name for value, name in value_names(stage).items()}


def elementwise(
    value: Value, names: Mapping[Value, str], loads: Mapping[Value, Tensor], at: tuple[str, str], module: KernelModule
) -> str:
    """`at` names the tiles of row and column numbers."""
    if value.op == "number":
        return repr(float(value.detail))
    if value.op == "column_index":
        return f"{at[1]}.to(tl.float32)"
    if value.op == "dropout_keep":
        site, threshold = value.detail
        return f"dropout_keep({at[0]}, {at[1]}, {module.key(site)}, {threshold})"
    if value.op == "sigmoid" and value.args[0] in loads and loads[value.args[0]].buffer.dtype != "fp32":
        return f"sigmoid_of_16_bits({names[value.args[0]]})"
    return arithmetic(value, names, _FUNCTIONS)
