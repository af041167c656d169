"""The `jax` back end's step in `train` on a GPU.

XLA may not time its kernels there, because a resumed run must get the same bits. So rules make the choices that
timing would make, and barriers fix those that XLA makes by its estimates, so that `vram` can predict the memory.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from handgrad.backends.base import Result
from handgrad.backends.jax import JaxBackend, JaxOps, matmul
from handgrad.compiler.small_matmuls import SUMMED_ROWS, is_thin, partial_sums, split_k
from handgrad.model import DTYPES, Array, Precision


def training_step(engine: JaxBackend, is_summed: bool, params: Any, x: Any, y: Any, keys: Any) -> Result:
    """Unless the gradients are to be summed, in bf16 cuBLAS writes those of the weights in bf16, as under autodiff."""
    made: list[TrainingOps] = []

    def ops(*arguments: Any) -> TrainingOps:
        made.append(TrainingOps(*arguments))
        return made[-1]

    loss, grads = engine.step_with(ops, params, x, y, keys)
    return loss, grads if is_summed or engine.precision.name != "bf16" else jax.tree.map(made[-1].narrow, grads)


class TrainingOps(JaxOps):
    def __init__(self, precision: Precision, device: str, keys: Any) -> None:
        super().__init__(precision, device, keys)
        self._operand = DTYPES[precision.operand]
        self._relus: list[Array] = []
        self._transposes: list[Array] = []
        self._matmuls: list[tuple[Array, Array, Array]] = []  # those of cuBLAS: each result, and its operands

    def apply(self, op: str, args: Sequence[Array], detail: Any) -> Array:
        result = super().apply(op, args, detail)
        self._transposes += [result] * (op == "transpose")
        return result

    def function(self, name: str, z: Array) -> Array:
        result = super().function(name, z)
        self._relus += [result] * (name == "relu")
        return result

    def if_positive(self, test: Array, then: Array, otherwise: Array) -> Array:
        """Keeps one byte for each slope of a ReLU. Left to itself, XLA mostly keeps the four of its input."""
        if not any(test is relu for relu in self._relus):
            return super().if_positive(test, then, otherwise)
        return jnp.where(jax.lax.optimization_barrier(test > 0), then, otherwise)

    def matmul(self, a: Array, w: Array) -> Array:
        (m, k), n = a.shape, w.shape[1]
        if is_thin(m, n, k):
            a, w = (jax.lax.optimization_barrier(each.astype(self._operand)).astype(self.dtype) for each in (a, w))
            if k < min(m, n):
                return sum(a[:, i, None] * w[None, i] for i in range(k))
            return (a[:, None] * w.T[None]).sum(2)
        if (parts := split_k(m, n, k, self.precision)) > 1:
            (a, of_a), (w, of_w) = self._in_parts(a, "mk", parts), self._in_parts(w, "kn", parts)
            return jnp.einsum(f"{of_a},{of_w}->pmn", a, w, precision="highest").sum(0)
        self._matmuls.append((super().matmul(a, w), a, w))
        return self._matmuls[-1][0]

    def _in_parts(self, matrix: Array, axes: str, parts: int) -> tuple[Array, str]:
        """Cuts the axis k into p and k, in the order of the matrix's memory. Otherwise XLA would copy a transpose."""
        if any(matrix is each for each in self._transposes):
            matrix, axes = matrix.T, axes[::-1]
        rows, columns = matrix.shape
        return matrix.reshape((parts, -1, columns) if axes[0] == "k" else (rows, parts, -1)), axes.replace("k", "pk")

    def narrow(self, result: Array) -> Array:
        """Returns a matmul's result in the operands' type, with no pass to round it. Other values stay as they are."""
        for wide, a, w in self._matmuls:
            if wide is result:
                return matmul(a.astype(self._operand), w.astype(self._operand), self.precision, self.device)
        return result

    def column_sum(self, a: Array) -> Array:
        """XLA gives one block all the rows of 32 columns, which leaves most of a GPU idle. Partial sums fill it."""
        if partial_sums(len(a)):
            groups = jnp.pad(a, ((0, -len(a) % SUMMED_ROWS), (0, 0))).reshape(-1, SUMMED_ROWS, a.shape[1])
            a = jax.lax.optimization_barrier(groups.sum(1))
        return super().column_sum(a)
