"""A run's account of its epochs, and the rule that stops one that diverges."""

import csv
import io
import math
from dataclasses import dataclass, field

import numpy as np

from handgrad.errors import DivergedError

_POINTS = 20  # of the training loss, in an epoch
_MOST_SKIPS = 10  # in a row, in fp16
_BLOWN_UP = 1000  # a run has diverged if an epoch's loss is this many times the first step's, and as many times 1


@dataclass
class Epoch:
    """Its scores are None until it has ended."""

    steps: int = 0
    skipped_steps: int = 0
    rows: int = 0
    seconds: float = 0.0  # of its steps, including compilation and the wait for data
    waited: float = 0.0
    loss_sums: list[float] = field(default_factory=lambda: [0.0] * _POINTS)  # over the rows of each equal part
    loss_rows: list[int] = field(default_factory=lambda: [0] * _POINTS)
    loss: float | None = None
    accuracy: float | None = None
    rmse: float | None = None

    @property
    def training_loss(self) -> float:
        return sum(self.loss_sums) / sum(self.loss_rows) if any(self.loss_rows) else math.nan

    def summary(self, number: int) -> dict[str, float | None]:
        return {
            "epoch": number,
            "training_loss": self.training_loss,
            "loss": self.loss,
            "accuracy": self.accuracy,
            "rmse": self.rmse,
            "seconds": self.seconds,
            "samples_per_second": self.rows / self.seconds,
            "wait_share": self.waited / self.seconds,
            "skipped_steps": self.skipped_steps,
        }


@dataclass
class History:
    epochs: list[Epoch] = field(default_factory=list)  # those that have ended
    current: Epoch = field(default_factory=Epoch)
    first_loss: float | None = None
    skips_in_a_row: int = 0

    @property
    def steps(self) -> int:
        return sum(epoch.steps for epoch in (*self.epochs, self.current))

    def table(self) -> list[dict[str, float | None]]:
        return [epoch.summary(number) for number, epoch in enumerate(self.epochs, start=1)]

    def as_csv(self) -> bytes:
        rows, text = self.table(), io.StringIO()
        writer = csv.DictWriter(text, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
        return text.getvalue().encode()

    def add_steps(self, losses: np.ndarray, batch: int, steps_per_epoch: int, may_skip: bool) -> None:
        """NaN marks a step that was not taken. Only in fp16 is that to be expected now and then."""
        epoch = self.current
        for loss in losses.tolist():
            part, is_skipped = epoch.steps * _POINTS // steps_per_epoch, math.isnan(loss)
            epoch.steps, epoch.rows = epoch.steps + 1, epoch.rows + batch
            self.skips_in_a_row = self.skips_in_a_row + 1 if is_skipped else 0
            if not is_skipped:
                self.first_loss = loss if self.first_loss is None else self.first_loss
                epoch.loss_sums[part] += loss * batch
                epoch.loss_rows[part] += batch
            elif not may_skip:
                raise self._diverged("the loss or a gradient is not finite")
            elif self.skips_in_a_row >= _MOST_SKIPS:
                raise self._diverged(f"{_MOST_SKIPS} steps in a row overflowed fp16", ", or bf16")
            epoch.skipped_steps += is_skipped

    def end_epoch(self, loss: float, measure: float, classifies: bool) -> None:
        """`loss` and `measure`, which is the accuracy or the squared error, are means over the scored rows."""
        epoch, first = self.current, self.first_loss or 0
        if not any(epoch.loss_rows):
            raise self._diverged("every step of the epoch overflowed fp16", ", or bf16")
        if epoch.training_loss > _BLOWN_UP * max(first, 1):
            raise self._diverged(f"the loss has grown from {first:.3g} to {epoch.training_loss:.3g}")
        if not math.isfinite(loss + measure):
            raise self._diverged("the loss on the scored rows is not finite", ", or look for a huge value in them")
        epoch.loss = loss
        epoch.accuracy, epoch.rmse = (measure, None) if classifies else (None, math.sqrt(measure))
        self.epochs.append(epoch)
        self.current = Epoch()

    def _diverged(self, sign: str, remedy: str = "") -> DivergedError:
        place = f"step {self.current.steps:,} of epoch {len(self.epochs) + 1:,}"
        return DivergedError(f"training diverged at {place}: {sign}; try a smaller --lr, or --standardize{remedy}")
