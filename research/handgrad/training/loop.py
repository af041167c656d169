"""Drives a run. The host stays one call ahead of the devices, and the data loader further still."""

import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, wait
from dataclasses import dataclass, field, replace
from typing import Any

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
_POLL_SECONDS = 1e-3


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
    queues_scores: bool = False  # whether the host starts a call that scores without doing any of its work
    best: Weights | None = None  # in host memory, if the history has a plateau and an epoch has ended

    _running: tuple[BatchIndices, Any] | None = None
    _since: float = 0.0  # the time up to here has been counted

    def run(self, deliveries: Iterable[Delivery]) -> Any:
        """Ends with a checkpoint, also after Ctrl-C, and returns what `save` returns for that."""
        save_seconds = sum(leaf.nbytes for leaf in jax.tree.leaves(self.state)) / _GUESSED_WRITING
        saved_at = time.perf_counter()
        with contextlib.ExitStack() as stack:
            interrupted = None
            for indices, delivery in deliveries:
                if interrupted is None:  # the first delivery may have had the whole data set to copy
                    interrupted, self._since = stack.enter_context(_deferred_interrupt()), time.perf_counter()
                is_turning = self._running and self._running[0].trains != indices.trains
                if is_turning and (indices.trains or not (self.queues_scores and self.history.epochs)):
                    self._settle()  # so that no time of scoring counts as training, and the scores decide what follows
                if self.stops_early and self.history.has_stalled:
                    break
                self._start(indices, self._receive(indices, delivery))
                if interrupted.is_set():
                    break
                by_cost = max(_SOONEST_SAVE, _WORK_PER_SAVE * save_seconds)
                if time.perf_counter() - saved_at >= (by_cost if self.save_every is None else self.save_every):
                    save_seconds, saved_at = self._save(), time.perf_counter()
            self._settle()
            return self.save(self.state, self.best)

    def _receive(self, indices: BatchIndices, delivery: Future[Chunk]) -> Chunk:
        """Rows that arrive while the last call runs are queued behind it. Only idle devices count as waiting."""
        while self._is_busy() and not delivery.done():
            wait([delivery], _POLL_SECONDS)
        if not delivery.done():
            start = time.perf_counter()
            self._settle()  # the devices are idle meanwhile, and while rows are being copied this can take long
            delivery.result()
            self.history.current.waited += (time.perf_counter() - start) * indices.trains
        return delivery.result()

    def _is_busy(self) -> bool:
        outcomes = jax.tree.leaves(self._running[1]) if self._running else []
        return any(hasattr(outcome, "is_ready") and not outcome.is_ready() for outcome in outcomes)

    def _start(self, indices: BatchIndices, chunk: Chunk) -> None:
        if indices.trains:
            if self.history.plateau:
                indices = replace(indices, rate_factor=self.history.plateau.rate_factor)
            self.state, outcome = self.trainer.advance(self.state, chunk, indices)
        else:
            outcome = self.trainer.score(self.state, chunk, indices)
        for array in jax.tree.leaves(outcome):
            if isinstance(array, jax.Array) and (indices.steps or not indices.trains):
                array.copy_to_host_async()
        self._settle()
        self._running = indices, outcome

    def _settle(self) -> None:
        """Waits for the running call, and enters it in the history."""
        if self._running is None:
            return
        (indices, outcome), self._running = self._running, None
        # Every device must have finished with its rows, and np.asarray waits for the first alone.
        jax.block_until_ready(outcome)
        has_news, history = indices.steps or not indices.trains, self.history  # within a step, no loss is fetched
        if indices.trains:
            values = np.asarray(outcome) if has_news else np.empty(0, np.float32)
            since, self._since = self._since, time.perf_counter()
            history.current.seconds += self._since - since
            history.add_steps(values[: indices.steps], indices.batch, self.schedule.steps_per_epoch, self.may_skip)
        else:
            self.sums.add(outcome, indices.count)
            if indices.ends_epoch:
                history.end_epoch(self.sums.taken())
                if history.plateau and history.kept_epoch == len(history.epochs):
                    self.best = None  # so that the host never holds two copies
                    self.best = self.trainer.weights(self.state)
        if has_news:
            self.show(history)
        if not indices.trains:
            self._since = time.perf_counter()

    def _save(self) -> float:
        """Returns the seconds that it took. Among a step's micro-batches, it saves the state before that step."""
        self._settle()
        start = time.perf_counter()
        self.save(self.state, self.best)
        self._since = time.perf_counter()
        return self._since - start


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
