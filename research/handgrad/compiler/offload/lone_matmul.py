"""One matmul as a program of its own, so that a compiled back end can serve a pass over blocks."""

from typing import NamedTuple

from handgrad.compiler.offload.windows import Axis, Window, operand_axes
from handgrad.model.contract import trace_program
from handgrad.model.ir import Program, Value
from handgrad.model.ops import Matrices, Matrix, Ops
from handgrad.model.primitives import Shape


class Factor(NamedTuple):
    shape: Shape  # as it lies in memory
    is_transposed: bool


def factor_windows(matmul: Value, axis: Axis) -> list[tuple[Window, bool]]:
    """What a window of a matmul reads, and whether that is then transposed: a kernel does so without a copy."""
    found = []
    for value, own in zip(matmul.args, operand_axes(matmul, axis) or (), strict=True):
        is_transposed = value.op == "transpose"
        window = (value.args[0], None if own is None else 1 - own) if is_transposed else (value, own)
        found.append((window, is_transposed))
    return found


def matmul_program(left: Factor, right: Factor) -> Program:
    def multiply(_: Ops, x: Matrix, w: Matrix) -> Matrices:
        return {"out": (x.T if left.is_transposed else x) @ (w.T if right.is_transposed else w)}

    return trace_program(multiply, {"x": left.shape, "w": right.shape})
