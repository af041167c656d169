"""What the loop reads from the devices, and what it counts as waiting for data."""

import math
import time
from concurrent.futures import Future
from types import SimpleNamespace

import numpy as np
import pytest

from handgrad.training import loop
from handgrad.training.history import History, Plateau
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
    assert (epoch.waited, epoch.seconds) == (5, 5)


def three_epochs(show, plateau=None, **options):
    """Returns the history, and how many epochs had ended when each call that trains was started."""
    history, ended = History(plateau=plateau), []
    trainer = SimpleNamespace(
        advance=lambda state, *_: (ended.append(len(history.epochs)), np.ones(8, np.float32)),
        score=lambda *_: (np.ones(2), None),
        weights=lambda state: {},
    )
    schedule = Schedule(Split(64, 0, 0), 0, 8, 0, 8)
    deliveries = [(indices, arrived()) for indices in schedule.batches(range(3))]
    loop.TrainingLoop(schedule, trainer, {}, history, show=show, save_every=math.inf, **options).run(deliveries)
    return history, ended


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr(loop, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    return clock


@pytest.mark.parametrize(("is_resident", "plateau", "seen"), [(True, None, 1), (False, None, 2), (True, Plateau(3), 2)])
def test_an_epoch_starts_before_the_last_ones_scores_only_if_nothing_depends_on_them(clock, is_resident, plateau, seen):
    history, ended = three_epochs(lambda _: None, plateau, is_resident=is_resident)
    assert (len(history.epochs), history.steps, ended) == (3, 24, [0, 1, seen])


@pytest.mark.parametrize("is_resident", [True, False])
def test_the_time_of_a_callback_is_no_part_of_an_epochs(clock, is_resident):
    shown = []

    def slowly(history):
        clock.now += 100 * (len(history.epochs) > len(shown))
        shown[:] = history.epochs

    history, ended = three_epochs(slowly, is_resident=is_resident)
    assert ([epoch.seconds for epoch in history.epochs], ended) == ([0, 0, 0], [0, 1, 2])


def test_the_hosts_work_between_two_calls_is_part_of_an_epochs_time(clock):
    def deliveries():
        for indices in schedule.batches(range(1)):
            time.sleep(0.02)  # the call before ends meanwhile
            clock.now += 1
            yield indices, arrived()

    trainer = SimpleNamespace(advance=lambda state, *_: (state, np.ones(2)), score=lambda *_: (np.ones(2), None))
    history, schedule = History(), Schedule(Split(64, 0, 0), 0, 8, 0, 2)
    loop.TrainingLoop(schedule, trainer, {}, history, save_every=math.inf).run(deliveries())
    assert history.epochs[0].seconds >= 3  # of four calls, the first starts the clock
