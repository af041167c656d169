"""Which part of its operands a window of a value needs. A window is a range along one axis, and all of the other."""

from typing import NamedTuple

from handgrad.model import Matrices, Matrix, Ops, Program, Value, trace_program
from handgrad.model.primitives import ELEMENTWISE, ROW_REDUCTIONS, Shape

Axis = int | None  # None is the whole value
Window = tuple[Value, Axis]
SUMMED = 2  # the axis that a matmul or a sum runs over: the value is then the sum, or the maximum, of its windows
OUTPUTS = frozenset({"result", "total"})  # ops that only name their operand; a total is summed over micro-batches


def operand_axes(value: Value, axis: Axis) -> tuple[Axis, ...] | None:
    """Returns the window's axis in each operand, or None if the value must be computed whole, and then cut."""
    args, op = value.args, value.op
    if axis is None:
        return (None,) * len(args)
    if op == "matmul":
        return ((0, None), (None, 1), (1, 0))[axis]
    if op in ROW_REDUCTIONS:
        return {0: (0,), SUMMED: (1,)}.get(axis)
    if op == "column_sum":
        return {1: (1,), SUMMED: (0,)}.get(axis)
    if axis == SUMMED or not args:
        return None
    if op == "transpose":
        return (1 - axis,)
    keeps_axis = (
        (op == "slice" and value.detail[axis] is None)
        or (op == "join" and value.detail != axis)
        or (op == "shift" and axis == 1)
    )
    if keeps_axis or op in ELEMENTWISE or op in OUTPUTS:
        return tuple(axis if arg.shape[axis] == value.shape[axis] else None for arg in args)
    return None


def length(value: Value, axis: int) -> int:
    if axis != SUMMED:
        return value.shape[axis]
    return value.args[0].shape[0 if value.op == "column_sum" else 1]


def blocks_of(width: int, columns: int) -> list[range]:
    return [range(start, min(start + columns, width)) for start in range(0, width, columns)]


class Factor(NamedTuple):
    shape: Shape  # as it lies in memory
    is_transposed: bool


def factor_windows(matmul: Value, axis: Axis) -> list[tuple[Window, bool]]:
    """Returns what a window of a matmul reads, and whether that is transposed, which a kernel does with no copy."""
    found = []
    for value, own in zip(matmul.args, operand_axes(matmul, axis) or (), strict=True):
        is_transposed = value.op == "transpose"
        window = (value.args[0], None if own is None else 1 - own) if is_transposed else (value, own)
        found.append((window, is_transposed))
    return found


def matmul_program(left: Factor, right: Factor) -> Program:
    """Returns one matmul as a program of its own, so that a compiled back end can serve a pass over blocks."""

    def multiply(_: Ops, x: Matrix, w: Matrix) -> Matrices:
        return {"out": (x.T if left.is_transposed else x) @ (w.T if right.is_transposed else w)}

    return trace_program(multiply, {"x": left.shape, "w": right.shape})
