"""A layer under `jax.jit` and `jax.vjp`, for checks and timings."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from handgrad.backends import arrays
from handgrad.backends.base import Backend, Inputs, Phases, Result
from handgrad.backends.baselines.jax_autodiff import JaxFormulaOps
from handgrad.backends.jax import gpu_device
from handgrad.backends.layers.in_jax import on_engine
from handgrad.backends.layers.steps import LayerStep


class JaxStep(LayerStep):
    def __init__(self, name: str, engine: Backend) -> None:
        super().__init__(name, engine)
        self._device = gpu_device() if self.device == "gpu" else jax.local_devices(backend="cpu")[0]
        self._apply = on_engine(engine) if self.by_hand else self._plain
        self._step, self._forward, self._backward = map(jax.jit, (self._both, self._saving, self._from_saved))

    def convert(self, array: Any, dtype: str, x: Any) -> jax.Array:
        return arrays.to_jax(array, self._device, dtype)

    def _plain(self, params: Any, x: Any, *labels: Any) -> Any:
        ops = JaxFormulaOps(self.precision, self.device, None)
        return self.net.run_loss(ops, params, x, *labels) if labels else self.net.run_predict(ops, params, x)

    def _vjp(self, params: Any, x: Any, y: Any) -> tuple[Any, Callable[[Any], Any]]:
        def function(trained: Any) -> Any:
            given = params | trained
            return self._apply({name: given[name] for name in params}, given["x"], *[y] * self.net.is_loss)

        return jax.vjp(function, {name: params.get(name, x) for name in self.net.differentiable})

    def _dout(self, out: Any, y: Any) -> Any:
        return jnp.full_like(out, self.loss_scale(len(y))) if self.net.is_loss else y

    def _both(self, params: Any, x: Any, y: Any) -> tuple[Any, Any]:
        out, pull_back = self._vjp(params, x, y)
        return out, pull_back(self._dout(out, y))[0]

    def _saving(self, *arguments: Any) -> tuple[Any, Any]:
        """Inputs among the residuals are replaced by None, since jit would return copies of them."""
        (out, pull_back), inputs = self._vjp(*arguments), set(map(id, jax.tree.leaves(arguments)))
        return out, [None if id(leaf) in inputs else leaf for leaf in jax.tree.leaves(pull_back)]

    def _from_saved(self, saved: Any, params: Any, x: Any, y: Any) -> Any:
        """Forward is traced again for the form of its pullback. With the saved residuals put in, it is dead code."""
        out, pull_back = self._vjp(params, x, y)
        leaves, form = jax.tree.flatten(pull_back)
        residuals = [leaf if kept is None else kept for leaf, kept in zip(leaves, saved, strict=True)]
        return jax.tree.unflatten(form, residuals)(self._dout(out, y))[0]

    def inference(self, inputs: Inputs) -> jax.Array:
        with self._settings():
            return jax.jit(self._apply)(inputs.params, inputs.x, *[inputs.y] * self.net.is_loss)

    def _settings(self) -> contextlib.AbstractContextManager[Any]:
        return jax.enable_x64(True) if self.precision.name == "fp64" else contextlib.nullcontext()

    def phases(self, inputs: Inputs, seed: int | None) -> Phases:
        arguments, saved = (inputs.params, inputs.x, inputs.y), None

        def forward() -> jax.Array:
            nonlocal saved
            out, saved = self._forward(*arguments)
            return out

        def read(*results: Any) -> Result:
            return self.as_means(*jax.tree.map(lambda array: arrays.to_numpy(array, "fp64"), results))

        return Phases(
            step=functools.partial(self._step, *arguments),
            forward=forward,
            backward=lambda: self._backward(saved, *arguments),
            wait=jax.block_until_ready,
            read=read,
            settings=self._settings,
        )
