"""`loss_fn`: a hand-derived back end as a JAX function, whose gradient is our backward pass."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from handgrad.backends import arrays, backend_named, open_backend
from handgrad.backends.arguments import check_arguments, check_network
from handgrad.backends.base import Backend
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

    Its gradient with respect to `params` comes from the hand derivation, in the types of `params`. Asking for one of
    `x` or `y` is an error. The options are those of `value_and_grad`.
    """
    check_network(net)
    if backend_named(backend).name not in _INSIDE_JAX:
        raise HandgradError(f"loss_fn cannot run {backend} inside JAX; choose from {', '.join(_INSIDE_JAX)}")
    engine = open_backend(backend, net, precision, device, threads)
    if not runs_inside_jax(backend, engine.device):
        raise HandgradError(f"{backend} on the CPU is an interpreter, which cannot run inside JAX; use jax or cpp")
    differentiable = jax.jit(_with_our_gradient(engine))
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


def _with_our_gradient(engine: Backend) -> Pass:
    """Under `jax.grad` the forward pass is the whole fused step, and the backward pass only scales its gradients."""
    forward, step = passes(engine)

    @jax.custom_vjp
    def loss(*arguments: Any) -> Any:
        return forward(*arguments)

    def with_gradients(*primals: Any) -> tuple[Any, Any]:
        for name, primal in zip("xy", primals[1:3], strict=True):
            if primal is not None and primal.perturbed:
                raise HandgradError(f"handgrad derives no gradient of {name}; pass jax.lax.stop_gradient({name})")
        params, *rest = jax.custom_derivatives.custom_vjp_primal_tree_values(primals)
        value, grads = step(params, *rest)
        return value, (grads, {name: jnp.zeros((), param.dtype) for name, param in params.items()})

    def scale(saved: tuple[dict[str, Any], dict[str, Any]], cotangent: Any) -> tuple[Any, ...]:
        grads, types = saved
        factor = 0 if isinstance(cotangent, jax.custom_derivatives.SymbolicZero) else cotangent
        return {name: (factor * grads[name]).astype(types[name].dtype) for name in types}, None, None, None

    loss.defvjp(with_gradients, scale, symbolic_zeros=True)
    return loss
