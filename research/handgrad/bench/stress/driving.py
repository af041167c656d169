"""Runs `train`'s own loop for a given time, with no scoring and no checkpoints."""

import itertools
import math
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from handgrad.training.feed import Delivery
from handgrad.training.history import History
from handgrad.training.loop import TrainingLoop
from handgrad.training.schedule import BatchIndices, Schedule
from handgrad.training.trainer import Trainer

_Judge = Callable[[np.ndarray], object]


class _Tally(History):
    """One epoch that never ends. `judge` gets the losses of every call, in order."""

    def __init__(self, judge: _Judge) -> None:
        super().__init__()
        self._judge = judge

    def add_steps(self, losses: np.ndarray, batch: int, steps_per_epoch: int, may_skip: bool) -> None:
        self.current.rows += len(losses) * batch
        self._judge(losses)


def loop_of(schedule: Schedule, trainer: Trainer, state: Any, judge: _Judge = lambda _: None) -> TrainingLoop:
    return TrainingLoop(schedule, trainer, state, _Tally(judge), save_every=math.inf)


def whole_batches(schedule: Schedule, first_step: int = 0) -> Iterator[BatchIndices]:
    """Yields batches without end. An epoch's last, smaller calls are left out: each needs a program of its own."""

    def is_full(order: BatchIndices) -> bool:
        return order.trains and (order.shape[0], order.batch) == (schedule.steps_per_call, schedule.batch)

    for epoch in itertools.count():
        orders = schedule.batches(range(epoch, epoch + 1), 0 if epoch else first_step)
        yield from itertools.takewhile(is_full, orders)


def first_calls(orders: Iterable[BatchIndices], calls: int) -> Iterator[BatchIndices]:
    """A step's micro-batches count as one."""
    for order in orders:
        yield order
        if not (calls := calls - order.ends_step):
            return


def run_for(
    loop: TrainingLoop, deliveries: Iterator[Delivery], seconds: float, least_calls: int = 1
) -> tuple[int, float]:
    """Goes on to the end of a step. Returns the samples, and the seconds for which the device waited for them."""

    def in_time(deadline: float) -> Iterator[Delivery]:
        calls = 0
        for order, delivery in deliveries:
            yield order, delivery
            calls += order.ends_step
            if order.ends_step and calls >= least_calls and time.perf_counter() >= deadline:
                return

    tally = loop.history.current
    tally.rows, tally.waited = 0, 0.0
    loop.run(in_time(time.perf_counter() + seconds))
    return tally.rows, tally.waited
