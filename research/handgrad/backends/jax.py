"""`jax`: the derivation under `jax.jit`. Nothing here is differentiated by JAX."""

from typing import Any

import jax
import jax.numpy as jnp

from handgrad.backends.array_ops import ArrayOps
from handgrad.backends.base import Backend, Result
from handgrad.backends.jax_common import JittedBackend, matmul
from handgrad.model.ops import Matrix
from handgrad.model.precision import DTYPES


class JaxOps(ArrayOps):
    xp = jnp

    def __init__(self, backend: Backend, keys: Any) -> None:
        super().__init__(backend.net, backend.precision, keys)
        self.device = backend.device

    def matmuls(self, *pairs: tuple[Matrix, Matrix]) -> tuple[Matrix, ...]:
        operand = DTYPES[self.precision.operand]
        return tuple(
            matmul(a.astype(operand), b.astype(operand), self.precision, self.device, self.dtype) for a, b in pairs
        )

    # XLA fuses these sums with their matmuls. As einsums they would be batched matmuls of width 1.

    def group_dot(self, x: Matrix, w: Matrix) -> Matrix:
        return (x.reshape(x.shape[0], -1, w.shape[1]) * w[None]).sum(2)

    def group_outer(self, x: Matrix, dz: Matrix) -> Matrix:
        return (x.reshape(*dz.shape, -1) * dz[:, :, None]).sum(0)

    def apply(self, function: str, a: Matrix) -> Matrix:
        return jax.nn.sigmoid(a) if function == "sigmoid" else super().apply(function, a)


class JaxBackend(JittedBackend):
    def pure_step(self, params: Any, x: Any, y: Any, keys: Any) -> Result:
        return JaxOps(self, keys).step(params, x, y)

    def pure_forward(self, params: Any, x: Any, y: Any, keys: Any) -> tuple[Any, Any]:
        return JaxOps(self, keys).forward(params, x, y)

    def pure_backward(self, params: Any, x: Any, y: Any, keys: Any, saved: Any) -> Any:
        return JaxOps(self, keys).backward(params, x, saved)
