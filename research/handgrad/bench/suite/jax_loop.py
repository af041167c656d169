"""A JAX user's training loop: an epoch is one jitted `lax.scan` over `jax.grad` and Adam, with the state donated."""

import functools
from typing import Any

import jax
import numpy as np
import optax

from handgrad.backends.baselines.jax_autodiff import JaxAutodiffBackend
from handgrad.bench.config import Cell
from handgrad.bench.suite.task import Task
from handgrad.bench.timing.measure import open_cell


class JaxLoop:
    def __init__(self, cell: Cell, task: Task) -> None:
        backend, adam = open_cell(cell), optax.adam(task.rate)
        assert isinstance(backend, JaxAutodiffBackend)

        @functools.partial(jax.jit, donate_argnums=0)
        def epoch(state: Any, x: Any, y: Any, number: Any, order: Any) -> Any:
            def step(state: Any, batch: Any) -> Any:
                (params, moments), (picks, key) = state, batch
                loss, grads = backend.mixed_step(params, x[picks], None if y is None else y[picks], key)
                updates, moments = adam.update(grads, moments)
                return (optax.apply_updates(params, updates), moments), loss

            key = jax.random.key(number)
            order = jax.random.permutation(key, task.rows) if order is None else order
            keys = jax.random.split(key, task.steps) if task.net.dropout_sites else None
            state, losses = jax.lax.scan(step, state, (order.reshape(task.steps, task.batch), keys))
            return state, losses.mean()

        params, self._data = jax.device_put((task.net.init(), task.load(task.rows)), backend.jax_device)
        self._state = jax.device_put((params, adam.init(params)), backend.jax_device)
        self._epoch, self._number = epoch, 0
        self._host_rows = task.rows * (cell.device == "cpu")  # on a CPU, NumPy shuffles many times faster than XLA

    def start_epoch(self) -> Any:
        self._number += 1
        order = np.random.default_rng(self._number).permutation(self._host_rows) if self._host_rows else None
        self._state, loss = self._epoch(self._state, *self._data, self._number, order)
        return loss

    def checked_epoch(self) -> float:
        return float(self.start_epoch())

    def wait(self, loss: Any) -> None:
        loss.block_until_ready()
