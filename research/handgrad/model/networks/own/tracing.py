"""The calls that a user's method makes, with their shapes. It refuses what some back end could not do.

The batch is a size of its own, so a shape that fits by coincidence does not pass. A value with the batch along its
columns is always the transpose of one with the batch along its rows, which is all that the compiled back ends take.
"""

from __future__ import annotations

import inspect
import numbers
from collections.abc import Collection, Hashable
from dataclasses import dataclass
from types import FrameType
from typing import Any

from handgrad.errors import HandgradError

BATCH: Any = "B"
Shape = tuple[Any, ...]  # of a matrix; or () for a whole batch's loss
NUMBER: Shape = (None,)
_MOST_CALLS = 1000
_LARGEST = 3e38  # in fp32


def shown(shape: Shape) -> str:
    return "a number" if shape == NUMBER else f"[{', '.join(map(str, shape))}]" if shape else "the whole batch's loss"


@dataclass(eq=False)
class Call:
    op: str
    args: tuple[Call, ...]
    shape: Shape
    detail: Any
    line: int | None
    method: str
    power: int | None  # of dloss, to which the value is proportional; None for zero, which fits any
    is_total: bool  # whether it needs a sum over the batch
    name: str = ""


class Handle:
    """A call as the user's code holds it."""

    def __init__(self, trace: Trace, call: Call) -> None:
        self._trace, self._call = trace, call


class Trace:
    """The calls of one method, or of forward and then backward."""

    def __init__(self, files: Collection[str]) -> None:
        self.method = ""
        self.calls: list[Call] = []
        self.frames: dict[FrameType, None] = {}  # of the user's code
        self._files = files
        self._known: dict[Hashable, Call] = {}

    def call(self, op: str, args: tuple[Call, ...], shape: Shape, detail: Hashable = None) -> Call:
        line, key = self._look(), (self.method, op, args, detail)
        if key in self._known:
            return self._known[key]
        if len(self.calls) == _MOST_CALLS:
            raise HandgradError(f"the network has more than {_MOST_CALLS:,} operations; work on whole matrices")
        by_row = any(BATCH in arg.shape for arg in args)
        sums_batch, is_total = by_row and BATCH not in shape and shape != (), any(arg.is_total for arg in args)
        if self.method != "backward" and (sums_batch or any(arg.op == "batch" for arg in args)):
            fault = "sums over the batch" if sums_batch else "uses the size of the batch"
            raise HandgradError(f"{self.method} {fault}, but a row's loss may depend on that row alone")
        if shape.count(BATCH) > 1 or (by_row and is_total):
            raise HandgradError("this mixes the rows of the batch, which may only be summed into a gradient")
        made = Call(op, args, shape, detail, line, self.method, _power(op, args, detail), sums_batch or is_total)
        self.calls.append(self._known.setdefault(key, made))
        return made

    def _look(self) -> int | None:
        """The user's line that is running. Their variables are noted now, since a loop binds a name many times."""
        frame, lines = inspect.currentframe(), []
        while frame:
            if frame.f_code.co_filename in self._files:
                self.frames[frame] = None
                lines.append(frame.f_lineno)
                take_names(frame)
            frame = frame.f_back
        return lines[0] if lines else None

    def operand(self, thing: Any) -> Call:
        if isinstance(thing, Handle):
            if thing._trace is not self:
                raise HandgradError(f"{self.method} uses a matrix that another method has left behind")
            return thing._call
        if not isinstance(thing, numbers.Real):
            raise HandgradError(
                f"expected a matrix or a number, not {type(thing).__name__}; make matrices from x and the parameters"
            )
        if not abs(float(thing)) < _LARGEST:
            raise HandgradError(f"the number {thing} is not finite in fp32")
        return self.call("number", (), NUMBER, float(thing))

    def matrix(self, function: str, thing: Any) -> Call:
        if len((a := self.operand(thing)).shape) != 2:
            raise HandgradError(f"{function} takes a matrix, not {shown(a.shape)}")
        if a.op == "labels":
            raise HandgradError("y holds labels, which go only to ops.one_hot or f.cross_entropy")
        return a

    # Each of these keeps the batch along the rows

    def transposed(self, a: Call) -> Call:
        if len(a.shape) != 2 or a.shape == (1, 1):
            return a
        return a.args[0] if a.op == "transpose" else self.call("transpose", (a,), a.shape[::-1])

    def elementwise(self, op: str, *operands: Any) -> Call:
        args = tuple(map(self.operand, operands))
        if any(arg.shape == () for arg in args):
            return self._of_losses(op, args)
        shapes = [
            self.matrix(op, thing).shape for thing, arg in zip(operands, args, strict=True) if len(arg.shape) == 2
        ]
        if not shapes:
            return self.call(op, args, NUMBER)
        sizes = [{shape[axis] for shape in shapes} - {1} or {1} for axis in (0, 1)]
        if any(len(choices) > 1 for choices in sizes):
            raise HandgradError(f"the shapes do not fit for {op}: {' and '.join(map(shown, shapes))}")
        rows, columns = (choices.pop() for choices in sizes)
        if columns == BATCH:
            return self.transposed(self.call(op, tuple(map(self.transposed, args)), (columns, rows)))
        return self.call(op, args, (rows, columns))

    def _of_losses(self, op: str, args: tuple[Call, ...]) -> Call:
        """Any other function of a mean would not be a mean over the rows."""
        shapes = [arg.shape for arg in args]
        allowed = {"*": [[(), NUMBER], [NUMBER, ()]], "/": [[(), NUMBER]], "negate": [[()]]}
        if not (shapes in allowed.get(op, []) or (op in "+-" and all(len(shape) < 2 for shape in shapes))):
            raise HandgradError("a whole batch's loss may only be added to another, or multiplied by a number")
        return self.call(op, args, ())

    def matmul(self, left: Any, right: Any) -> Call:
        a, b = self.matrix("@", left), self.matrix("@", right)
        if a.shape[1] != b.shape[0]:
            raise HandgradError(f"the shapes do not fit for @: {shown(a.shape)} and {shown(b.shape)}")
        if b.shape[1] == BATCH:
            flipped = self.call("matmul", (self.transposed(b), self.transposed(a)), (BATCH, a.shape[0]))
            return self.transposed(flipped)
        return self.call("matmul", (a, b), (a.shape[0], b.shape[1]))

    def reduced(self, op: str, a: Call) -> Call:
        if a.shape[1] == BATCH:
            if op == "row_max":
                raise HandgradError("this takes a maximum over the batch, whose rows may only be summed")
            other = "row_sum" if op == "column_sum" else "column_sum"
            return self.transposed(self.reduced(other, self.transposed(a)))
        shape = (1, a.shape[1]) if op == "column_sum" else (a.shape[0], 1)
        return a if shape == a.shape else self.call(op, (a,), shape)

    def joined(self, pieces: tuple[Call, ...], axis: int) -> Call:
        if len({piece.shape[1 - axis] for piece in pieces}) > 1 or any(p.shape[axis] == BATCH for p in pieces):
            raise HandgradError(f"cannot join {' and '.join(shown(p.shape) for p in pieces)} along axis {axis}")
        along, across = sum(piece.shape[axis] for piece in pieces), pieces[0].shape[1 - axis]
        if across == BATCH and axis == 0:
            return self.transposed(self.joined(tuple(map(self.transposed, pieces)), 1))
        return self.call("join", pieces, (across, along) if axis else (along, across), axis)

    def cut(self, a: Call, parts: tuple[slice, ...]) -> Call:
        if a.shape[1] == BATCH:
            return self.transposed(self.cut(self.transposed(a), parts[::-1]))
        if a.shape[0] == BATCH and parts[0] != slice(None):
            raise HandgradError("this takes some rows of the batch; to take columns, write a[:, start:stop]")
        spans = [None if size == BATCH else range(size)[part] for size, part in zip(a.shape, parts, strict=True)]
        shape = tuple(BATCH if span is None else len(span) for span in spans)
        if 0 in shape:
            raise HandgradError(f"this slice of {shown(a.shape)} is empty")
        detail = tuple(
            None if span is None or span == range(size) else (span[0], len(span), span.step if len(span) > 1 else 1)
            for size, span in zip(a.shape, spans, strict=True)
        )
        return self.call("slice", (a,), shape, detail) if any(detail) else a


def take_names(frame: FrameType) -> None:
    for name, thing in frame.f_locals.items():
        if isinstance(thing, Handle):
            thing._call.name = thing._call.name or name


def _power(op: str, args: tuple[Call, ...], detail: Any) -> int | None:
    """In fp16, dloss is not 1/B. So a gradient that is not proportional to it could be right in fp32 alone."""
    if not args:
        return 1 if op == "dloss" else None if (op, detail) == ("number", 0) else 0
    first, last = args[0].power, args[-1].power
    if op in ("*", "matmul", "/"):
        return None if first is None or last is None else first + (-last if op == "/" else last)
    powers = {arg.power for arg in args[op == "if_positive" :]} - {None}
    if len(powers) > 1:
        raise HandgradError("one term here has the factor dloss and another lacks it; every term needs it once")
    if op in ("exp", "log", "sigmoid", "tanh"):
        if first:
            raise HandgradError(f"this takes {op} of a value that has the factor dloss; multiply by dloss afterwards")
        return 0
    return powers.pop() if powers else None
