"""Notes the calls that a network's method makes, and refuses what some back end could not do.

The batch is a symbol, so a shape that fits by coincidence does not pass. A value with the batch along its columns is
always the transpose of one with the batch along its rows, which is all that the compiled back ends take.
"""

from __future__ import annotations

import inspect
import numbers
import sys
from collections.abc import Collection, Hashable
from types import FrameType
from typing import Any, NamedTuple

from handgrad.errors import HandgradError
from handgrad.model.ir import Cut, Graph, Value, shown
from handgrad.model.primitives import FUNCTIONS, MATMULS, MOVES, Shape
from handgrad.model.sizes import Symbol, is_whole

_MOST_VALUES = 10_000
_LARGEST = 3e38  # in fp32


class Facts(NamedTuple):
    power: int | None  # of dloss, to which the value is proportional; None for zero, which fits any
    is_total: bool  # whether it needs a sum over the batch
    is_number: bool  # whether it is made of numbers, dloss and the batch's size alone


class Handle:
    """A value as the network's code holds it."""

    def __init__(self, trace: Trace, value: Value) -> None:
        self._trace, self._value = trace, value


class Trace:
    """The calls of one method, or of forward and then backward. `files` hold the network's code."""

    def __init__(self, batch: Any, files: Collection[str] = ()) -> None:
        self.batch, self.graph, self._files = batch, Graph(), files
        self.facts: dict[Value, Facts] = {}
        self.labels: Value | None = None
        self.factor = "dloss"  # what the traced code calls the factor that every gradient has
        self.frames: dict[FrameType, None] = {}  # of the network's code

    @property
    def method(self) -> str:
        return self.graph.scope

    def call(self, op: str, args: tuple[Value, ...] = (), detail: Hashable = None, shape: Shape | None = None) -> Value:
        line, value = self.look(), self.graph.add(op, args, detail, shape)
        if value in self.facts:
            return value
        if len(self.facts) == _MOST_VALUES:
            raise HandgradError(f"the network has more than {_MOST_VALUES:,} operations; work on whole matrices")
        by_row, facts = any(self.batch in arg.shape for arg in args), [self.facts[arg] for arg in args]
        sums_batch, is_total = by_row and value.shape and self.batch not in value.shape, any(f.is_total for f in facts)
        if self.method in ("predict", "loss", "forward") and (sums_batch or any(arg.op == "batch" for arg in args)):
            fault = "sums over the batch" if sums_batch else "uses the size of the batch"
            raise HandgradError(f"{self.method} {fault}, but a row's loss may depend on that row alone")
        if value.shape.count(self.batch) > 1 or (by_row and (is_total or op in MOVES)):
            raise HandgradError("this mixes the rows of the batch, which may only be summed into a gradient")
        is_number = all(fact.is_number for fact in facts) if args else op in ("number", "batch", "dloss")
        power = _power(value, facts, self.factor)
        value.line, self.facts[value] = line, Facts(power, bool(sums_batch) or is_total, is_number)
        return value

    def look(self) -> int | None:
        """Returns the network's running line, and notes its variables now, since a loop binds a name many times."""
        frame, lines = inspect.currentframe(), []
        while frame:
            if frame.f_code.co_filename in self._files:
                self.frames[frame] = None
                lines.append(frame.f_lineno)
                take_names(frame)
            frame = frame.f_back
        return lines[0] if lines else None

    def is_network_running(self) -> bool:
        """Whether the network's own code called the function that asks."""
        return sys._getframe(2).f_code.co_filename in self._files

    def operand(self, thing: Any) -> Value:
        if isinstance(thing, Handle):
            if thing._trace is not self:
                raise HandgradError(f"{self.method} uses a matrix that another method has left behind")
            return thing._value
        if isinstance(thing, Symbol):
            return self.call("number", (), thing)
        if not isinstance(thing, numbers.Real):
            remedy = "make matrices from x and the parameters"
            raise HandgradError(f"expected a matrix or a number, not {type(thing).__name__}; {remedy}")
        if not abs(float(thing)) < _LARGEST:
            raise HandgradError(f"the number {thing} is not finite in fp32")
        return self.call("number", (), float(thing))

    def is_matrix(self, value: Value) -> bool:
        return bool(value.shape) and not self.facts[value].is_number

    def described(self, value: Value) -> str:
        return "a number" if self.facts[value].is_number else shown(value.shape)

    def matrix(self, function: str, thing: Any) -> Value:
        if not self.is_matrix(a := self.operand(thing)):
            raise HandgradError(f"{function} takes a matrix, not {self.described(a)}")
        if a is self.labels:
            raise HandgradError("y holds labels, which go only to ops.one_hot or f.cross_entropy")
        return a

    # Each of these keeps the batch along the rows.

    def transposed(self, a: Value) -> Value:
        return self.call("transpose", (a,))

    def elementwise(self, op: str, *operands: Any) -> Value:
        args = tuple(map(self.operand, operands))
        if any(arg.shape == () for arg in args):
            return self._of_losses(op, args)
        matrices = [self.matrix(op, thing) for thing, arg in zip(operands, args, strict=True) if self.is_matrix(arg)]
        if not any(a.shape[1] is self.batch for a in matrices) or any(a.shape[0] is self.batch for a in matrices):
            return self.call(op, args)
        return self.transposed(self.call(op, tuple(map(self.transposed, args))))

    def _of_losses(self, op: str, args: tuple[Value, ...]) -> Value:
        """Any other function of a mean would not be a mean over the rows."""
        losses = [arg.shape == () for arg in args]
        is_linear = op in ("+", "-", "negate") or (op == "*" and not all(losses)) or (op == "/" and not losses[1])
        if not is_linear or any(map(self.is_matrix, args)):
            raise HandgradError("a whole batch's loss may only be added to another, or multiplied by a number")
        return self.call(op, args)

    def matmul(self, left: Any, right: Any) -> Value:
        a, b = self.matrix("@", left), self.matrix("@", right)
        if b.shape[1] is self.batch and a.shape[1] == b.shape[0]:
            return self.transposed(self.call("matmul", (self.transposed(b), self.transposed(a))))
        return self.call("matmul", (a, b))

    def reduced(self, op: str, a: Value) -> Value:
        if a.shape[1] is not self.batch:
            return self.call(op, (a,))
        if op == "row_max":
            raise HandgradError("this takes a maximum over the batch, whose rows may only be summed")
        return self.transposed(self.reduced("row_sum" if op == "column_sum" else "column_sum", self.transposed(a)))

    def joined(self, pieces: tuple[Value, ...], axis: int) -> Value:
        if any(piece.shape[axis] is self.batch for piece in pieces):
            raise HandgradError(f"cannot join {' and '.join(shown(p.shape) for p in pieces)} along axis {axis}")
        if all(piece.shape[1] is self.batch for piece in pieces):
            return self.transposed(self.call("join", tuple(map(self.transposed, pieces)), 1))
        return self.call("join", pieces, axis)

    def cut(self, a: Value, parts: tuple[slice, ...]) -> Value:
        if a.shape[1] is self.batch:
            return self.transposed(self.cut(self.transposed(a), parts[::-1]))
        if a.shape[0] is self.batch and parts[0] != slice(None):
            raise HandgradError("this takes some rows of the batch; to take columns, write a[:, start:stop]")
        cuts = tuple(map(_cut, parts, a.shape))
        if any(cut and cut.length < 1 for cut in cuts):
            raise HandgradError(f"this slice of {shown(a.shape)} is empty")
        return self.call("slice", (a,), cuts)


def _cut(part: slice, size: Any) -> Cut | None:
    """Returns `range(size)[part]`, or None for `[:]`. The size and the bounds may be symbols."""
    if part == slice(None):
        return None
    if not any(isinstance(number, Symbol) for number in (size, part.start, part.stop, part.step)):
        kept = range(size)[part]
        return Cut(kept.start, len(kept), kept.step)
    step = int(part.step or 1)
    low, high = (0, size) if step > 0 else (-1, size - 1)

    def place(index: Any, default: Any) -> Any:
        return default if index is None else min(max(index + size if index < 0 else index, low), high)

    first, end = place(part.start, low if step > 0 else high), place(part.stop, high if step > 0 else low)
    span = end - first if step > 0 else first - end
    return Cut(first, span if abs(step) == 1 else (span + (abs(step) - 1)) // abs(step), step)


def take_names(frame: FrameType) -> None:
    for name, thing in frame.f_locals.items():
        if isinstance(thing, Handle):
            thing._value.name = thing._value.name or name
        elif isinstance(thing, Symbol) and is_whole(thing):
            thing.name = thing.name or name


def _power(value: Value, args: list[Facts], factor: str) -> int | None:
    """In fp16, dloss is not 1/B. So a gradient that is not proportional to it could be right in fp32 alone."""
    op = value.op
    if not args:
        return 1 if op == "dloss" else None if (op, value.detail) == ("number", 0) else 0
    first, last = args[0].power, args[-1].power
    if op in ("*", "/", *MATMULS):
        return None if first is None or last is None else first + (-last if op == "/" else last)
    powers = {arg.power for arg in args[op == "if_positive" :]} - {None}
    if len(powers) > 1:
        raise HandgradError(f"one term here has the factor {factor} and another lacks it; every term needs it once")
    if op in FUNCTIONS and not FUNCTIONS[op].is_piecewise_linear:
        if first:
            remedy = f"multiply by {factor} afterwards"
            raise HandgradError(f"this takes {op} of a value that has the factor {factor}; {remedy}")
        return 0
    return powers.pop() if powers else None
