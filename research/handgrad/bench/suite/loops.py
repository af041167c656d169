"""What runs in a worker to time a training loop. The loop stays alive from its check to its last turn."""

import functools
import math
import queue
import threading
from collections.abc import Sequence
from importlib import import_module
from typing import Any

from handgrad.backends import BACKENDS, out_of_memory_as_error
from handgrad.bench.config import Cell
from handgrad.bench.pool import Fields
from handgrad.bench.suite.task import Loop, Task
from handgrad.bench.timing.clock import RepeatedCall
from handgrad.bench.timing.sampling import Prepared
from handgrad.errors import WrongResultError

_CHECKED_EPOCHS = 3
_ENDLESS = 10**6  # epochs, and seconds between checkpoints


class TrainLoop:
    """One call of `handgrad.train`, in a thread that goes on to the next epoch only when that is asked for.

    An epoch includes all that `train` does in it: shuffling, the steps, and scoring one batch of validation rows.
    """

    def __init__(self, cell: Cell, task: Task) -> None:
        self._pending = 0
        self._asked: queue.SimpleQueue[None] = queue.SimpleQueue()  # the thread idles here, and ends with its process
        self._ended: queue.SimpleQueue[float | BaseException] = queue.SimpleQueue()
        threading.Thread(target=self._train, args=(cell, task), daemon=True).start()

    def _train(self, cell: Cell, task: Task) -> None:
        from handgrad.training.job import train

        def pause(epoch: dict[str, Any]) -> None:
            self._ended.put(epoch["training_loss"])
            self._asked.get()

        self._asked.get()
        try:
            train(
                task.net,
                *task.load(),
                out=task.folder / cell.backend,
                overwrite=True,
                quiet=True,
                on_epoch=pause,
                epochs=_ENDLESS,
                save_every=_ENDLESS,
                batch=task.batch,
                lr=task.rate,
                held_out=1 / (task.steps + 1),
                standardize=task.net.target == "labels",  # other targets would be scaled, and so would the loss
                **vars(cell.runner),
            )
        except BaseException as error:
            self._ended.put(error)

    def checked_epoch(self) -> float:
        self.start_epoch()
        return self.wait(None)

    def start_epoch(self) -> None:
        self._pending += 1
        self._asked.put(None)

    def wait(self, _: None) -> float:
        """Returns the last epoch's training loss."""
        loss = math.nan
        while self._pending:
            if isinstance(ended := self._ended.get(), BaseException):
                raise ended
            loss, self._pending = ended, self._pending - 1
        return loss


def import_libraries(cell: Cell) -> type:
    """Returns the class of the cell's loop."""
    if BACKENDS[cell.backend].by_hand:
        import_module("handgrad.training.job")
        return TrainLoop
    if cell.backend == "jax-autodiff":
        return import_module("handgrad.bench.suite.jax_loop").JaxLoop
    return import_module("handgrad.bench.suite.torch_loop").TorchLoop


def listed(losses: Sequence[float]) -> str:
    return ", ".join(f"{loss:.3g}" for loss in losses)


@functools.cache
def _started(cell: Cell, task: Task) -> tuple[Loop, list[float]]:
    with out_of_memory_as_error(cell.net, cell.batch):
        loop: Loop = import_libraries(cell)(cell, task)
        return loop, [loop.checked_epoch() for _ in range(_CHECKED_EPOCHS)]


def check(cell: Cell, task: Task) -> Fields:
    _, losses = _started(cell, task)
    if not (all(map(math.isfinite, losses)) and losses[-1] < losses[0]):
        raise WrongResultError(f"it does not learn: its epochs' losses are {listed(losses)}")
    return {"losses": losses, "graph_replay": cell.backend == "torch-compile" and cell.device == "gpu"}


def prepare(cell: Cell, task: Task) -> Prepared:
    fields, (loop, _) = check(cell, task), _started(cell, task)
    epochs = RepeatedCall(loop.start_epoch, loop.wait)

    def sample(count: int) -> Fields:
        loop.wait(loop.start_epoch())  # a loop that runs ahead may have done a part of this one during its pause
        epoch_ms, calls = epochs.take_samples(count)
        return {"step_ms": [ms / task.steps for ms in epoch_ms], "calls_per_sample": {"step": calls * task.steps}}

    return fields, sample
