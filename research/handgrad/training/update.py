"""The steps: the back end's gradient of a batch, then optax's update of the fp32 weights.

A step whose loss or gradient is not finite changes nothing, and its loss is given as NaN.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import PartitionSpec

from handgrad.backends.base import Backend
from handgrad.backends.inside_jax import runs_inside_jax, training_pass
from handgrad.backends.step import step_on
from handgrad.model import dropout
from handgrad.model.network import Network
from handgrad.model.precision import DTYPES
from handgrad.training.feed import Chunk
from handgrad.training.mesh import AXIS, SAME_BITS, DeviceMesh
from handgrad.training.scaling import Scaling
from handgrad.training.schedule import BatchIndices
from handgrad.training.settings import Settings

_MOMENTUM = 0.9


class State(NamedTuple):
    params: dict[str, Any]
    optimizer: Any


# It donates the state, and returns the new one with each step's loss.
Advance = Callable[[State, Scaling, Chunk, BatchIndices], tuple[State, Any]]


def optimizer_of(settings: Settings) -> Any:
    if settings.optimizer == "adamw":
        return optax.adamw(settings.lr, weight_decay=settings.weight_decay)
    momentum = _MOMENTUM if settings.optimizer == "momentum" else None
    rule = optax.adam(settings.lr) if settings.optimizer == "adam" else optax.sgd(settings.lr, momentum)
    return optax.chain(optax.add_decayed_weights(settings.weight_decay), rule) if settings.weight_decay else rule


def specs_of(chunk: Chunk) -> Chunk:
    return jax.tree.map(lambda array: array.sharding.spec, chunk)


def batch_of(net: Network, scaling: Scaling, chunk: Chunk, step: Any) -> tuple[Any, Any]:
    x, y = (None if rows is None else rows.at[chunk.picks[step]].get(mode="promise_in_bounds") for rows in chunk[:2])
    return scaling.inputs(x), scaling.targets(net, y)


def apply_if_finite(optimizer: Any, state: State, loss: Any, grads: dict[str, Any]) -> tuple[State, Any]:
    """optax's function of this name branches, which makes the host wait for the GPU at every step."""
    grads = {name: grad.astype(jnp.float32) for name, grad in grads.items()}
    is_finite = jnp.isfinite(loss + sum(grad.sum() for grad in grads.values()))  # one ∞ or NaN spoils the sum
    updates, moments = optimizer.update(grads, state.optimizer, state.params)
    stepped = State(optax.apply_updates(state.params, updates), moments)
    return jax.tree.map(functools.partial(jnp.where, is_finite), stepped, state), jnp.where(is_finite, loss, jnp.nan)


def advancer(engine: Backend, settings: Settings, mesh: DeviceMesh) -> Advance:
    """Step k's dropout seed is 2³² × the run's seed + k."""
    build = _inside_jax if runs_inside_jax(settings.backend, engine.device) else _outside_jax
    return build(engine, optimizer_of(settings), settings.seed, mesh)


def gradient_inside_jax(engine: Backend, seed: int, is_sharded: bool) -> Callable[..., Any]:
    """The loss and the gradients of rows that start at `first_row` of a step's batch, averaged over the devices."""
    gradient = training_pass(engine)

    def of_rows(params: Any, x: Any, y: Any, step: Any, first_row: Any = 0) -> Any:
        # Past the barrier, the program is the same whether the data is streamed or not, and so are its bits.
        x, y = jax.lax.optimization_barrier((x.astype(DTYPES[engine.precision.operand]), y))
        own_row = jnp.uint32(len(x) * jax.lax.axis_index(AXIS) if is_sharded else 0)
        result = gradient(params, x, y, dropout_keys(engine.net, seed, step, first_row + own_row))
        return jax.lax.pmean(jax.tree.map(lambda a: a.astype(jnp.float32), result), AXIS) if is_sharded else result

    return of_rows


def steps_program(engine: Backend, optimizer: Any, seed: int, is_sharded: bool = False) -> Callable[..., Any]:
    """All the steps of a call are one XLA program."""
    gradient = gradient_inside_jax(engine, seed, is_sharded)

    def take_steps(state: State, scaling: Scaling, chunk: Chunk, first: Any, steps: Any) -> Any:
        def step(k: Any, carried: tuple[State, Any]) -> tuple[State, Any]:
            state, losses = carried
            result = gradient(state.params, *batch_of(engine.net, scaling, chunk, k), first + k)
            state, loss = apply_if_finite(optimizer, state, *result)
            return state, losses.at[k].set(loss)

        start = state, jnp.zeros(len(chunk.picks), jnp.float32)
        return step(0, start) if len(chunk.picks) == 1 else jax.lax.fori_loop(np.uint32(0), steps, step, start)

    return take_steps


def _inside_jax(engine: Backend, optimizer: Any, seed: int, mesh: DeviceMesh) -> Advance:
    @functools.cache
    def compiled(specs: Chunk, is_sharded: bool) -> Callable[..., Any]:
        whole, program = PartitionSpec(), steps_program(engine, optimizer, seed, is_sharded)
        return mesh.spread(program, (whole, whole, specs, whole, whole), donated=(0,))

    def advance(state: State, scaling: Scaling, chunk: Chunk, indices: BatchIndices) -> tuple[State, Any]:
        call = compiled(specs_of(chunk), mesh.shards(indices.rows.shape[1]) > 1)
        return call(state, scaling, chunk, np.uint32(indices.first_step % 2**32), np.uint32(indices.steps))

    return advance


def dropout_keys(net: Network, seed: int, step: Any, first_row: Any) -> Any:
    """A mask hashes key + row, so a shard that starts at `first_row` gets the masks of the whole batch."""
    if not net.dropout_sites:
        return None
    keys = jnp.array(dropout.keys_of_halves(step, jnp.uint32(seed), net.dropout_sites, jnp.uint32))
    return keys.at[:, 0].add(jnp.uint32(first_row))


def gradient_outside_jax(engine: Backend, seed: int) -> Callable[..., Any]:
    """The loss and the gradients of a chunk's k-th batch, whose rows start at `first_row` of that step's."""
    gradient, batch = step_on(engine, read_seed=int), jax.jit(functools.partial(batch_of, engine.net))

    def of_batch(params: Any, scaling: Scaling, chunk: Chunk, k: int, step: int, first_row: int = 0) -> Any:
        with np.errstate(all="ignore"):
            return gradient(params, *batch(scaling, chunk, k), dropout.from_row(seed << 32 | step % 2**32, first_row))

    return of_batch


def _outside_jax(engine: Backend, optimizer: Any, seed: int, mesh: DeviceMesh) -> Advance:
    """Python calls the back end between two XLA programs. It may still hold the weights, so they are not donated."""
    gradient = gradient_outside_jax(engine, seed)

    @functools.partial(jax.jit, donate_argnums=1, compiler_options=SAME_BITS)
    def apply(params: Any, moments: Any, loss: Any, grads: Any) -> tuple[State, Any]:
        return apply_if_finite(optimizer, State(params, moments), loss, grads)

    def advance(state: State, scaling: Scaling, chunk: Chunk, indices: BatchIndices) -> tuple[State, Any]:
        losses = []
        for k in range(indices.steps):
            result = gradient(state.params, scaling, chunk, k, indices.first_step + k)
            state, loss = apply(*state, *mesh.put(result))
            losses.append(loss)
            del result  # or these gradients would stay beside the next step's
        return state, losses

    return advance
