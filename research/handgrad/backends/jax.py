"""`jax`: the derivation under `jax.jit`, with no autodiff. `jax-autodiff` shares the base classes."""

import functools
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from handgrad.backends import arrays, retries
from handgrad.backends.base import Backend, Inputs, Phases, Result
from handgrad.backends.numpy import ArrayStep
from handgrad.compiler.loss_scaling import SCALES
from handgrad.errors import BackendUnavailableError
from handgrad.model import DTYPES, Network, Precision
from handgrad.model.arrays import Array, ArrayOps, functions_of
from handgrad.system.hardware.builds import ASK_DOCTOR


def gpu_device() -> Any:
    try:
        return jax.local_devices(backend="gpu")[0]
    except RuntimeError:
        raise BackendUnavailableError(f"this JAX does not see the GPU; {ASK_DOCTOR}") from None


def matmul(a: jax.Array, b: jax.Array, precision: Precision, device: str, result_type: Any = None) -> jax.Array:
    """fp32 has to be asked for: on a GPU, JAX's default is TF32. A CPU has none, so its operands are rounded."""
    if precision.name == "tf32" and device == "cpu":
        a, b = (jax.lax.reduce_precision(operand, exponent_bits=8, mantissa_bits=10) for operand in (a, b))
    accuracy = {"fp64": "highest", "fp32": "highest", "tf32": "tensorfloat32"}.get(precision.name, "default")
    return jnp.matmul(a, b, precision=accuracy, preferred_element_type=result_type)


class JaxArrayOps(ArrayOps):
    xp = jnp
    functions = functions_of("jax", jax=jax, jnp=jnp)

    def __init__(self, precision: Precision, device: str, keys: Any) -> None:
        super().__init__(keys, DTYPES[precision.sums])
        self.precision, self.device = precision, device


class JittedBackend(Backend):
    """A subclass gives three pure functions of (params, x, y, keys)."""

    def __init__(self, net: Network, precision: Precision, device: str) -> None:
        super().__init__(net, precision, device)
        self.jax_device = gpu_device() if device == "gpu" else jax.local_devices(backend="cpu")[0]
        # The general path keeps float64 whole, and names a value on the host that is too large for fp16.
        self.jitted_kinds = {"fp64": (), "fp16": ("jax",)}.get(precision.name, ("jax", "numpy"))
        self._step = self._jit(self.pure_step)
        self._forward, self._backward = self._jit(self.pure_forward), self._jit(self.pure_backward)

    @staticmethod
    def can_use_gpu() -> bool:
        return jax.default_backend() == "gpu"

    @abstractmethod
    def pure_step(self, params: Any, x: Any, y: Any, keys: Any) -> Result: ...

    @abstractmethod
    def pure_forward(self, params: Any, x: Any, y: Any, keys: Any) -> tuple[Any, Any]:
        """Returns the loss, and what backward needs besides the inputs."""

    @abstractmethod
    def pure_backward(self, params: Any, x: Any, y: Any, keys: Any, saved: Any) -> Any: ...

    def read(self, loss: Any, grads: Any, batch: int) -> Result:
        return loss, grads

    def _jit(self, function: Callable[..., Any]) -> Callable[..., Any]:
        jitted = jax.jit(function)

        def in_fp64(*args: Any) -> Any:
            with jax.enable_x64(True):
                return jitted(*args)

        return in_fp64 if self.precision.name == "fp64" else jitted

    def convert(self, array: Any, dtype: str, x: Any) -> jax.Array:
        return arrays.to_jax(array, self.jax_device, dtype)

    def _arguments(self, inputs: Inputs, seed: int | None) -> tuple[Any, ...]:
        keys = jax.device_put(self.dropout_keys(seed), self.jax_device) if self.net.dropout_sites else None
        return inputs.params, inputs.x, inputs.y, keys

    def step(self, inputs: Inputs, seed: int) -> Result:
        loss, grads = self._step(*self._arguments(inputs, seed))
        return self.read(loss, grads, inputs.x.shape[0])

    def phases(self, inputs: Inputs, seed: int | None) -> Phases:
        arguments, saved = self._arguments(inputs, seed), None

        def forward() -> jax.Array:
            nonlocal saved
            loss, saved = self._forward(*arguments)
            return loss

        return Phases(
            step=functools.partial(self._step, *arguments),
            forward=forward,
            backward=lambda: self._backward(*arguments, saved),
            wait=jax.block_until_ready,
            read=functools.partial(self.read, batch=inputs.x.shape[0]),
        )


class JaxOps(JaxArrayOps):
    """All values are in the type of sums, and a matmul rounds its operands."""

    def matmul(self, a: Array, w: Array) -> Array:
        operand = DTYPES[self.precision.operand]
        return matmul(a.astype(operand), w.astype(operand), self.precision, self.device, self.dtype)

    def group_dot(self, x: Array, w: Array) -> Array:
        """XLA fuses this sum with its products, even where the groups share their weights."""
        return (x.reshape(x.shape[0], -1, w.shape[1]) * w[None]).sum(2)


class JaxBackend(JittedBackend):
    def with_keys(self, keys: Any, ops: Callable[..., JaxOps] = JaxOps) -> ArrayStep:
        return ArrayStep(self.net, self.precision, ops(self.precision, self.device, keys))

    def pure_step(self, params: Any, x: Any, y: Any, keys: Any) -> Result:
        return self.step_with(JaxOps, params, x, y, keys)

    def step_with(self, ops: Callable[..., JaxOps], params: Any, x: Any, y: Any, keys: Any) -> Result:
        if self.precision.name != "fp16" or SCALES in params:
            return self.with_keys(keys, ops).step(params, x, y)

        def attempt(scales: Any) -> Result:
            given = keys, params | {SCALES: scales}, x, y
            # Without the barrier, XLA moves parts of the later tries out of their loop, and every step pays for them.
            own_keys, *inputs = given if scales is None else jax.lax.optimization_barrier(given)
            return self.with_keys(own_keys, ops).step(*inputs)

        return retries.inside_jax(attempt)

    def phases(self, inputs: Inputs, seed: int | None) -> Phases:
        """The passes cannot try again when they run apart, so they are given scales that fit."""
        phases_of = functools.partial(super().phases, seed=seed)
        if self.precision.name != "fp16":
            return phases_of(inputs)

        @functools.cache
        def apart() -> Phases:
            scales, _ = retries.on_host(lambda scales: self.step(inputs.with_scales(scales), seed or 0))
            return phases_of(inputs.with_scales(scales))

        return replace(phases_of(inputs), forward=lambda: apart().forward(), backward=lambda: apart().backward())

    def pure_forward(self, params: Any, x: Any, y: Any, keys: Any) -> tuple[Any, Any]:
        return self.with_keys(keys).forward(params, x, y)

    def pure_backward(self, params: Any, x: Any, y: Any, keys: Any, saved: Any) -> Any:
        return self.with_keys(keys).backward(params, x, y, saved)
