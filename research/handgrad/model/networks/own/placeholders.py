"""What a user's methods compute with: matrices that have shapes and no values, and the functions on them."""

from __future__ import annotations

import functools
import math
import numbers
from collections.abc import Callable
from typing import Any, NoReturn

from handgrad.errors import HandgradError, whole_number
from handgrad.model.networks.own.tracing import BATCH, NUMBER, Call, Handle, Shape, Trace, shown

_ELSEWHERE = {
    "product": "write a @ b",
    "dot": "write a @ b",
    "matmul": "write a @ b",
    "linear": "write a @ w + b",
    "sqrt": "write a ** 0.5",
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
        if function in _names(Derivation)
        else f"build it from {', '.join(_names(Functions))}"
    )
    return HandgradError(f"{library}'s {function} cannot run on every back end; {remedy}")


class Matrix(Handle):
    """Users have `.shape`, `.T`, slices, and `+ - * / ** @`."""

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
        sizes = self._trace.matrix(".shape", self).shape if self._call.op != "labels" else self._call.shape
        return tuple(leaf(self._trace, "batch", "B", NUMBER) if size == BATCH else size for size in sizes)

    @property
    def T(self) -> Matrix:
        return Matrix(self._trace, self._trace.transposed(self._trace.matrix(".T", self)))

    def __neg__(self) -> Matrix:
        return Matrix(self._trace, self._trace.elementwise("negate", self))

    def __abs__(self) -> Matrix:
        return Functions(self._trace).abs(self)

    def __pow__(self, power: Any) -> Matrix:
        if not isinstance(power, numbers.Real) or not math.isfinite(exponent := float(power)) or exponent == 0:
            raise HandgradError("a power must be a number other than 0; otherwise use exp and log")
        if not exponent.is_integer():
            functions = Functions(self._trace)
            return functions.exp(exponent * functions.log(self))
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
        return f"<placeholder for {shown(self._call.shape)}>"


def leaf(trace: Trace, op: str, name: str, shape: Shape) -> Matrix:
    """What a method is given, and does not compute."""
    return Matrix(trace, trace.call(op, (), shape, name))


def _names(functions: type) -> list[str]:
    return [name for name in dir(functions) if not name.startswith("_")]


class Functions:
    """What `f` and `ops` both have. Every public name here and below is promised to users."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace

    def _elementwise(self, op: str, a: Matrix, *rest: Any) -> Matrix:
        self._trace.matrix(op, a)
        return Matrix(self._trace, self._trace.elementwise(op, a, *rest))

    def _reduced(self, op: str, a: Matrix) -> Matrix:
        return Matrix(self._trace, self._trace.reduced(op, self._trace.matrix(op, a)))

    exp = functools.partialmethod(_elementwise, "exp")
    log = functools.partialmethod(_elementwise, "log")
    abs = functools.partialmethod(_elementwise, "abs")
    sigmoid = functools.partialmethod(_elementwise, "sigmoid")
    tanh = functools.partialmethod(_elementwise, "tanh")
    relu = functools.partialmethod(_elementwise, "relu")
    row_sum = functools.partialmethod(_reduced, "row_sum")
    row_max = functools.partialmethod(_reduced, "row_max")
    column_sum = functools.partialmethod(_reduced, "column_sum")

    def if_positive(self, test: Matrix, then: Any, otherwise: Any) -> Matrix:
        return self._elementwise("if_positive", test, then, otherwise)

    def join(self, *pieces: Matrix, axis: int = 1) -> Matrix:
        if len(pieces) < 2:
            raise HandgradError("join takes two matrices or more, as in join(a, b)")
        calls = tuple(self._trace.matrix("join", piece) for piece in pieces)
        return Matrix(self._trace, self._trace.joined(calls, whole_number("axis", axis, least=0, most=1)))

    def _labels(self, function: str, y: Matrix) -> Call:
        if (labels := self._trace.operand(y)).op != "labels":
            raise HandgradError(f'{function} takes the y of a network whose target is "labels"')
        return labels

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        remedy = _ELSEWHERE.get(name, f"it has {', '.join(_names(type(self)))}")
        raise HandgradError(f"{'f' if isinstance(self, Formula) else 'ops'} has no {name}; {remedy}")


class Derivation(Functions):
    """`ops`."""

    def one_hot(self, y: Matrix, classes: int) -> Matrix:
        labels, count = self._labels("one_hot", y), whole_number("the number of classes", classes, least=2)
        return Matrix(self._trace, self._trace.call("one_hot", (labels,), (BATCH, count), count))


class Formula(Functions):
    """`f`."""

    def _mean(self, op: str, a: Matrix, *rest: Call) -> Matrix:
        if (rows := self._trace.matrix(op, a)).shape[0] != BATCH:
            raise HandgradError(f"{op} takes a matrix with a row for each sample, not {shown(rows.shape)}")
        return Matrix(self._trace, self._trace.call(op, (rows, *rest), ()))

    def mean_squares(self, a: Matrix) -> Matrix:
        return self._mean("mean_squares", a)

    def mean_sum(self, a: Matrix) -> Matrix:
        return self._mean("mean_sum", a)

    def cross_entropy(self, scores: Matrix, y: Matrix) -> Matrix:
        return self._mean("cross_entropy", scores, self._labels("cross_entropy", y))
