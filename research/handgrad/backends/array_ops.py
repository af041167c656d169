"""The op contract on arrays, computed at once. It serves NumPy as it stands, and JAX through a subclass."""

from typing import Any

import numpy as np

from handgrad.model import dropout
from handgrad.model.derivation import run_backward, run_forward
from handgrad.model.networks.base import Network
from handgrad.model.ops import Matrices, Matrix, Ops
from handgrad.model.precision import DTYPES, Precision


class ArrayOps(Ops):
    xp: Any = np

    def __init__(self, net: Network, precision: Precision, keys: Any) -> None:
        self.net, self.precision, self.keys, self.dtype = net, precision, keys, DTYPES[precision.sums]

    # The two passes, on arrays in the shapes that users give

    def forward(self, params: Matrices, x: Matrix, y: Matrix) -> tuple[Matrix, Matrices]:
        y = None if y is None else y.reshape(x.shape[0], -1)
        loss, saved = run_forward(self.net, self, self._matrices(params), self._widen(x), y)
        return loss.reshape(()), saved

    def backward(self, params: Matrices, x: Matrix, saved: Matrices) -> Matrices:
        grads = run_backward(self.net, self, self._matrices(params), self._widen(x), saved, self.precision)
        return {name: grads[name].reshape(shape) for name, shape in self.net.shapes.items()}

    def step(self, params: Matrices, x: Matrix, y: Matrix) -> tuple[Matrix, Matrices]:
        loss, saved = self.forward(params, x, y)
        return loss, self.backward(params, x, saved)

    def _widen(self, a: Matrix) -> Matrix:
        return a.astype(self.dtype, copy=False)

    def _matrices(self, params: Matrices) -> Matrices:
        return {name: self._widen(params[name]).reshape(shape) for name, shape in self.net.matrix_shapes.items()}

    # The ops

    def matmuls(self, *pairs: tuple[Matrix, Matrix]) -> tuple[Matrix, ...]:
        return tuple(a @ b for a, b in pairs)

    def group_dot(self, x: Matrix, w: Matrix) -> Matrix:
        return self.xp.einsum("rkj,kj->rk", x.reshape(x.shape[0], -1, w.shape[1]), w)

    def group_outer(self, x: Matrix, dz: Matrix) -> Matrix:
        return self.xp.einsum("rkj,rk->kj", x.reshape(*dz.shape, -1), dz)

    def row_sum(self, a: Matrix) -> Matrix:
        return a.sum(1, keepdims=True)

    def row_max(self, a: Matrix) -> Matrix:
        return a.max(1, keepdims=True)

    def column_sum(self, a: Matrix) -> Matrix:
        return a.sum(0, keepdims=True)

    def join(self, *pieces: Matrix, axis: int = 1) -> Matrix:
        return self.xp.concatenate(pieces, axis)

    def shift_rows(self, a: Matrix, by: int, rows: int) -> Matrix:
        padded = self.xp.pad(a, ((max(by, 0), max(rows - by - a.shape[0], 0)), (0, 0)))
        return padded[max(-by, 0) :][:rows]

    def roll_columns(self, a: Matrix, step: int, columns: int) -> Matrix:
        rows, column = self.xp.arange(a.shape[0])[:, None], self.xp.arange(columns)[None, :]
        return a[(rows - step * column) % a.shape[0], column % a.shape[1]]

    def apply(self, function: str, a: Matrix) -> Matrix:
        if function == "sigmoid":
            return 1 / (1 + self.xp.exp(-a))
        return getattr(self.xp, function)(a)

    def relu(self, a: Matrix) -> Matrix:
        return self.xp.maximum(a, 0)

    def if_positive(self, test: Matrix, then: Matrix, otherwise: Matrix) -> Matrix:
        return self._widen(self.xp.where(test > 0, then, otherwise))

    def column_index(self, columns: int) -> Matrix:
        return self.xp.arange(columns, dtype=self.dtype)[None, :]

    def dropout_keep(self, shape: tuple[int, int], site: int, rate: float) -> Matrix:
        return dropout.array_keep(self.xp, self.keys[site], shape, rate).astype(self.dtype)
