"""Chooses, by a run's memory plan, the functions that take its steps and score it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from handgrad.training.micro_batches import accumulator
from handgrad.training.offload.trainer import BlockTrainer
from handgrad.training.scoring import scorer
from handgrad.training.start import Start
from handgrad.training.update import State, advancer, optimizer_of


@dataclass(frozen=True)
class Trainer:
    """Only the trainer knows the form of its state. `whole` converts that for a checkpoint."""

    first_state: Callable[[], Any]
    advance: Callable[..., tuple[Any, Any]]  # as `update.Advance`
    score: Callable[..., Any]  # as `scoring.Score`, of the state
    whole: Callable[[Any], State]


def trainer_of(start: Start) -> Trainer:
    engine, settings, mesh, plan = start.engine, start.description, start.mesh, start.description.plan
    if plan.block_columns:
        blocks = BlockTrainer(engine, settings, plan, mesh)
        return Trainer(lambda: blocks.placed(_on_host(start)), blocks.advance, blocks.score, blocks.whole)
    advance = (accumulator if plan.micro_batch else advancer)(engine, settings, mesh)
    score = scorer(engine, mesh)
    return Trainer(lambda: _on_devices(start), advance, lambda state, *rest: score(state.params, *rest), lambda s: s)


def _on_host(start: Start) -> State:
    net, checkpoint = start.problem.net, start.checkpoint
    params = checkpoint.weights(net) if checkpoint else net.init(start.description.seed)
    form = jax.eval_shape(optimizer_of(start.description).init, params)
    if checkpoint:
        return State(params, checkpoint.moments(form))
    return State(params, jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), form))  # as optax starts them


def _on_devices(start: Start) -> State:
    if start.checkpoint:
        return start.mesh.put(_on_host(start))
    params = start.mesh.put(start.problem.net.init(start.description.seed))
    return State(params, jax.jit(optimizer_of(start.description).init, out_shardings=start.mesh.sharding())(params))
