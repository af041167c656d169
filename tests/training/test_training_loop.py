"""What the loop reads from the devices, and what it counts as waiting for data."""

import math
from concurrent.futures import Future
from types import SimpleNamespace

import numpy as np

from handgrad.training import loop
from handgrad.training.history import History
from handgrad.training.schedule import BatchIndices, Schedule, Split


class Loss:
    """Of a call that has ended."""

    def __init__(self, when_read):
        self._when_read = when_read

    def __array__(self, dtype=None, copy=None):
        self._when_read()
        return np.ones(1, np.float32)


def arrived():
    delivery = Future()
    delivery.set_result(None)
    return delivery


def history_after(deliveries, when_read):
    trainer = SimpleNamespace(advance=lambda state, *_: (state, Loss(when_read)))
    schedule, history = Schedule(Split(64, 0, 0), 0, 8, 0, 1), History()
    loop.TrainingLoop(schedule, trainer, {}, history, save_every=math.inf).run(deliveries)
    return history


def test_a_loss_is_fetched_once_a_step_and_not_once_a_micro_batch():
    reads = []
    pieces = [BatchIndices(np.asarray, row, 2, (1, 2), True, batch=8, first_row=row) for row in (0, 2, 4, 6) * 3]
    history = history_after([(piece, arrived()) for piece in pieces], lambda: reads.append(1))
    assert (history.steps, len(reads)) == (3, 3)


def test_fetching_a_loss_while_the_devices_lack_rows_is_waiting(monkeypatch):
    clock, late = SimpleNamespace(now=0), Future()
    monkeypatch.setattr(loop, "time", SimpleNamespace(perf_counter=lambda: clock.now))

    def slowly():
        clock.now += 5
        if not late.done():
            late.set_result(None)

    step = BatchIndices(np.asarray, 0, 8, (1, 8), True, batch=8)
    epoch = history_after([(step, arrived()), (step, late)], slowly).current
    assert (epoch.waited, epoch.seconds) == (5, 10)
