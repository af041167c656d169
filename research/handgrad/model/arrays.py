"""The primitives on arrays. This class serves NumPy, and JAX and PyTorch subclass it with their usual functions."""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, TypeAlias

import numpy as np

from handgrad.model import dropout
from handgrad.model.ir import Cut
from handgrad.model.primitives import FUNCTIONS

Array: TypeAlias = Any
Arrays: TypeAlias = dict[str, Array]

OPERATORS: dict[str, Callable[..., Array]] = {"+": operator.add, "-": operator.sub, "*": operator.mul}
OPERATORS |= {"/": operator.truediv, "negate": operator.neg, "transpose": lambda a: a.T, "row": lambda a: a[None, :]}


def functions_of(library: str, **modules: Any) -> Mapping[str, Callable[[Array], Array]]:
    """Turns one library's column of the table of functions into Python functions."""
    return {name: eval(f"lambda z: {getattr(row, library).format('z')}", modules) for name, row in FUNCTIONS.items()}


class ArrayOps:
    """A method has its primitive's name. It takes the operands, and then the step's detail if that is not None."""

    xp: Any = np
    functions: ClassVar[Mapping[str, Callable[..., Array]]] = functions_of("numpy", np=np, math=math)

    def __init__(self, keys: Any = None, dtype: Any = np.float32) -> None:
        """`keys` holds each dropout site's pair of keys, as uint32. With none, dropout is off, as in prediction."""
        self.keys, self.dtype = keys, dtype

    def apply(self, op: str, args: Sequence[Array], detail: Any) -> Array:
        if op in OPERATORS:
            return OPERATORS[op](*args)
        if op in FUNCTIONS:
            return self.function(op, *args)
        if op == "number":
            return detail
        method = getattr(self, op)
        return method(*args) if detail is None else method(*args, detail)

    def function(self, name: str, z: Array) -> Array:
        return self.functions[name](z)

    def if_positive(self, test: Array, then: Array, otherwise: Array) -> Array:
        return self.xp.where(test > 0, then, otherwise).astype(self.xp.result_type(test, then, otherwise), copy=False)

    def matmul(self, a: Array, w: Array) -> Array:
        return a @ w

    def linear(self, a: Array, w: Array, b: Array) -> Array:
        return self.matmul(a, w) + b[None, :]

    def group_dot(self, x: Array, w: Array) -> Array:
        if w.shape[0] == 1:
            return self.matmul(x.reshape(-1, w.shape[1]), w.T).reshape(x.shape[0], -1)
        return (x.reshape(x.shape[0], -1, w.shape[1]) * w[None]).sum(2)

    def group_outer(self, x: Array, dz: Array) -> Array:
        return (x.reshape(*dz.shape, -1) * dz[:, :, None]).sum(0)

    def row_sum(self, a: Array) -> Array:
        return a.sum(1)[:, None]

    def row_max(self, a: Array) -> Array:
        return a.max(1)[:, None]

    def column_sum(self, a: Array) -> Array:
        return a.sum(0)[None, :]

    def square_sum(self, a: Array, detail: tuple[float, float]) -> Array:
        (limit, weight), squares = detail, a * a
        return self.xp.where(squares > limit, weight * squares, squares).sum().reshape(1, 1)

    def join(self, *pieces_and_axis: Any) -> Array:
        return self.xp.concatenate(pieces_and_axis[:-1], pieces_and_axis[-1])

    def slice(self, a: Array, cuts: tuple[Cut | None, ...]) -> Array:
        """PyTorch has no negative steps, so a reversal comes after the slice."""
        a = a[_rising(cuts[0]), _rising(cuts[1])]
        for axis, cut in enumerate(cuts):
            a = self.flip(a, axis) if cut is not None and cut.step < 0 else a
        return a

    def flip(self, a: Array, axis: int) -> Array:
        return self.xp.flip(a, (axis,))

    def reshape(self, a: Array, detail: Any) -> Array:
        return a.reshape(*detail[1])

    def shift(self, a: Array, detail: Any) -> Array:
        by, (rows, _) = detail
        padded = self.xp.pad(a, ((max(by, 0), max(rows - by - a.shape[0], 0)), (0, 0)))
        return padded[max(-by, 0) :][:rows]

    def roll(self, a: Array, detail: Any) -> Array:
        step, (rows, columns) = detail
        row, column = self.arange(rows)[:, None], self.arange(columns)[None, :]
        sources = (row - column if step > 0 else row + column) % rows
        return a[:, 0][sources] if a.shape[1] == 1 else a.reshape(-1)[sources * columns + column]

    def arange(self, count: int) -> Array:
        return self.xp.arange(count)

    def column_index(self, detail: Any) -> Array:
        return self.xp.arange(detail[1][1], dtype=self.dtype)[None, :]

    def dropout_keep(self, detail: Any) -> Array:
        (site, threshold), shape = detail
        return dropout.array_keep(self.xp, self.keys[site], shape, threshold / 2**32).astype(self.dtype)

    def dropout(self, a: Array, detail: tuple[int, float]) -> Array:
        if self.keys is None:
            return a
        site, rate = detail
        return self.xp.where(dropout.array_keep(self.xp, self.keys[site], a.shape, rate), a / (1 - rate), 0)

    def mean_squares(self, a: Array) -> Array:
        return self.mean_sum(a * a)

    def mean_sum(self, a: Array) -> Array:
        return a.sum() / a.shape[0]

    def cross_entropy(self, logits: Array, labels: Array) -> Array:
        shifted = logits - logits.max(1, keepdims=True)
        return (np.log(np.exp(shifted).sum(1)) - shifted[np.arange(len(labels)), labels]).mean()


def _rising(cut: Cut | None) -> slice:
    if cut is None:
        return slice(None)
    low = min(cut.first, cut.first + (cut.length - 1) * cut.step)
    return slice(low, low + (cut.length - 1) * abs(cut.step) + 1, None if abs(cut.step) == 1 else abs(cut.step))
