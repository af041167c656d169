"""Compiles the programs that take a run's steps and score it, as its back end and its memory plan need them."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
from jax.sharding import PartitionSpec

from handgrad.backends.inside_jax import runs_inside_jax
from handgrad.backends.step import step_on
from handgrad.compiler.optimizers import Optimizer
from handgrad.model import dropout
from handgrad.training import fused, update
from handgrad.training.feed import Chunk
from handgrad.training.mesh import AXIS, SAME_BITS, DeviceMesh
from handgrad.training.offload.trainer import BlockTrainer
from handgrad.training.schedule import BatchIndices
from handgrad.training.start import Start
from handgrad.training.update import State, Weights, optimizer_of, rate_arguments
from handgrad.vram.plan import fuses_update

Advance = Callable[[Any, Chunk, BatchIndices], tuple[Any, Any]]
_REPLICATED = PartitionSpec()


@dataclass(frozen=True)
class Trainer:
    """Only the trainer knows the form of its state. `whole` converts that for a checkpoint."""

    first_state: Callable[[], Any]
    advance: Advance  # it donates the state, and returns the new one with each step's loss
    score: Callable[[Any, Chunk, BatchIndices], Any]  # gives what `update.score_program` gives
    whole: Callable[[Any], State]
    weights: Callable[[Any], Weights]  # a copy in host memory, which later steps leave alone
    holding: Callable[[Weights], Any]  # a state with no optimizer, for `score`


def trainer_of(start: Start) -> Trainer:
    start, plan = replace(start, scaling=start.mesh.put(start.scaling)), start.description.plan
    if plan.block_columns:
        store = (blocks := BlockTrainer(start)).store
        return Trainer(
            lambda: store.cut(_on_host(start)),
            blocks.advance,
            blocks.score,
            store.whole,
            store.weights,
            lambda weights: store.cut(State(weights, ())),
        )
    is_inside = runs_inside_jax(start.description.backend, start.engine.device)
    sums = _spread(start.mesh, update.score_program, start.engine)
    return Trainer(
        lambda: _with_copies(start, _on_devices(start)),
        _accumulator(start, is_inside) if plan.micro_batch else (_inside_jax if is_inside else _outside_jax)(start),
        lambda state, chunk, indices: sums(
            state.params, start.scaling, chunk, start.mesh.number(indices.count, np.int32)
        ),
        lambda state: state,
        lambda state: {name: np.array(values) for name, values in state.params.items()},
        lambda weights: State(start.mesh.put(weights), ()),
    )


def _on_host(start: Start) -> State:
    net, checkpoint = start.problem.net, start.checkpoint
    params = checkpoint.latest_weights(net) if checkpoint else net.init(start.description.seed)
    form = jax.eval_shape(optimizer_of(start.description).init, params)
    if checkpoint:
        return State(params, checkpoint.moments(form))
    return State(params, jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), form))  # as optax starts them


def _on_devices(start: Start) -> State:
    if start.checkpoint:
        return start.mesh.put(_on_host(start))
    params = start.mesh.put(start.problem.net.init(start.description.seed))
    return State(params, jax.jit(optimizer_of(start.description).init, out_shardings=start.mesh.sharding())(params))


def is_fused(start: Start) -> bool:
    settings = start.description
    is_inside = runs_inside_jax(settings.backend, start.engine.device)
    return is_inside and fuses_update(settings.backend, start.engine.precision, start.mesh.size, settings.plan)


def _with_copies(start: Start, state: State) -> State:
    if not is_fused(start):
        return state
    copies_of = jax.jit(functools.partial(fused.copies_of, operand=start.engine.precision.operand))
    return state._replace(copies=copies_of(state.params))


def _update(start: Start) -> update.Update:
    return update.update_of(start.description, start.schedule.steps_per_epoch, start.engine.precision.name == "fp16")


def _spread(mesh: DeviceMesh, program_of: Callable[..., Any], *fixed: Any, donated: tuple[int, ...] = ()) -> Any:
    """Compiles a program of one device's shard of a chunk. Its other arguments and its results are replicated.

    The program is `program_of(*fixed, is_sharded=..., **constants)`, where the constants are a call's keywords.
    """

    @functools.cache
    def compiled(specs: tuple[Any, ...], **constants: Any) -> Callable[..., Any]:
        is_sharded = any(AXIS in spec.picks for spec in specs if isinstance(spec, Chunk))
        program = program_of(*fixed, is_sharded=is_sharded, **constants)
        if mesh.size > 1:
            program = jax.shard_map(program, mesh=mesh.mesh, in_specs=specs, out_specs=_REPLICATED, check_vma=False)
        return jax.jit(program, donate_argnums=donated, compiler_options=SAME_BITS)

    def spec_of(argument: Any) -> Any:
        is_spread = mesh.size > 1 and isinstance(argument, Chunk)
        return jax.tree.map(lambda a: a.sharding.spec, argument) if is_spread else _REPLICATED

    return lambda *arguments, **constants: compiled(tuple(map(spec_of, arguments)), **constants)(*arguments)


def _inside_jax(start: Start) -> Advance:
    settings, spread = start.description, functools.partial(_spread, start.mesh, donated=(0,))
    if is_fused(start):
        optimizer = Optimizer(settings.optimizer, settings.weight_decay or 0)
        rate = update.rate_of(settings, start.schedule.steps_per_epoch)
        take_steps = spread(fused.fused_program, start.engine, optimizer, rate, settings.seed)
    else:
        take_steps = spread(update.steps_program, start.engine, _update(start), settings.seed)
    following: dict[int, Any] = {}  # the number of the step after the last call's, as that call left it on the devices

    def advance(state: State, chunk: Chunk, indices: BatchIndices) -> tuple[State, Any]:
        nonlocal following
        step, factor = indices.first_step, start.mesh.number(indices.rate_factor, np.float32)
        first = following[step] if step in following else start.mesh.number(step % 2**32, np.uint32)
        state, losses, after = take_steps(state, start.scaling, chunk, first, factor)
        following = {step + indices.steps: after}
        return state, losses

    return advance


def _gradient_outside_jax(start: Start) -> Callable[..., Any]:
    """The loss and the gradients of a chunk's k-th batch. Python calls the back end between two XLA programs."""
    step, batch = step_on(start.engine, read_seed=int), jax.jit(functools.partial(update.batch_of, start.engine.net))

    def gradient(params: Any, chunk: Chunk, indices: BatchIndices, k: int = 0) -> Any:
        seed = dropout.from_row(start.description.seed << 32 | (indices.first_step + k) % 2**32, indices.first_row)
        with np.errstate(all="ignore"):
            return start.mesh.put(step(params, *batch(start.scaling, chunk, k), seed))

    return gradient


def _outside_jax(start: Start) -> Advance:
    """The back end may still hold the weights, so they are not donated."""
    gradient, updated = _gradient_outside_jax(start), _update(start)

    @functools.partial(jax.jit, donate_argnums=1, compiler_options=SAME_BITS)
    def apply(params: Any, moments: Any, loss: Any, grads: Any, step: Any, factor: Any) -> tuple[State, Any]:
        return updated(State(params, moments), loss, grads, step, factor)

    def advance(state: State, chunk: Chunk, indices: BatchIndices) -> tuple[State, Any]:
        losses = []
        for k in range(indices.steps):  # no variable holds the gradients, or they would stay beside the next step's
            state, loss = apply(*state[:2], *gradient(state.params, chunk, indices, k), *rate_arguments(indices, k))
            losses.append(loss)
        return state, losses

    return advance


def _accumulator(start: Start, is_inside: bool) -> Advance:
    """Gradient accumulation. Each call adds one micro-batch to the sums, and a step's last also updates the state."""
    mesh = start.mesh
    add_piece = _spread(mesh, update.piece_program, start.engine, start.description.seed, donated=(0,))
    gradient = None if is_inside else _gradient_outside_jax(start)
    jit = functools.partial(jax.jit, compiler_options=SAME_BITS)
    added = jit(update.added, donate_argnums=0)
    finish = jit(functools.partial(update.finish, _update(start)), donate_argnums=(0, 1, 2) if is_inside else (1, 2))
    sums = mesh.zeros(()), {name: mesh.zeros(shape) for name, shape in start.engine.net.shapes.items()}

    def advance(state: State, chunk: Chunk, indices: BatchIndices) -> tuple[State, Any]:
        nonlocal sums
        weight = indices.count / indices.batch
        if gradient:
            sums = added(sums, gradient(state.params, chunk, indices), np.float32(weight))
        else:
            place = np.uint32(indices.first_step % 2**32), np.uint32(indices.first_row)
            sums = add_piece(sums, state.params, start.scaling, chunk, *place, weight=weight)
        if not indices.ends_step:
            return state, sums[0][None]
        state, sums, loss = finish(*state[:2], sums, *rate_arguments(indices))
        return state, loss

    return advance
