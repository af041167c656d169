"""The op contract: everything that a hand derivation may use.

Every value is a matrix. Besides the methods below it has `.shape`, `.T`, slices with any step, and `+ - * /` with
numbers or matrices, where a single row or column broadcasts. Matmuls round their operands to the run's precision;
all other arithmetic is in fp32 (fp64 in an fp64 run).

Arrays run a derivation directly (`backends.array_ops`). The compiled back ends record it (`program.recorder`).
"""

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, TypeAlias

Matrix: TypeAlias = Any
Matrices: TypeAlias = dict[str, Matrix]

OPERATORS: dict[str, Callable[..., Matrix]] = {  # a matrix's own, by their names in a recording
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "negate": operator.neg,
    "transpose": lambda a: a.T,  # torch.compile cannot trace an attrgetter
}


class Ops(ABC):
    # Matmuls

    @abstractmethod
    def matmuls(self, *pairs: tuple[Matrix, Matrix]) -> tuple[Matrix, ...]:
        """`a @ b` for each pair. The pairs have the same shapes, so one kernel can hold all the results."""

    def matmul(self, a: Matrix, b: Matrix) -> Matrix:
        return self.matmuls((a, b))[0]

    @abstractmethod
    def group_dot(self, x: Matrix, w: Matrix) -> Matrix:
        """`z[r, k] = Σ_j x[r, k g + j] w[k, j]`, for `x` [B, m g] and `w` [m, g], or [1, g] if the groups share it."""

    @abstractmethod
    def group_outer(self, x: Matrix, dz: Matrix) -> Matrix:
        """`dw[k, j] = Σ_r x[r, k g + j] dz[r, k]`, for `x` [B, m g] and `dz` [B, m]."""

    # Sums

    @abstractmethod
    def row_sum(self, a: Matrix) -> Matrix:
        """[R, C] to [R, 1]."""

    @abstractmethod
    def row_max(self, a: Matrix) -> Matrix:
        """[R, C] to [R, 1]."""

    @abstractmethod
    def column_sum(self, a: Matrix) -> Matrix:
        """[R, C] to [1, C]: the sum over the batch, where the rows are samples."""

    # Linear maps of weights, and of their gradients

    @abstractmethod
    def join(self, *pieces: Matrix, axis: int = 1) -> Matrix:
        """The pieces side by side (axis 1) or one below another (axis 0)."""

    @abstractmethod
    def shift_rows(self, a: Matrix, by: int, rows: int) -> Matrix:
        """`out[i] = a[i − by]` for `i < rows`, and zero where `a` has no such row."""

    @abstractmethod
    def roll_columns(self, a: Matrix, step: int, columns: int) -> Matrix:
        """`out[i, k] = a[(i − step k) mod R, k]` for `k < columns ≤ R` and `step` ±1. A single column is reused."""

    # Elementwise

    @abstractmethod
    def apply(self, function: str, a: Matrix) -> Matrix:
        """One of `exp`, `log`, `abs`, `sigmoid` and `tanh`. Derivations use the methods of those names."""

    @abstractmethod
    def if_positive(self, test: Matrix, then: Matrix, otherwise: Matrix) -> Matrix:
        """`then` where `test > 0`, else `otherwise`. Either may be a number."""

    @abstractmethod
    def column_index(self, columns: int) -> Matrix:
        """The row [0, 1, …, columns − 1]."""

    @abstractmethod
    def dropout_keep(self, shape: tuple[int, int], site: int, rate: float) -> Matrix:
        """1 where the value at that place survives dropout under the call's seed, else 0."""

    def suggest_name(self, a: Matrix, name: str) -> None:  # noqa: B027 (most ops print nothing)
        """What a printed program may call `a`."""

    def exp(self, a: Matrix) -> Matrix:
        return self.apply("exp", a)

    def log(self, a: Matrix) -> Matrix:
        return self.apply("log", a)

    def abs(self, a: Matrix) -> Matrix:
        return self.apply("abs", a)

    def sigmoid(self, a: Matrix) -> Matrix:
        return self.apply("sigmoid", a)

    def tanh(self, a: Matrix) -> Matrix:
        return self.apply("tanh", a)

    def relu(self, a: Matrix) -> Matrix:
        return self.if_positive(-a, 0, a)  # this way round, NaN stays NaN

    def if_equal(self, a: Matrix, b: Matrix, then: Matrix, otherwise: Matrix) -> Matrix:
        return self.if_positive(self.abs(a - b), otherwise, then)
