"""The op language: the matrices and the functions that a network's methods compute with. All of it is public."""

from __future__ import annotations

import functools
import math
import numbers
from collections.abc import Callable
from typing import Any, NoReturn, TypeAlias

from handgrad.errors import HandgradError, checked_rate, whole_number
from handgrad.model import dropout
from handgrad.model.ir import Value, shown
from handgrad.model.primitives import FUNCTIONS
from handgrad.model.sizes import checked_size as _size
from handgrad.model.tracer import Handle, Trace

_MOST_SITES = 64
_ELSEWHERE = {
    "product": "write a @ b",
    "dot": "write a @ b",
    "matmul": "write a @ b",
    "linear": "write a @ w + b",
    "square": "write a ** 2",
    "transpose": "write a.T",
    "sum": "use row_sum or column_sum",
    "mean": "use row_sum, and divide by the number of columns",
    "max": "use row_max",
    "maximum": "use relu or if_positive",
    "where": "use if_positive",
    "concatenate": "use join",
}


def _operator(op: str, reflected: bool = False) -> Callable[[Matrix, Any], Matrix]:
    def method(self: Matrix, other: Any) -> Matrix:
        trace, pair = self._trace, (other, self) if reflected else (self, other)
        if op == "/" and isinstance(pair[1], numbers.Real) and pair[1] == 0:
            raise HandgradError("this divides by zero")
        return Matrix(trace, trace.matmul(*pair) if op == "@" else trace.elementwise(op, *pair))

    return method


def _refusal(words: str) -> Callable[..., Any]:
    def method(*_: Any) -> NoReturn:
        raise HandgradError(words)

    return method


def _foreign(library: str, function: str) -> HandgradError:
    remedy = _ELSEWHERE.get(function) or (
        f"use ops.{function}, or f.{function} in the plain formula"
        if function in _NAMES
        else f"build it from {', '.join(_NAMES)}"
    )
    return HandgradError(f"{library}'s {function} cannot run on every back end; {remedy}")


class Matrix(Handle):
    """A placeholder with a shape and no values. It has `.shape`, `.T`, slices, and `+ - * / ** @`."""

    __add__, __sub__, __mul__, __truediv__, __matmul__ = map(_operator, "+-*/@")
    __radd__, __rsub__, __rmul__, __rtruediv__, __rmatmul__ = (_operator(op, reflected=True) for op in "+-*/@")
    __bool__ = __lt__ = __le__ = __gt__ = __ge__ = __eq__ = __ne__ = _refusal(
        "a matrix cannot be compared, or tested by `if`; use if_positive(test, then, otherwise)"
    )
    __float__ = __int__ = __index__ = __array__ = _refusal(
        "this needs a value, and here a matrix or the batch's size is only a placeholder; use the functions of ops or f"
    )
    __iter__ = __len__ = _refusal("a matrix cannot be taken row by row; use .shape, row_sum or column_sum")
    __setitem__ = _refusal("a matrix cannot be changed in place; build a new one with join or if_positive")

    @property
    def shape(self) -> tuple[Any, ...]:
        trace = self._trace
        sizes = (self._value if self._value is trace.labels else trace.matrix(".shape", self)).shape
        return tuple(Matrix(trace, trace.call("batch", (), "B")) if size is trace.batch else size for size in sizes)

    @property
    def T(self) -> Matrix:
        return Matrix(self._trace, self._trace.transposed(self._trace.matrix(".T", self)))

    def reshape(self, rows: int, columns: int) -> Matrix:
        """Reshapes a parameter. Every use of it must then have this shape, and so must its gradient."""
        trace, shape = self._trace, (_size("rows", rows), _size("columns", columns))
        source = self._value.args[0] if self._value.op == "row" else self._value
        if source.op != "input" or trace.batch in source.shape:
            raise HandgradError("only a parameter can be reshaped; for groups of columns, use group_dot")
        if math.prod(source.shape) != math.prod(shape):
            raise HandgradError(f"{shown(source.shape)} cannot be reshaped to {shown(shape)}")
        return Matrix(trace, trace.call("reshape", (source,), shape=shape))

    def __neg__(self) -> Matrix:
        return Matrix(self._trace, self._trace.elementwise("negate", self))

    def __abs__(self) -> Matrix:
        return Ops(self._trace).abs(self)

    def __pow__(self, power: Any) -> Matrix:
        if not isinstance(power, numbers.Real) or not math.isfinite(exponent := float(power)) or exponent == 0:
            raise HandgradError("a power must be a number other than 0; otherwise use exp and log")
        if not exponent.is_integer():
            ops = Ops(self._trace)
            return ops.exp(exponent * ops.log(self))
        if exponent < 0:
            return 1 / self**-exponent
        if exponent == 1:
            return self
        half = self ** (exponent // 2)
        return half * half * self if exponent % 2 else half * half

    def __getitem__(self, index: Any) -> Matrix:
        parts = index if isinstance(index, tuple) else (index, slice(None))
        if len(parts) != 2 or not all(isinstance(part, slice) for part in parts):
            raise HandgradError("every value is a matrix, so it takes only slices; for column k, write a[:, k:k + 1]")
        return Matrix(self._trace, self._trace.cut(self._trace.matrix("a slice", self), parts))

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        remedy = _ELSEWHERE.get(name, "it has .shape, .T, slices and + - * / ** @")
        raise HandgradError(f"a matrix has no .{name}; {remedy}")

    def __array_ufunc__(self, function: Any, method: str, *operands: Any, **options: Any) -> Matrix:
        """NumPy's numbers, such as np.sqrt(2), come here with their operators."""
        op = {"add": "+", "subtract": "-", "multiply": "*", "divide": "/"}.get(function.__name__)
        if op is None or method != "__call__" or options:
            raise _foreign("NumPy", function.__name__.replace("absolute", "abs"))
        plain = [a.item() if type(a).__name__ == "ndarray" and a.ndim == 0 else a for a in operands]
        return Matrix(self._trace, self._trace.elementwise(op, *plain))

    def __array_function__(self, function: Any, *_: Any) -> NoReturn:
        raise _foreign("NumPy", function.__name__)

    @classmethod
    def __torch_function__(cls, function: Any, *_: Any, **__: Any) -> NoReturn:
        raise _foreign("PyTorch", function.__name__)

    def __repr__(self) -> str:
        return f"<placeholder for {self._trace.described(self._value)}>"


Matrices: TypeAlias = dict[str, Matrix]


class Ops:
    """What a method is given as `f` or `ops`. Besides these methods, it has each of the table's `FUNCTIONS`."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace

    def __getattr__(self, name: str) -> Callable[[Matrix], Matrix]:
        if name in FUNCTIONS:
            return functools.partial(self._function, name)
        if name.startswith("_"):
            raise AttributeError(name)
        remedy = _ELSEWHERE.get(name, f"it has {', '.join(_NAMES)}")
        raise HandgradError(f"{'f' if self._trace.method in _PLAIN else 'ops'} has no {name}; {remedy}")

    def if_positive(self, test: Matrix, then: Matrix | float, otherwise: Matrix | float) -> Matrix:
        return self._elementwise("if_positive", test, then, otherwise)

    def row_sum(self, a: Matrix) -> Matrix:
        """Sums each row of [R, C], which gives [R, 1]."""
        return self._reduced("row_sum", a)

    def row_max(self, a: Matrix) -> Matrix:
        return self._reduced("row_max", a)

    def column_sum(self, a: Matrix) -> Matrix:
        """Sums each column of [R, C], which gives [1, C]. If the rows are samples, this sums over the batch."""
        return self._reduced("column_sum", a)

    def join(self, *pieces: Matrix, axis: int = 1) -> Matrix:
        """Puts the pieces side by side (axis 1), or one below another (axis 0)."""
        if len(pieces) == 1 and isinstance(pieces[0], Matrix):
            return pieces[0]
        if len(pieces) < 2:
            raise HandgradError("join takes each matrix as an argument, as in join(a, b)")
        values = tuple(self._trace.matrix("join", piece) for piece in pieces)
        return Matrix(self._trace, self._trace.joined(values, whole_number("axis", axis, least=0, most=1)))

    def group_dot(self, x: Matrix, w: Matrix) -> Matrix:
        """`z[r, k] = Σ_j x[r, k g + j] w[k, j]`, for `x` [B, m g] and `w` [m, g], or [1, g] if the groups share it."""
        return self._call("group_dot", self._samples("group_dot", x), self._weights("group_dot", w))

    def group_outer(self, x: Matrix, dz: Matrix) -> Matrix:
        """`dw[k, j] = Σ_r x[r, k g + j] dz[r, k]`, for `x` [B, m g] and `dz` [B, m]: the gradient of `group_dot`."""
        return self._call("group_outer", *(self._samples("group_outer", a) for a in (x, dz)))

    def shift_rows(self, w: Matrix, by: int, rows: int) -> Matrix:
        """`out[i] = w[i − by]` for `i < rows`, and zero where `w` has no such row."""
        weights, by = self._weights("shift_rows", w), whole_number("by", by, least=-(2**31))
        return self._call("shift", weights, detail=by, shape=(_size("rows", rows), weights.shape[1]))

    def roll_columns(self, w: Matrix, step: int, columns: int) -> Matrix:
        """`out[i, k] = w[(i − step k) mod R, k]` for `k < columns ≤ R` and `step` ±1. A single column is reused."""
        (rows, width), columns = (weights := self._weights("roll_columns", w)).shape, _size("columns", columns)
        if step not in (1, -1) or width not in (1, columns) or columns > rows:
            raise HandgradError("roll_columns takes a step of 1 or -1, and [R, 1] or [R, columns] with columns ≤ R")
        return self._call("roll", weights, detail=int(step), shape=(rows, columns))

    def dropout(self, a: Matrix, rate: float, site: int = 0) -> Matrix:
        """`a` times the site's mask, divided by `1 − rate`. It is linear, so backward applies it to the gradient.

        A mask follows from the step's seed, the site, the row and the column. Prediction applies no dropout.
        """
        return self._call("dropout", self._samples("dropout", a), detail=(_site(site), checked_rate(rate)))

    # These three are for forward and backward.

    def dropout_mask(self, a: Matrix, rate: float, site: int = 0) -> Matrix:
        """1 where `dropout` would keep a value of `a`, and 0 elsewhere."""
        self._require_derivation("dropout_mask", "use f.dropout")
        shape, threshold = self._samples("dropout_mask", a).shape, dropout.threshold(checked_rate(rate))
        return self._call("dropout_keep", detail=(_site(site), threshold), shape=shape)

    def one_hot(self, y: Matrix, classes: int) -> Matrix:
        self._require_derivation("one_hot", "use f.cross_entropy")
        return self._call("one_hot", self._labels("one_hot", y), detail=_size("the number of classes", classes, 2))

    def column_index(self, columns: int) -> Matrix:
        """The row [0, 1, …, columns − 1]."""
        self._require_derivation("column_index", "use slices and f.join")
        return self._call("column_index", shape=(1, _size("columns", columns)))

    # These three end the plain loss.

    def mean_squares(self, a: Matrix) -> Matrix:
        """Σ a² / B."""
        return self._call("mean_squares", self._samples("mean_squares", a))

    def mean_sum(self, a: Matrix) -> Matrix:
        """Σ a / B."""
        return self._call("mean_sum", self._samples("mean_sum", a))

    def cross_entropy(self, scores: Matrix, y: Matrix) -> Matrix:
        return self._call("cross_entropy", self._samples("cross_entropy", scores), self._labels("cross_entropy", y))

    def _call(self, op: str, *args: Value, detail: Any = None, shape: Any = None) -> Matrix:
        return Matrix(self._trace, self._trace.call(op, args, detail, shape))

    def _function(self, name: str, *args: Any, **options: Any) -> Matrix:
        if len(args) != 1 or options:
            raise HandgradError(f"{name} takes one matrix and nothing else, as in {name}(z)")
        return self._elementwise(name, *args)

    def _elementwise(self, op: str, a: Matrix, *rest: Any) -> Matrix:
        self._trace.matrix(op, a)
        return Matrix(self._trace, self._trace.elementwise(op, a, *rest))

    def _reduced(self, op: str, a: Matrix) -> Matrix:
        return Matrix(self._trace, self._trace.reduced(op, self._trace.matrix(op, a)))

    def _samples(self, function: str, a: Matrix) -> Value:
        if (value := self._trace.matrix(function, a)).shape[0] is not self._trace.batch:
            raise HandgradError(f"{function} takes a matrix with a row for each sample, not {shown(value.shape)}")
        return value

    def _weights(self, function: str, w: Matrix) -> Value:
        if self._trace.batch in (value := self._trace.matrix(function, w)).shape:
            raise HandgradError(f"{function} takes weights or their gradient, not {shown(value.shape)}")
        return value

    def _labels(self, function: str, y: Matrix) -> Value:
        if (labels := self._trace.operand(y)) is not self._trace.labels:
            raise HandgradError(f'{function} takes the y of a network whose target is "labels"')
        return labels

    def _require_derivation(self, function: str, remedy: str) -> None:
        if self._trace.method in _PLAIN:
            raise HandgradError(f"{function} is for forward and backward; in {self._trace.method}, {remedy}")


def _site(site: object) -> int:
    return whole_number("site", site, least=0, most=_MOST_SITES - 1)


_PLAIN = ("predict", "loss")
_NAMES = sorted([*FUNCTIONS, *(name for name in vars(Ops) if not name.startswith("_"))])
