"""Elementwise ops as Triton expressions."""

from collections.abc import Mapping

from handgrad.compiler.codegen.expressions import arithmetic
from handgrad.compiler.codegen.triton.addresses import Addresses
from handgrad.compiler.gpu.plan import Tensor
from handgrad.model.recorder import Value

_FUNCTIONS = {
    "exp": "tl.exp({})",
    "log": "tl.log({})",
    "abs": "tl.abs({})",
    "sigmoid": "sigmoid({})",
    "tanh": "tanh({})",
    "if_positive": "tl.where({} > 0, {}, {})",
}


def elementwise(
    value: Value, names: Mapping[Value, str], loads: Mapping[Value, Tensor], place: tuple[str, str], memory: Addresses
) -> str:
    """`place` names the tiles of row and column numbers."""
    if value.op == "number":
        return repr(float(value.detail))
    if value.op == "column_index":
        return f"{place[1]}.to(tl.float32)"
    if value.op == "dropout_keep":
        site, threshold = value.detail
        return f"dropout_keep({place[0]}, {place[1]}, {memory.key(site)}, {threshold})"
    if value.op == "sigmoid" and value.args[0] in loads and loads[value.args[0]].buffer.dtype != "fp32":
        return f"sigmoid_of_16_bits({names[value.args[0]]})"
    return arithmetic(value, names, _FUNCTIONS)
