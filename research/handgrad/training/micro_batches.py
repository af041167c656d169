"""Gradient accumulation. A micro-batch's loss and gradient are means over its rows, so it weighs rows ÷ batch."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from handgrad.backends.base import Backend
from handgrad.backends.inside_jax import runs_inside_jax
from handgrad.training.feed import Chunk
from handgrad.training.mesh import SAME_BITS, DeviceMesh
from handgrad.training.scaling import Scaling
from handgrad.training.schedule import BatchIndices
from handgrad.training.settings import Settings
from handgrad.training.update import (
    Advance,
    State,
    apply_if_finite,
    batch_of,
    gradient_inside_jax,
    gradient_outside_jax,
    optimizer_of,
    specs_of,
)

Sums = tuple[Any, dict[str, Any]]  # of the loss and of the gradients, in fp32
_Add = Callable[[Sums, dict[str, Any], Scaling, Chunk, BatchIndices], Sums]  # the sums are donated


def _added(sums: Sums, result: Sums, weight: Any) -> Sums:
    return jax.tree.map(lambda total, part: total + weight * part.astype(jnp.float32), sums, result)


def piece_program(engine: Backend, seed: int, weight: float, is_sharded: bool = False) -> Callable[..., Sums]:
    """The weight is a constant, so that cuBLAS can add a matmul to its sum in place."""
    gradient = gradient_inside_jax(engine, seed, is_sharded)

    def add(sums: Sums, params: Any, scaling: Scaling, chunk: Chunk, step: Any, first_row: Any) -> Sums:
        return _added(sums, gradient(params, *batch_of(engine.net, scaling, chunk, 0), step, first_row), weight)

    return add


def finish_program(optimizer: Any) -> Callable[[State, Sums], tuple[State, Sums, Any]]:
    """The optimizer's update. It also clears the sums, so that their memory never returns to the allocator."""

    def finish(state: State, sums: Sums) -> tuple[State, Sums, Any]:
        state, loss = apply_if_finite(optimizer, state, *sums)
        return state, jax.tree.map(jnp.zeros_like, sums), loss[None]

    return finish


def _inside_jax(engine: Backend, seed: int, mesh: DeviceMesh) -> _Add:
    @functools.cache
    def compiled(specs: Chunk, weight: float, is_sharded: bool) -> Callable[..., Sums]:
        whole, program = PartitionSpec(), piece_program(engine, seed, weight, is_sharded)
        return mesh.spread(program, (*[whole] * 3, specs, *[whole] * 2), donated=(0,))

    def add(sums: Sums, params: Any, scaling: Scaling, chunk: Chunk, indices: BatchIndices) -> Sums:
        call = compiled(specs_of(chunk), indices.count / indices.batch, mesh.shards(indices.count) > 1)
        return call(sums, params, scaling, chunk, np.uint32(indices.first_step % 2**32), np.uint32(indices.first_row))

    return add


def _outside_jax(engine: Backend, seed: int, mesh: DeviceMesh) -> _Add:
    gradient = gradient_outside_jax(engine, seed)
    added = jax.jit(_added, donate_argnums=0, compiler_options=SAME_BITS)

    def add(sums: Sums, params: Any, scaling: Scaling, chunk: Chunk, indices: BatchIndices) -> Sums:
        result = gradient(params, scaling, chunk, 0, indices.first_step, indices.first_row)
        return added(sums, mesh.put(result), np.float32(indices.count / indices.batch))

    return add


def accumulator(engine: Backend, settings: Settings, mesh: DeviceMesh) -> Advance:
    inside = runs_inside_jax(settings.backend, engine.device)
    add = (_inside_jax if inside else _outside_jax)(engine, settings.seed, mesh)
    program = finish_program(optimizer_of(settings))
    finish = jax.jit(
        lambda params, moments, sums: program(State(params, moments), sums),
        donate_argnums=(0, 1, 2) if inside else (1, 2),  # a back end outside JAX may still hold the weights
        compiler_options=SAME_BITS,
    )
    sums = mesh.zeros(()), {name: mesh.zeros(shape) for name, shape in engine.net.shapes.items()}

    def advance(state: State, scaling: Scaling, chunk: Chunk, indices: BatchIndices) -> tuple[State, Any]:
        nonlocal sums
        sums = add(sums, state.params, scaling, chunk, indices)
        if not indices.ends_step:
            return state, sums[0][None]
        state, sums, loss = finish(*state, sums)
        return state, loss

    return advance
