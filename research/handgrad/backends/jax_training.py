"""The `jax` back end's step in `train` on a GPU.

XLA may not time its kernels there, because a resumed run must get the same bits. So rules make the choices that
timing would make, and barriers fix those that XLA makes by its estimates, so that `vram` can predict the memory.
"""

import functools
from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from handgrad.backends.base import Result
from handgrad.backends.jax import JaxBackend, JaxOps, matmul
from handgrad.compiler.small_matmuls import SUMMED_ROWS, is_thin, padded, partial_sums, split_k
from handgrad.model import DTYPES, Array, Precision


def training_step(engine: JaxBackend, is_summed: bool, params: Any, x: Any, y: Any, keys: Any) -> Result:
    """Unless the gradients are to be summed, in bf16 cuBLAS writes those of the weights in bf16, as under autodiff."""
    places: dict[str, int] = {}

    def find_gradients() -> None:
        ops = TrainingOps(engine.precision, engine.device, keys)
        _, grads = engine.step_with(lambda *_: ops, params, x, y, keys)
        places.update({name: k for name in grads for k, result in enumerate(ops.matmuls) if result is grads[name]})

    if not is_summed and engine.precision.name != "fp16":
        jax.eval_shape(find_gradients)
    loss, grads = engine.step_with(functools.partial(TrainingOps, gradients=places.values()), params, x, y, keys)
    return loss, {**grads, **{name: grads[name].astype(DTYPES[engine.precision.operand]) for name in places}}


class TrainingOps(JaxOps):
    """`gradients` are the places in `matmuls` of the step's own results, which no epilogue follows.

    Left to itself, XLA may put off a small result, and keep its large operands until then. So each of cuBLAS's matmuls
    waits for the ReLUs' masks, the sums and the small gradients that come before it.
    """

    def __init__(self, precision: Precision, device: str, keys: Any, gradients: Collection[int] = ()) -> None:
        super().__init__(precision, device, keys)
        self._operand, self._gradients = DTYPES[precision.operand], gradients
        self.matmuls: list[Array] = []  # the results of cuBLAS's
        self._masks: list[tuple[Array, Array]] = []  # each ReLU's result, and one byte for each of its slopes
        self._transposes: list[Array] = []
        self._due: list[Array] = []  # what the next matmul waits for

    def apply(self, op: str, args: Sequence[Array], detail: Any) -> Array:
        result = super().apply(op, args, detail)
        self._transposes += [result] * (op == "transpose")
        return result

    def function(self, name: str, z: Array) -> Array:
        result = super().function(name, z)
        if name == "relu":
            self._due.append(mask := jax.lax.optimization_barrier(result > 0))
            self._masks.append((result, mask))
        return result

    def if_positive(self, test: Array, then: Array, otherwise: Array) -> Array:
        mask = next((mask for relu, mask in self._masks if test is relu), None)
        return super().if_positive(test, then, otherwise) if mask is None else jnp.where(mask, then, otherwise)

    def matmul(self, a: Array, w: Array) -> Array:
        (m, k), n = a.shape, w.shape[1]
        if is_thin(m, n, k):
            a, w = (jax.lax.optimization_barrier(each.astype(self._operand)).astype(self.dtype) for each in (a, w))
            if k < min(m, n):
                return sum(a[:, i, None] * w[None, i] for i in range(k))
            return (a[:, None] * w.T[None]).sum(2)
        is_gradient, is_for_cublas = len(self.matmuls) in self._gradients, min(m, n, k) > 1
        (a, of_a), (w, of_w) = self._stored(a, "mk"), self._stored(w, "kn")
        if is_for_cublas:  # XLA would pad them after the barrier, with kernels of its own
            a, w = (jnp.pad(each, [(0, padded(s, self.precision) - s) for s in each.shape]) for each in (a, w))
            if self._due:
                (a, w, _), self._due = jax.lax.optimization_barrier((a, w, self._due)), []
        if (parts := split_k(m, n, k, self.precision)) > 1:
            (a, of_a), (w, of_w) = _in_parts(a, of_a, parts), _in_parts(w, of_w, parts)
            result = jnp.einsum(f"{of_a},{of_w}->pmn", a, w, precision="highest").sum(0)
        else:
            a, w = a if of_a == "mk" else a.T, w if of_w == "kn" else w.T
            result = matmul(a, w, self.precision, self.device, None if is_gradient else self.dtype)[:m, :n]
        self._due += [result] * (is_gradient and is_for_cublas and n <= k)
        self.matmuls.append(result.astype(self.dtype))
        return self.matmuls[-1]

    def _stored(self, matrix: Array, axes: str) -> tuple[Array, str]:
        """Returns an operand and its axes as they lie in memory. Otherwise XLA would copy a transpose."""
        if any(matrix is each for each in self._transposes):
            matrix, axes = matrix.T, axes[::-1]
        return matrix.astype(self._operand), axes

    def column_sum(self, a: Array) -> Array:
        """XLA gives one block all the rows of 32 columns, which leaves most of a GPU idle. Partial sums fill it."""
        if partial_sums(len(a)):
            groups = jnp.pad(a, ((0, -len(a) % SUMMED_ROWS), (0, 0))).reshape(-1, SUMMED_ROWS, a.shape[1])
            a = jax.lax.optimization_barrier(groups.sum(1))
        self._due.append(sums := a.sum(0))
        return sums[None]


def _in_parts(matrix: Array, axes: str, parts: int) -> tuple[Array, str]:
    """Cuts the axis k into p and k."""
    rows, columns = matrix.shape
    return matrix.reshape((parts, -1, columns) if axes[0] == "k" else (rows, parts, -1)), axes.replace("k", "pk")
