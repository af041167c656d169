"""The XLA programs of a run: its steps, its micro-batches and its scores. `trainer.py` compiles and calls them.

A step is the back end's gradient of a batch, then optax's update of the fp32 weights. A step whose loss or gradient is
not finite changes nothing, and its loss is given as NaN. Step k's dropout seed is 2³² × the run's seed + k.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from handgrad.backends import Backend
from handgrad.backends.baselines.jax_autodiff import JaxFormulaOps
from handgrad.backends.inside_jax import training_pass
from handgrad.model import DTYPES, PRECISIONS, Network, dropout
from handgrad.training.feed import Chunk
from handgrad.training.mesh import AXIS
from handgrad.training.scaling import Scaling
from handgrad.training.settings import Settings

_MOMENTUM = 0.9

Sums = tuple[Any, dict[str, Any]]  # of the micro-batches' losses and gradients, in fp32


class State(NamedTuple):
    params: dict[str, Any]
    optimizer: Any


def optimizer_of(settings: Settings) -> Any:
    if settings.optimizer == "adamw":
        return optax.adamw(settings.lr, weight_decay=settings.weight_decay)
    momentum = _MOMENTUM if settings.optimizer == "momentum" else None
    rule = optax.adam(settings.lr) if settings.optimizer == "adam" else optax.sgd(settings.lr, momentum)
    return optax.chain(optax.add_decayed_weights(settings.weight_decay), rule) if settings.weight_decay else rule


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


def dropout_keys(net: Network, seed: int, step: Any, first_row: Any) -> Any:
    """A mask hashes key + row, so a shard that starts at `first_row` gets the masks of the whole batch."""
    if not net.dropout_sites:
        return None
    keys = jnp.array(dropout.keys_of_halves(step, jnp.uint32(seed), net.dropout_sites, jnp.uint32))
    return keys.at[:, 0].add(jnp.uint32(first_row))


def _gradient(engine: Backend, seed: int, is_sharded: bool) -> Callable[..., Any]:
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
    gradient = _gradient(engine, seed, is_sharded)

    def take_steps(state: State, scaling: Scaling, chunk: Chunk, first: Any, steps: Any) -> Any:
        def step(k: Any, carried: tuple[State, Any]) -> tuple[State, Any]:
            state, losses = carried
            result = gradient(state.params, *batch_of(engine.net, scaling, chunk, k), first + k)
            state, loss = apply_if_finite(optimizer, state, *result)
            return state, losses.at[k].set(loss)

        start = state, jnp.zeros(len(chunk.picks), jnp.float32)
        return step(0, start) if len(chunk.picks) == 1 else jax.lax.fori_loop(np.uint32(0), steps, step, start)

    return take_steps


def added(sums: Sums, result: Sums, weight: Any) -> Sums:
    """A micro-batch's loss and gradient are means over its rows, so its weight is rows ÷ batch."""
    return jax.tree.map(lambda total, part: total + weight * part.astype(jnp.float32), sums, result)


def piece_program(engine: Backend, seed: int, weight: float, is_sharded: bool = False) -> Callable[..., Sums]:
    """The weight is a constant, so that cuBLAS can add a matmul to its sum in place."""
    gradient = _gradient(engine, seed, is_sharded)

    def add(sums: Sums, params: Any, scaling: Scaling, chunk: Chunk, step: Any, first_row: Any) -> Sums:
        return added(sums, gradient(params, *batch_of(engine.net, scaling, chunk, 0), step, first_row), weight)

    return add


def finish(optimizer: Any, params: Any, moments: Any, sums: Sums) -> tuple[State, Sums, Any]:
    """The update after the last micro-batch. It clears the sums, so that their memory never returns to the pool."""
    state, loss = apply_if_finite(optimizer, State(params, moments), *sums)
    return state, jax.tree.map(jnp.zeros_like, sums), loss[None]


def score_program(engine: Backend, is_sharded: bool = False) -> Callable[..., Any]:
    """Scores rows by the plain formula, in fp32, with no dropout.

    It gives two sums over them: of the loss, and of right answers or unscaled squared errors.
    """
    net = engine.net
    on_tensor_cores = engine.device == "gpu" and engine.precision.name != "fp32"  # or scoring would outlast training
    plain = JaxFormulaOps(PRECISIONS["tf32" if on_tensor_cores else "fp32"], engine.device, None)

    def of_row(params: Any, scaling: Scaling, x: Any, y: Any) -> Any:
        x, y = x[None], None if y is None else y[None]
        out = net.run_predict(plain, params, x)  # XLA shares this with the loss
        if net.target == "labels":
            measure = (out.argmax(1) == y).sum()
        else:
            measure = jnp.square((out - (x if y is None else y)) * scaling.y_scale[None]).mean()
        return jnp.array([net.run_loss(plain, params, x, y), measure], jnp.float32)

    def sums(params: Any, scaling: Scaling, chunk: Chunk, count: Any) -> Any:
        rows = jax.vmap(functools.partial(of_row, params, scaling))(*batch_of(net, scaling, chunk, 0))
        first = len(rows) * jax.lax.axis_index(AXIS) if is_sharded else 0
        total = jnp.where((first + jnp.arange(len(rows)) < count)[:, None], rows, 0).sum(0)
        return jax.lax.psum(total, AXIS) if is_sharded else total

    return sums
