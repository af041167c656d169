"""A back end's passes as functions that JAX can trace."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from handgrad.backends.base import Backend
from handgrad.backends.compiled import CompiledBackend
from handgrad.backends.jax import JaxBackend, JaxOps
from handgrad.backends.jax_common import JittedBackend
from handgrad.backends.xla_call import as_jax_function
from handgrad.model.arrays import Array
from handgrad.model.precision import DTYPES, Precision

Pass = Callable[[dict[str, Any], Any, Any, Any], Any]  # of (params, x, y, dropout keys), in any types


def runs_inside_jax(backend: str, device: str) -> bool:
    return backend in ("jax", "jax-autodiff", "cpp", "wmma", "cublas") or (backend, device) == ("triton", "gpu")


def passes(engine: Backend) -> tuple[Pass, Pass]:
    """The loss alone, and the loss with its gradients."""
    run = _jitted(engine) if isinstance(engine, JittedBackend) else _compiled(engine)
    forward, step = (_casting(engine, functools.partial(run, phase)) for phase in ("forward", "step"))
    return lambda *arguments: forward(*arguments)[0], step


def training_pass(engine: Backend) -> Pass:
    """The second of `passes`. On a GPU it settles what XLA would choose by estimates of time, so that `vram` can
    tell its memory."""
    if not isinstance(engine, JittedBackend) or engine.device != "gpu":
        return passes(engine)[1]

    def run(params: dict[str, Any], x: Any, y: Any, keys: Any) -> Any:
        if isinstance(engine, JaxBackend):
            loss, grads = engine.with_keys(keys, _MaskingOps).step(params, x, y)
        else:
            loss, grads = engine.pure_step(params, x, y, keys)
        return engine.read(loss, jax.tree.map(_stored_if_vector, grads), x.shape[0])

    return _casting(engine, run)


class _MaskingOps(JaxOps):
    """Keeps one byte for each slope of a ReLU. Left to itself, XLA mostly keeps the four of its input."""

    def __init__(self, precision: Precision, device: str, keys: Any) -> None:
        super().__init__(precision, device, keys)
        self._relus: list[Array] = []

    def function(self, name: str, z: Array) -> Array:
        result = super().function(name, z)
        self._relus += [result] * (name == "relu")
        return result

    def if_positive(self, test: Array, then: Array, otherwise: Array) -> Array:
        if not any(test is relu for relu in self._relus):
            return super().if_positive(test, then, otherwise)
        return jnp.where(jax.lax.optimization_barrier(test > 0), then, otherwise)


def _stored_if_vector(grad: Any) -> Any:
    """Or the sum that tests a bias's gradient is taken from dz again, which XLA then stores whole and in fp32."""
    return jax.lax.optimization_barrier(grad) if grad.size in grad.shape else grad


def _casting(engine: Backend, run: Pass) -> Pass:
    operand = DTYPES[engine.precision.operand]
    target = DTYPES.get(engine.label_type if engine.net.target == "labels" else engine.precision.sums, "int32")

    def cast(params: dict[str, Any], x: Any, y: Any, keys: Any) -> Any:
        narrow = {name: params[name].astype(operand) for name in engine.net.shapes}
        return run(narrow, x.astype(operand), None if y is None else y.astype(target), keys)

    return cast


def _jitted(engine: JittedBackend) -> Callable[..., Any]:
    def run(phase: str, params: dict[str, Any], x: Any, y: Any, keys: Any) -> Any:
        if phase == "forward":
            return engine.read(engine.pure_forward(params, x, y, keys)[0], {}, x.shape[0])
        loss, grads = engine.pure_step(params, x, y, keys)
        return engine.read(loss, grads, x.shape[0])

    return run


def _compiled(engine: Backend) -> Callable[..., Any]:
    assert isinstance(engine, CompiledBackend)

    @functools.cache
    def built(batch: int, phase: str) -> tuple[Any, Callable[..., Any]]:
        plan, script = engine.script(batch, phase)
        return plan, as_jax_function(script, plan.arena_bytes, plan.results_bytes)

    def run(phase: str, params: dict[str, Any], x: Any, y: Any, keys: Any) -> Any:
        plan, call = built(x.shape[0], phase)
        return engine.read(plan, call(*(array for array in (x, y, *params.values(), keys) if array is not None)))

    return run
