"""Runs a derivation on shape-only placeholders, and lists the op calls that it makes."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

from handgrad.errors import HandgradError
from handgrad.model import dropout
from handgrad.model.derivation import run_backward, run_forward
from handgrad.model.networks.base import Network
from handgrad.model.ops import Matrix, Ops
from handgrad.model.precision import Precision

Shape = tuple[int, int]

VIEWS = frozenset({"transpose", "slice"})  # the same memory, under other strides
MOVES = frozenset({"shift", "roll"})  # the same memory, under a map of rows that strides cannot express
ROW_REDUCTIONS = frozenset({"row_sum", "row_max"})
SUMS = ROW_REDUCTIONS | {"column_sum"}
MATMULS = frozenset({"matmul", "group_dot", "group_outer"})
ARITHMETIC = frozenset({"+", "-", "*", "/", "negate", "if_positive", "exp", "log", "abs", "sigmoid", "tanh", "relu"})
ELEMENTWISE = ARITHMETIC | {"number", "column_index", "dropout_keep"}


@dataclass(frozen=True, eq=False)
class Value:
    """The result of one op call. `detail` holds what is not a matrix: a name, a number, or the ranges of a slice."""

    op: str
    args: tuple[Value, ...] = field(repr=False)
    shape: Shape
    detail: Any
    recorder: Recorder = field(repr=False)

    @property
    def T(self) -> Value:
        return self.args[0] if self.op == "transpose" else self.recorder.call("transpose", (self,), self.shape[::-1])

    def __getitem__(self, index: slice | tuple[slice, slice]) -> Value:
        return self.recorder.cut(self, index if isinstance(index, tuple) else (index, slice(None)))

    def __neg__(self) -> Value:
        return self.recorder.elementwise("negate", self)

    def __add__(self, other: Matrix) -> Value:
        return self.recorder.elementwise("+", self, other)

    def __radd__(self, other: float) -> Value:
        return self.recorder.elementwise("+", other, self)

    def __sub__(self, other: Matrix) -> Value:
        return self.recorder.elementwise("-", self, other)

    def __rsub__(self, other: float) -> Value:
        return self.recorder.elementwise("-", other, self)

    def __mul__(self, other: Matrix) -> Value:
        return self.recorder.elementwise("*", self, other)

    def __rmul__(self, other: float) -> Value:
        return self.recorder.elementwise("*", other, self)

    def __truediv__(self, other: Matrix) -> Value:
        return self.recorder.elementwise("/", self, other)

    def __rtruediv__(self, other: float) -> Value:
        return self.recorder.elementwise("/", other, self)


class Recorder(Ops):
    """Ops that compute nothing. A call that repeats an earlier one returns the earlier value."""

    def __init__(self) -> None:
        self.calls: dict[Hashable, Value] = {}

    def call(self, op: str, args: tuple[Value, ...], shape: Shape, detail: Hashable = None) -> Value:
        key = (op, args, shape, detail, type(detail))  # the type keeps the numbers 1 and 1.0 apart
        return self.calls.setdefault(key, Value(op, args, shape, detail, self))

    def cut(self, a: Value, slices: tuple[slice, slice]) -> Value:
        rows, columns = (range(size)[part] for size, part in zip(a.shape, slices, strict=True))
        return self.call("slice", (a,), (len(rows), len(columns)), (rows, columns))

    def elementwise(self, op: str, *operands: Matrix) -> Value:
        args = tuple(a if isinstance(a, Value) else self.call("number", (), (1, 1), a) for a in operands)
        rows, columns = (max(a.shape[axis] for a in args) for axis in (0, 1))
        _require(all(a.shape[0] in (1, rows) and a.shape[1] in (1, columns) for a in args), op, args)
        return self.call(op, args, (rows, columns))

    def matmuls(self, *pairs: tuple[Value, Value]) -> tuple[Value, ...]:
        operands = tuple(operand for pair in pairs for operand in pair)
        (rows, depth), columns = operands[0].shape, operands[1].shape[1]
        _require(all((a.shape, b.shape) == ((rows, depth), (depth, columns)) for a, b in pairs), "matmul", operands)
        return tuple(self.call("matmul", operands, (rows, columns), index) for index in range(len(pairs)))

    def group_dot(self, x: Value, w: Value) -> Value:
        groups, rest = divmod(x.shape[1], w.shape[1])
        _require(rest == 0 and w.shape[0] in (1, groups), "group_dot", (x, w))
        return self.call("group_dot", (x, w), (x.shape[0], groups))

    def group_outer(self, x: Value, dz: Value) -> Value:
        size, rest = divmod(x.shape[1], dz.shape[1])
        _require(rest == 0 and x.shape[0] == dz.shape[0], "group_outer", (x, dz))
        return self.call("group_outer", (x, dz), (dz.shape[1], size))

    def row_sum(self, a: Value) -> Value:
        return a if a.shape[1] == 1 else self.call("row_sum", (a,), (a.shape[0], 1))

    def row_max(self, a: Value) -> Value:
        return a if a.shape[1] == 1 else self.call("row_max", (a,), (a.shape[0], 1))

    def column_sum(self, a: Value) -> Value:
        return self.call("column_sum", (a,), (1, a.shape[1]))

    def join(self, *pieces: Value, axis: int = 1) -> Value:
        along, across = sum(piece.shape[axis] for piece in pieces), pieces[0].shape[1 - axis]
        _require(all(piece.shape[1 - axis] == across for piece in pieces), "join", pieces)
        return self.call("join", pieces, (across, along) if axis else (along, across), axis)

    def shift_rows(self, a: Value, by: int, rows: int) -> Value:
        return self.call("shift", (a,), (rows, a.shape[1]), by)

    def roll_columns(self, a: Value, step: int, columns: int) -> Value:
        _require(a.shape[1] in (1, columns) and columns <= a.shape[0] and abs(step) == 1, "roll_columns", (a,))
        return self.call("roll", (a,), (a.shape[0], columns), step)

    def apply(self, function: str, a: Value) -> Value:
        return self.elementwise(function, a)

    def if_positive(self, test: Value, then: Matrix, otherwise: Matrix) -> Value:
        return self.elementwise("if_positive", test, then, otherwise)

    def column_index(self, columns: int) -> Value:
        return self.call("column_index", (), (1, columns))

    def dropout_keep(self, shape: Shape, site: int, rate: float) -> Value:
        return self.call("dropout_keep", (), shape, (site, dropout.threshold(rate)))


def _require(condition: bool, op: str, args: tuple[Value, ...]) -> None:
    if not condition:
        raise HandgradError(f"the derivation gives {op!r} shapes that do not fit: {[a.shape for a in args]}")


@dataclass(frozen=True)
class Recording:
    """One network at one batch size: its op calls in order, each after its arguments."""

    inputs: dict[str, Value]  # x, y (if there is one), then the parameters
    forward: list[Value]
    backward: list[Value]
    saved: dict[Value, str]  # with the key that each was saved under
    loss: Value
    grads: dict[str, Value]


def placeholders(net: Network, batch: int, ops: Recorder) -> dict[str, Value]:
    targets = {} if net.target == "input" else {"y": (batch, net.target_columns)}
    shapes = {"x": (batch, net.n), **targets, **net.matrix_shapes}
    return {name: ops.call("input", (), shape, name) for name, shape in shapes.items()}


def record(net: Network, batch: int, precision: Precision, ops: Recorder | None = None) -> Recording:
    ops = ops or Recorder()
    inputs = placeholders(net, batch, ops)
    params = {name: inputs[name] for name in net.shapes}
    loss, saved = run_forward(net, ops, params, inputs["x"], inputs.get("y"))
    forward_calls = len(ops.calls)
    grads = run_backward(net, ops, params, inputs["x"], saved, precision)
    for name, param in params.items():
        _require(grads[name].shape == param.shape, f"the gradient of {name}", (grads[name], param))
    calls = list(ops.calls.values())
    return Recording(
        inputs,
        calls[:forward_calls],
        calls[forward_calls:],
        {value: name for name, value in saved.items()},
        loss,
        {name: grads[name] for name in params},
    )
