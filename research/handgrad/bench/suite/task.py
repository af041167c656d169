"""What every training loop of a case learns, and what the benchmark needs of such a loop."""

import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from handgrad.model import Network


@dataclass(frozen=True)
class Task:
    """An epoch has `steps` whole batches of float32 rows. One more batch is what `train` validates on."""

    net: Network
    batch: int
    steps: int
    folder: Path

    @property
    def rows(self) -> int:
        return self.steps * self.batch

    @property
    def data_bytes(self) -> int:
        return 4 * (self.rows + self.batch) * (self.net.n + self.net.target_columns)

    @property
    def rate(self) -> float:
        """Adam's first steps move every weight by the rate, which a very wide layer adds up."""
        return min(1e-3, 1 / max(self.net.n, self.net.widest_layer))

    def save(self) -> None:
        x, y = self.net.sample(self.rows + self.batch)
        self.folder.mkdir()
        for name, array in {"x": x, "y": y}.items():
            if array is not None:
                np.save(self.folder / f"{name}.npy", array)

    def load(self, rows: int | None = None) -> tuple[np.ndarray, np.ndarray | None]:
        x, y = (self.folder / f"{name}.npy" for name in "xy")
        return np.load(x)[:rows], np.load(y)[:rows] if self.net.target_columns else None

    def remove(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)


class Loop(Protocol):
    def checked_epoch(self) -> float:
        """Trains for an epoch, and returns the mean of its steps' losses."""

    def start_epoch(self) -> Any:
        """The epoch may still be running when this returns."""

    def wait(self, started: Any) -> object:
        """Waits for all the epochs that have been started."""
