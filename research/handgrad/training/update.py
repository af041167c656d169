"""The XLA programs of a run: its steps, its micro-batches and its scores. `trainer.py` compiles and calls them.

A step is the back end's gradient of a batch, then optax's update of the fp32 weights; `fused.py` has the quicker way.
In fp16, a step whose loss or gradient is not finite changes nothing, and its loss is given as NaN. Step k's dropout
seed is 2³² × the run's seed + k.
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
from handgrad.compiler.optimizers import MOMENTUM
from handgrad.model import DTYPES, PRECISIONS, Network, dropout
from handgrad.training.feed import Chunk
from handgrad.training.mesh import AXIS
from handgrad.training.scaling import Scaling
from handgrad.training.schedule import BatchIndices
from handgrad.training.scores import confused_classes
from handgrad.training.settings import Settings
from handgrad.vram.feeding import steps_at_once

_UNROLLED = 8  # small steps in one turn of the loop, which XLA launches as one CUDA graph

Sums = tuple[Any, dict[str, Any]]  # of the micro-batches' losses and gradients, in fp32
Weights = dict[str, np.ndarray]
Rate = Callable[[Any, Any], Any]  # gives the learning rate for a step's number and the plateau's factor
Update = Callable[["State", Any, dict[str, Any], Any, Any], tuple["State", Any]]  # of the loss, gradients and those two


class State(NamedTuple):
    params: dict[str, Any]
    optimizer: Any
    copies: Any = ()  # of the weights in 16 bits, by name, if the updates keep those current


def optimizer_of(settings: Settings, rate: Any = None) -> Any:
    """Its state has one form, whatever the rate. So the rate may be a run-time value, in place of `settings.lr`."""
    rate = settings.lr if rate is None else rate
    if settings.optimizer == "adamw":
        return optax.adamw(rate, weight_decay=settings.weight_decay)
    momentum = MOMENTUM if settings.optimizer == "momentum" else None
    rule = optax.adam(rate) if settings.optimizer == "adam" else optax.sgd(rate, momentum)
    return optax.chain(optax.add_decayed_weights(settings.weight_decay), rule) if settings.weight_decay else rule


def rate_of(settings: Settings, steps_per_epoch: int) -> Rate:
    """A schedule follows the run's count of steps, so a checkpoint needs no state for it."""
    if settings.schedule == "cosine":
        steps = settings.last_epoch * steps_per_epoch
        cosine = optax.warmup_cosine_decay_schedule(0.0, settings.lr, settings.warmup, float(steps))
        return lambda step, factor: cosine(step.astype(jnp.float32))
    return lambda step, factor: settings.lr * factor if settings.schedule == "plateau" else settings.lr


def update_of(settings: Settings, steps_per_epoch: int, may_skip: bool) -> Update:
    rate = rate_of(settings, steps_per_epoch)

    def update(state: State, loss: Any, grads: dict[str, Any], step: Any, factor: Any) -> tuple[State, Any]:
        optimizer = optimizer_of(settings, rate(step, factor))
        if may_skip:
            return apply_if_finite(optimizer, state, loss, grads)
        # All the updates follow all the gradients, so that `vram` can predict the memory.
        loss, grads = jax.lax.optimization_barrier((loss, grads))
        return _applied(optimizer, state, grads), loss.astype(jnp.float32)

    return update


def rate_arguments(indices: BatchIndices, k: int = 0) -> tuple[np.uint32, np.float32]:
    """The arguments of a `Rate`, for the k-th step of a call."""
    return np.uint32((indices.first_step + k) % 2**32), np.float32(indices.rate_factor)


def batch_of(net: Network, scaling: Scaling, chunk: Chunk, step: Any) -> tuple[Any, Any]:
    """`step` may be a vector, and then the rows of those steps follow each other."""
    picks = chunk.picks[step].ravel()
    x, y = (None if rows is None else rows.at[picks].get(mode="promise_in_bounds") for rows in chunk[:2])
    return scaling.inputs(x), scaling.targets(net, y)


def _applied(optimizer: Any, state: State, grads: dict[str, Any]) -> State:
    wide = {name: grad.astype(jnp.float32) for name, grad in grads.items()}
    updates, moments = optimizer.update(wide, state.optimizer, state.params)
    return State(optax.apply_updates(state.params, updates), moments)


def apply_if_finite(optimizer: Any, state: State, loss: Any, grads: dict[str, Any]) -> tuple[State, Any]:
    """optax's function of this name branches, which makes the host wait for the GPU at every step."""
    total = loss + sum(grad.astype(jnp.float32).sum() for grad in grads.values())  # one ∞ or NaN spoils the sum
    is_finite, stepped = jnp.isfinite(total), _applied(optimizer, state, grads)
    return jax.tree.map(functools.partial(jnp.where, is_finite), stepped, state), jnp.where(is_finite, loss, jnp.nan)


def dropout_keys(net: Network, seed: int, step: Any, first_row: Any) -> Any:
    """A mask hashes key + row, so a shard that starts at `first_row` gets the masks of the whole batch."""
    if not net.dropout_sites:
        return None
    keys = jnp.array(dropout.keys_of_halves(step, jnp.uint32(seed), net.dropout_sites, jnp.uint32))
    return keys.at[:, 0].add(jnp.uint32(first_row))


def _gradient(engine: Backend, seed: int, is_sharded: bool, is_piece: bool = False) -> Callable[..., Any]:
    """The loss and the gradients of rows that start at `first_row` of a step's batch, averaged over the devices."""
    gradient = training_pass(engine, is_summed=is_sharded or is_piece)

    def of_rows(params: Any, x: Any, y: Any, step: Any, first_row: Any = 0) -> Any:
        # Past the barrier, the program is the same whether the data is streamed or not, and so are its bits.
        x, y = jax.lax.optimization_barrier((x.astype(DTYPES[engine.precision.operand]), y))
        own_row = jnp.uint32(len(x) * jax.lax.axis_index(AXIS) if is_sharded else 0)
        result = gradient(params, x, y, dropout_keys(engine.net, seed, step, first_row + own_row))
        return jax.lax.pmean(jax.tree.map(lambda a: a.astype(jnp.float32), result), AXIS) if is_sharded else result

    return of_rows


def scan_steps(several: Callable[[State, Any], Any], state: State, steps: int, at_once: int, unroll: int = 1) -> Any:
    """Calls `several(state, places)` on the places 0 … steps − 1, `at_once` at a time, and joins the losses.

    The loop's length is a constant. Otherwise the host would wait for the GPU at every turn, to test for its end.
    """
    whole, within = steps // at_once, jnp.arange(at_once, dtype=jnp.uint32)
    turns = jnp.arange(whole, dtype=jnp.uint32)
    state, losses = jax.lax.scan(lambda state, k: several(state, k * at_once + within), state, turns, unroll=unroll)
    if not steps % at_once:
        return state, losses.ravel()
    state, last = several(state, whole * at_once + within[: steps % at_once])
    return state, jnp.concatenate([losses.ravel(), last])


def steps_program(engine: Backend, update: Update, seed: int, is_sharded: bool = False) -> Callable[..., Any]:
    """All the steps of a call are one XLA program. It gives the new state, the losses, and the next step's number."""
    gradient = _gradient(engine, seed, is_sharded)

    def take_steps(state: State, scaling: Scaling, chunk: Chunk, first: Any, factor: Any) -> Any:
        def step(state: State, place: Any) -> tuple[State, Any]:
            # Between the barriers, a lone step is fused as the body of a loop is, and so it gives the same bits.
            state, number = jax.lax.optimization_barrier((state, first + place[0]))
            loss, grads = gradient(state.params, *batch_of(engine.net, scaling, chunk, place[0]), number)
            return jax.lax.optimization_barrier(update(state, loss, grads, number, factor))

        steps, batch = chunk.picks.shape
        is_small = engine.device == "gpu" and steps_at_once(engine.net, batch) >= _UNROLLED
        unroll = _UNROLLED if is_small and steps >= 4 * _UNROLLED else 1
        return *scan_steps(step, state, steps, 1, unroll), first + steps

    return take_steps


def added(sums: Sums, result: Sums, weight: Any) -> Sums:
    """A micro-batch's loss and gradient are means over its rows, so its weight is rows ÷ batch."""
    return jax.tree.map(lambda total, part: total + weight * part.astype(jnp.float32), sums, result)


def piece_program(engine: Backend, seed: int, weight: float, is_sharded: bool = False) -> Callable[..., Sums]:
    """The weight is a constant, so that cuBLAS can add a matmul to its sum in place."""
    gradient = _gradient(engine, seed, is_sharded, is_piece=True)

    def add(sums: Sums, params: Any, scaling: Scaling, chunk: Chunk, step: Any, first_row: Any) -> Sums:
        return added(sums, gradient(params, *batch_of(engine.net, scaling, chunk, 0), step, first_row), weight)

    return add


def finish(update: Update, params: Any, moments: Any, sums: Sums, step: Any, factor: Any) -> tuple[State, Sums, Any]:
    """The update after the last micro-batch. It clears the sums, so that their memory never returns to the pool."""
    state, loss = update(State(params, moments), *sums, step, factor)
    return state, jax.tree.map(jnp.zeros_like, sums), loss[None]


def confusion_cells(net: Network, out: Any, labels: Any) -> Any:
    """Each row's place in the flattened confusion matrix, or None if the network gets none."""
    return labels * net.outputs + out.argmax(1).astype(jnp.int32) if confused_classes(net) else None


def score_program(engine: Backend, is_sharded: bool = False) -> Callable[..., Any]:
    """Scores rows by the plain formula, in fp32, with no dropout.

    It gives two sums over them: of the loss, and of right answers or `Scaling.squared_errors`. Beside them it gives
    `confusion_cells`.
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
            measure = scaling.squared_errors(out - (x if y is None else y))[0]
        return jnp.array([net.run_loss(plain, params, x, y), measure], jnp.float32), confusion_cells(net, out, y)

    def sums(params: Any, scaling: Scaling, chunk: Chunk, count: Any) -> Any:
        rows, cells = jax.vmap(functools.partial(of_row, params, scaling))(*batch_of(net, scaling, chunk, 0))
        first = len(rows) * jax.lax.axis_index(AXIS) if is_sharded else 0
        total = jnp.where((first + jnp.arange(len(rows)) < count)[:, None], rows, 0).sum(0)
        results = (jax.lax.psum(total, AXIS), jax.lax.all_gather(cells, AXIS)) if is_sharded else (total, cells)
        return results[0], jax.tree.map(jnp.ravel, results[1])

    return sums
