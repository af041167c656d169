"""Drives a run. The host stays one call ahead of the devices, and the data loader further still."""

import contextlib
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import numpy as np

from handgrad.training.feed import Chunk, Delivery
from handgrad.training.history import History
from handgrad.training.schedule import BatchIndices, Schedule
from handgrad.training.scores import ScoreSums
from handgrad.training.trainer import Trainer
from handgrad.training.update import Weights

_SOONEST_SAVE = 5.0  # seconds
_WORK_PER_SAVE = 20  # so saving takes about 5% of a run at most
_GUESSED_WRITING = 2e8  # bytes a second, until a save has been timed
_QUICK_SECONDS = 2e-3  # beside a `show` that takes longer, little is gained by queueing the next epoch


class _Call(NamedTuple):
    indices: BatchIndices
    outcome: Any
    began: float  # when the host last came back from showing an epoch or from saving, before it started this call
    ended: Future[Any]  # gives the time


def _end_of(outcome: Any) -> float:
    """Every device must have finished with its rows, and np.asarray would wait for the first alone."""
    jax.block_until_ready(outcome)
    return time.perf_counter()


@dataclass
class TrainingLoop:
    schedule: Schedule
    trainer: Trainer
    state: Any
    history: History
    may_skip: bool = False
    sums: ScoreSums = field(default_factory=ScoreSums)
    save: Callable[[Any, Weights | None], Any] = lambda state, best: None
    show: Callable[[History], object] = lambda history: None
    save_every: float | None = None
    stops_early: bool = False
    is_resident: bool = False  # whether the rows stay on the devices, so that no call waits for a free buffer
    best: Weights | None = None  # in host memory, if the history has a plateau and an epoch has ended

    _running: deque[_Call] = field(default_factory=deque)
    _ended: float = 0.0  # when the last call that has been settled ended
    _resumed: float = 0.0
    _shows_quickly: bool = False  # a slow `show` may hold the GIL, and the end of a running call would be noted late

    def run(self, deliveries: Iterable[Delivery]) -> Any:
        """Ends with a checkpoint, also after Ctrl-C, and returns what `save` returns for that."""
        save_seconds = sum(leaf.nbytes for leaf in jax.tree.leaves(self.state)) / _GUESSED_WRITING
        saved_at = time.perf_counter()
        with contextlib.ExitStack() as stack:
            watcher = ThreadPoolExecutor(1, "handgrad-watch")  # it notes when a call ends, whatever the host is doing
            stack.callback(watcher.shutdown, wait=False)
            interrupted = None
            for indices, delivery in deliveries:
                if interrupted is None:  # the first delivery may have had the whole data set to copy
                    interrupted, self._resumed = stack.enter_context(_deferred_interrupt()), time.perf_counter()
                # Unless the scores decide what follows, the next epoch is queued behind them, so no device pauses.
                runs_ahead = self.is_resident and self._shows_quickly and not self.history.plateau
                if indices.trains and not runs_ahead and self._running and not self._running[-1].indices.trains:
                    self._settle()
                if self.stops_early and self.history.has_stalled:
                    break
                outcome = self._start(indices, self._receive(indices, delivery))
                self._running.append(_Call(indices, outcome, self._resumed, watcher.submit(_end_of, outcome)))
                self._settle(but=2 if runs_ahead and not indices.trains else 1)
                if interrupted.is_set():
                    break
                by_cost = max(_SOONEST_SAVE, _WORK_PER_SAVE * save_seconds)
                if time.perf_counter() - saved_at >= (by_cost if self.save_every is None else self.save_every):
                    save_seconds, saved_at = self._save(), time.perf_counter()
            self._settle()
            return self.save(self.state, self.best)

    def _receive(self, indices: BatchIndices, delivery: Future[Chunk]) -> Chunk:
        """Rows that arrive while the last call runs are queued behind it. Only idle devices count as waiting."""
        if self._running:
            wait([delivery, self._running[-1].ended], return_when=FIRST_COMPLETED)
        if not delivery.done():
            start = time.perf_counter()
            self._settle()  # the devices are idle meanwhile, and while rows are being copied this can take long
            delivery.result()
            self.history.current.waited += (time.perf_counter() - start) * indices.trains
        return delivery.result()

    def _start(self, indices: BatchIndices, chunk: Chunk) -> Any:
        if indices.trains:
            if self.history.plateau:
                indices = replace(indices, rate_factor=self.history.plateau.rate_factor)
            self.state, outcome = self.trainer.advance(self.state, chunk, indices)
        else:
            outcome = self.trainer.score(self.state, chunk, indices)
        for array in jax.tree.leaves(outcome):
            if isinstance(array, jax.Array) and (indices.steps or not indices.trains):
                array.copy_to_host_async()
        return outcome

    def _settle(self, but: int = 0) -> None:
        """Waits for the running calls, `but` the last few, and enters them in the history."""
        while len(self._running) > but:
            self._enter(self._running.popleft())

    def _enter(self, call: _Call) -> None:
        indices, history = call.indices, self.history
        since, self._ended = max(call.began, self._ended), call.ended.result()
        has_news = indices.steps or not indices.trains  # within a step, no loss is fetched
        if indices.trains:
            values = np.asarray(call.outcome) if has_news else np.empty(0, np.float32)
            history.current.seconds += self._ended - since
            history.add_steps(values[: indices.steps], indices.batch, self.schedule.steps_per_epoch, self.may_skip)
        else:
            self.sums.add(call.outcome, indices.count)
            if indices.ends_epoch:
                history.end_epoch(self.sums.taken())
                if history.plateau and history.kept_epoch == len(history.epochs):
                    self.best = None  # so that the host never holds two copies
                    self.best = self.trainer.weights(self.state)
        if has_news:
            start = time.perf_counter()
            self.show(history)
            if not indices.trains and indices.ends_epoch:
                self._resumed = time.perf_counter()
                self._shows_quickly = self._resumed - start < _QUICK_SECONDS

    def _save(self) -> float:
        """Returns the seconds that it took. Among a step's micro-batches, it saves the state before that step."""
        self._settle()
        start = time.perf_counter()
        self.save(self.state, self.best)
        self._resumed = time.perf_counter()
        return self._resumed - start


@contextlib.contextmanager
def _deferred_interrupt() -> Iterator[threading.Event]:
    """In mid-call there is no state to save, so the first Ctrl-C only sets the event, and is raised at the end."""
    event = threading.Event()
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield event
        return

    def defer(*_: object) -> None:
        event.set()
        signal.signal(signal.SIGINT, signal.default_int_handler)

    signal.signal(signal.SIGINT, defer)
    try:
        yield event
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    if event.is_set():
        raise KeyboardInterrupt
