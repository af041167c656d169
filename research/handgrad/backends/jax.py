"""`jax`: the derivation under `jax.jit`. Nothing here is differentiated by JAX."""

from typing import Any

from handgrad.backends.array_step import ArrayStep
from handgrad.backends.base import Result
from handgrad.backends.jax_common import JaxArrayOps, JittedBackend, matmul
from handgrad.model.arrays import Array
from handgrad.model.precision import DTYPES


class JaxOps(JaxArrayOps):
    """All values are in the type of sums, and a matmul rounds its operands."""

    def matmul(self, a: Array, w: Array) -> Array:
        operand = DTYPES[self.precision.operand]
        return matmul(a.astype(operand), w.astype(operand), self.precision, self.device, self.dtype)

    def group_dot(self, x: Array, w: Array) -> Array:
        """XLA fuses this sum with its products, even where the groups share their weights."""
        return (x.reshape(x.shape[0], -1, w.shape[1]) * w[None]).sum(2)


class JaxBackend(JittedBackend):
    def with_keys(self, keys: Any, ops: type[JaxOps] = JaxOps) -> ArrayStep:
        return ArrayStep(self.net, self.precision, ops(self.precision, self.device, keys))

    def pure_step(self, params: Any, x: Any, y: Any, keys: Any) -> Result:
        return self.with_keys(keys).step(params, x, y)

    def pure_forward(self, params: Any, x: Any, y: Any, keys: Any) -> tuple[Any, Any]:
        return self.with_keys(keys).forward(params, x, y)

    def pure_backward(self, params: Any, x: Any, y: Any, keys: Any, saved: Any) -> Any:
        return self.with_keys(keys).backward(params, x, y, saved)
