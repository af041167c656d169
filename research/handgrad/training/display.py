"""What a run shows on standard error: a bar on a terminal, and otherwise a line now and then."""

import bisect
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

from handgrad.system.hardware.host import own_memory
from handgrad.training.history import Epoch, History
from handgrad.training.mesh import DeviceMesh
from handgrad.training.schedule import Schedule

_BAR_SECONDS, _LOG_SECONDS = 0.1, 30
_LOG_EPOCHS = 20  # a run prints the scores of about this many epochs
_UP_TO, _EVERY = (5, 30, 200), (1, 5, 20, 100)  # or, with no known end, of each up to the 5th, each 5th to the 30th, …


class Display:
    def __init__(self, quiet: bool) -> None:
        self._quiet, self._console = quiet, Console(stderr=True)

    def note(self, text: str) -> None:
        if not self._quiet:
            print(text, file=sys.stderr, flush=True)

    def _bar(self) -> Progress:
        columns = (BarColumn(12), TimeRemainingColumn(compact=True), TextColumn("{task.description}", markup=False))
        hidden = self._quiet or not self._console.is_terminal
        return Progress(*columns, console=self._console, transient=True, disable=hidden)

    @contextmanager
    def counting(self, title: str, total: int) -> Iterator[Callable[[int], None]]:
        with self._bar() as bar:
            task = bar.add_task(title, total=total)
            yield lambda done: bar.advance(task, done)

    @contextmanager
    def training(self, mesh: DeviceMesh, epochs: int | None, schedule: Schedule) -> Iterator[Callable[[History], None]]:
        """`epochs` is None if the run stops by itself. Its lines then thin out as it goes on."""
        shown_at, steps_per_epoch = time.monotonic(), schedule.steps_per_epoch
        pause = _BAR_SECONDS if self._console.is_terminal else _LOG_SECONDS

        def show(history: History) -> None:
            nonlocal shown_at
            ended, epoch = len(history.epochs), history.current
            if self._quiet:
                return
            every = -(-epochs // _LOG_EPOCHS) if epochs else _EVERY[bisect.bisect(_UP_TO, ended)]
            if not epoch.steps and (ended % every == 0 or ended == epochs):
                last, number = history.epochs[-1], f"{ended:,}/{epochs:,}" if epochs else f"{ended:,}"
                self.note(f"Epoch {number}: {_scores(last, schedule.scored_set)}; {_pace(last, mesh)}")
            elif epoch.steps and time.monotonic() - shown_at >= pause:
                text = f"epoch {ended + 1:,}: {_pace(epoch, mesh)}"
                bar.update(task, completed=ended * steps_per_epoch + epoch.steps, description=text)
                if bar.disable:
                    self.note(f"Step {epoch.steps:,}/{steps_per_epoch:,} of {text}")
            else:
                return
            shown_at = time.monotonic()

        with self._bar() as bar:
            task = bar.add_task("compiling", total=epochs and epochs * steps_per_epoch)
            yield show


def _scores(epoch: Epoch, scored_set: str) -> str:
    measure = f"RMS error {epoch.rmse:.4g}" if epoch.accuracy is None else f"accuracy {epoch.accuracy:.2%}"
    skipped = f", {epoch.skipped_steps:,} of its steps skipped for overflow" if epoch.skipped_steps else ""
    scored = "then on training rows," if scored_set == "training" else scored_set
    return f"training loss {epoch.training_loss:.4g}{skipped}; {scored} loss {epoch.loss:.4g}, {measure}"


def _pace(epoch: Epoch, mesh: DeviceMesh) -> str:
    memory = f"RAM {own_memory() / 2**30:.2f}"
    if mesh.device == "gpu":
        memory += f", GPU {(mesh.local[0].memory_stats() or {}).get('peak_bytes_in_use', 0) / 2**30:.2f}"
    return f"{epoch.rows / epoch.seconds:,.0f} samples/s, {epoch.waited / epoch.seconds:.0%} data wait, {memory} GiB"
