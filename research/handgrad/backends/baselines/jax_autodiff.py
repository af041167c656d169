"""`jax-autodiff`: `jax.grad` of the plain loss, under `jax.jit`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from handgrad.backends.base import AutodiffBackend, Inputs, Result
from handgrad.backends.jax import JaxArrayOps, JittedBackend, matmul
from handgrad.model import DTYPES, Array


class JaxFormulaOps(JaxArrayOps):
    """The plain formula as a JAX user writes it. `keys` is our dropout keys, or one of JAX's random keys."""

    def matmul(self, a: Array, w: Array) -> Array:
        return matmul(a, w, self.precision, self.device)

    def dropout(self, a: Array, detail: tuple[int, float]) -> Array:
        if self.keys is None or self.keys.dtype == jnp.uint32:
            return super().dropout(a, detail)
        site, rate = detail
        keep = jax.random.bernoulli(jax.random.fold_in(self.keys, site), 1 - rate, a.shape)
        return jnp.where(keep, a / (1 - rate), 0)

    def mean_squares(self, a: Array) -> Array:
        return jnp.square(a.astype(self.dtype)).sum() / a.shape[0]

    def mean_sum(self, a: Array) -> Array:
        return super().mean_sum(a.astype(self.dtype))

    def cross_entropy(self, logits: Array, labels: Array) -> Array:
        return -jnp.take_along_axis(jax.nn.log_softmax(logits.astype(self.dtype)), labels[:, None], 1).mean()


class JaxAutodiffBackend(JittedBackend, AutodiffBackend):
    def _scaled_loss(self, x: Any, y: Any, keys: Any) -> Callable[[Any], Any]:
        plain, scale = JaxFormulaOps(self.precision, self.device, keys), self.loss_scale(x.shape[0])
        return lambda params: self.net.run_loss(plain, params, x, y) * scale

    def pure_step(self, params: Any, x: Any, y: Any, keys: Any) -> Result:
        return jax.value_and_grad(self._scaled_loss(x, y, keys))(params)

    def mixed_step(self, params: Any, x: Any, y: Any, keys: Any) -> Result:
        """The step of mixed-precision training: the weights and their gradients are wider than the arithmetic."""
        narrow, rows = jax.tree.map(lambda array: array.astype(DTYPES[self.precision.operand]), (params, x))
        loss, grads = self.read(*self.pure_step(narrow, rows, y, keys), x.shape[0])
        return loss, {name: grad.astype(params[name].dtype) for name, grad in grads.items()}

    def pure_forward(self, params: Any, x: Any, y: Any, keys: Any) -> tuple[Any, Any]:
        """Inputs among the residuals are replaced by None, since jit would return copies of them."""
        loss, pullback = jax.vjp(self._scaled_loss(x, y, keys), params)
        inputs = jax.tree.leaves((params, x, y))
        return loss, [None if any(leaf is i for i in inputs) else leaf for leaf in jax.tree.leaves(pullback)]

    def pure_backward(self, params: Any, x: Any, y: Any, keys: Any, saved: Any) -> Any:
        """Forward is traced again for the form of its pullback. With the saved residuals put in, XLA drops the rest."""
        loss, pullback = jax.vjp(self._scaled_loss(x, y, keys), params)
        leaves, form = jax.tree.flatten(pullback)
        residuals = [leaf if kept is None else kept for leaf, kept in zip(leaves, saved, strict=True)]
        return jax.tree.unflatten(form, residuals)(jnp.ones_like(loss))[0]

    def _arguments(self, inputs: Inputs, seed: int | None) -> tuple[Any, ...]:
        if seed is None and self.net.dropout_sites:
            return inputs.params, inputs.x, inputs.y, jax.device_put(jax.random.key(0), self.jax_device)
        return super()._arguments(inputs, seed)

    def read(self, loss: Any, grads: Any, batch: int) -> Result:
        if (scale := self.loss_scale(batch)) == 1:
            return loss, grads
        return loss / scale, {name: grad.astype(jnp.float32) / scale for name, grad in grads.items()}
