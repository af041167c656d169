"""`loss_fn`: a hand-derived back end as a JAX function, whose gradient is our backward pass."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from handgrad.backends import arrays, backend_named, open_backend
from handgrad.backends.arguments import check_arguments, check_network, no_gradient_of
from handgrad.backends.base import Backend
from handgrad.backends.compiled import CompiledBackend
from handgrad.backends.inside_jax import Pass, passes, runs_inside_jax
from handgrad.backends.jax import gpu_device
from handgrad.errors import HandgradError, checked_seed
from handgrad.model import Network, dropout

_INSIDE_JAX = ("jax", "cpp", "triton", "wmma")


def loss_fn(
    net: Network,
    backend: str = "jax",
    precision: str | None = None,
    device: str | None = None,
    threads: int | None = None,
) -> Callable[..., Any]:
    """Returns `loss(params, x, y, seed=0)`, for use under `jax.jit`, `jax.grad` and `jax.vmap`.

    Its gradient with respect to `params` comes from the hand derivation, in the types of `params`. So does that of
    `x`, when it is asked for, in a perceptron or a network whose backward returns "x". Otherwise, and for `y`, asking
    is an error. A traced label that names no class makes the loss and the gradients NaN. The options are those of
    `value_and_grad`.
    """
    check_network(net)
    if backend_named(backend).name not in _INSIDE_JAX:
        raise HandgradError(f"loss_fn cannot run {backend} inside JAX; choose from {', '.join(_INSIDE_JAX)}")
    engine = open_backend(backend, net, precision, device, threads)
    if not runs_inside_jax(backend, engine.device):
        raise HandgradError(f"{backend} on the CPU is an interpreter, which cannot run inside JAX; use jax or cpp")
    differentiable = _with_our_gradient(
        engine, lambda: open_backend(backend, net.with_dx(), precision, engine.device, threads)
    )
    home = gpu_device() if engine.device == "gpu" else jax.local_devices(backend="cpu")[0]

    def loss(params: Mapping[str, Any], x: Any, y: Any = None, seed: Any = 0) -> Any:
        check_arguments(net, params, x, y, kinds=("numpy", "jax"), traced=True)
        if engine.precision.name == "fp64" and jnp.result_type(float) != jnp.float64:
            raise HandgradError("fp64 inside JAX needs jax.config.update('jax_enable_x64', True)")
        with jax.default_device(home):
            return differentiable(dict(params), x, y, _keys(seed, net.dropout_sites))

    return loss


def _keys(seed: Any, sites: int) -> Any:
    """Returns the dropout keys as uint32 [sites, 2], or None if there is no dropout."""
    if arrays.kind_of(seed) != "jax":
        seed = checked_seed(seed)
        return jnp.array(dropout.site_keys(seed, sites), jnp.uint32) if sites else None
    if seed.shape or not jnp.issubdtype(seed.dtype, jnp.integer):
        raise HandgradError(f"seed must be a whole number, not {seed.dtype} of shape {list(seed.shape)}")
    low, high = (half.astype(jnp.uint32) for half in (seed, seed >> 32 if seed.dtype.itemsize > 4 else 0 * seed))
    return jnp.array(dropout.keys_of_halves(low, high, sites, jnp.uint32)) if sites else None


def _with_our_gradient(engine: Backend, open_with_dx: Callable[[], Backend]) -> Pass:
    """The derivative runs the whole fused step. Its tangent is Σ gradient · dparam, which `jax.grad` transposes."""
    net, forward = engine.net, passes(engine)[0]
    assert net.traced.derivation is not None
    derived = net.traced.derivation.outputs

    @functools.cache
    def step(gives_dx: bool) -> Pass:
        run = passes(open_with_dx() if gives_dx else engine)[1]
        if isinstance(engine, CompiledBackend):
            return _with_no_derivative(run, 'use backend="jax", whose backward pass JAX can differentiate')
        if engine.precision.name == "fp16":
            return _with_no_derivative(run, 'fp16 would flush it to zero, so use backend="jax" in another precision')
        return run

    def for_known_labels(value: Any, y: Any) -> Any:
        """Traced labels cannot be refused, so one that names no class makes the loss NaN. A GPU's kernels do that."""
        if net.target != "labels" or (isinstance(engine, CompiledBackend) and engine.has_stages):
            return value
        most = min(net.outputs - 1, jnp.iinfo(y.dtype).max)
        return jnp.where(((y >= 0) & (y <= most)).all(), value, jnp.nan)

    # Each pass is jitted apart, so that a caller who only differentiates never builds the forward pass's kernels.
    @jax.custom_jvp
    @jax.jit
    def loss(params: dict[str, Any], x: Any, y: Any, keys: Any) -> Any:
        return for_known_labels(forward(params, x, y, keys), y)

    @jax.jit
    def with_slope(primals: tuple[Any, ...], moved: dict[str, Any]) -> tuple[Any, Any]:
        value, grads = step("x" in moved)(*primals)
        value = for_known_labels(value, primals[2])
        slope = sum(((grads[name] * moved[name].astype(value.dtype)).sum() for name in moved), jnp.zeros_like(value))
        if net.target != "labels" and engine.precision.name != "fp16":
            return value, slope  # so that XLA has no factor to multiply the gradients by
        return value, slope * jnp.where(jnp.isnan(value), jnp.nan, 1)  # jax.grad alone does not show the loss

    def with_tangent(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Any, Any]:
        every = tangents[0] | {"x": tangents[1], "y": tangents[2]}
        moved = {name: each for name, each in every.items() if not (each is None or isinstance(each, SymbolicZero))}
        if lacking := [name for name in moved if name not in derived]:
            raise no_gradient_of(lacking[0], "jax.grad", f"jax.lax.stop_gradient({lacking[0]})")
        return with_slope(primals, moved)

    loss.defjvp(with_tangent, symbolic_zeros=True)
    return loss


def _with_no_derivative(step: Pass, remedy: str) -> Pass:
    def refuse(*_: Any) -> NoReturn:
        raise HandgradError(f"this loss has no second derivative; {remedy}")

    guarded = jax.custom_jvp(step)
    guarded.defjvp(refuse)
    return guarded
