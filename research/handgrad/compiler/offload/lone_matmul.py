"""One matmul as a recording of its own, so that a compiled back end can serve a pass over blocks."""

from typing import NamedTuple

from handgrad.compiler.offload.windows import Axis, Window, operand_axes, operands
from handgrad.model.recorder import Recorder, Recording, Shape, Value


class Factor(NamedTuple):
    shape: Shape  # as it lies in memory
    is_transposed: bool


def factor_windows(matmul: Value, axis: Axis) -> list[tuple[Window, bool]]:
    """What a window of a matmul reads, and whether that is then transposed: a kernel does so without a copy."""
    found = []
    for value, own in zip(operands(matmul), operand_axes(matmul, axis) or (), strict=True):
        is_transposed = value.op == "transpose"
        window = (value.args[0], None if own is None else 1 - own) if is_transposed else (value, own)
        found.append((window, is_transposed))
    return found


def record_matmul(left: Factor, right: Factor) -> Recording:
    """Its one result is the "gradient" named `matmul`."""
    ops = Recorder()
    inputs = {name: ops.call("input", (), factor.shape, name) for name, factor in (("x", left), ("w", right))}
    a, b = (v.T if factor.is_transposed else v for v, factor in zip(inputs.values(), (left, right), strict=True))
    matmul, no_loss = ops.matmul(a, b), ops.call("number", (), (1, 1), 0.0)
    return Recording(inputs, list(ops.calls.values()), [], {}, no_loss, {"matmul": matmul})
