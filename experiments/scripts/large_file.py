"""What time_streaming.py and time_budgets.py share: the file, and a run of `handgrad.train` on it."""

import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

import handgrad
from handgrad.system.hardware.host import cpu_count

Files = tuple[Path, Path]  # x and y
LEFT_OUT = 1000  # rows that handgrad scores on, and PyTorch skips
_ROWS_AT_ONCE = 200


def make_data(folder: Path, rows: int, sizes: list[int]) -> Files:
    """Sorted by class, with the class showing in one column. y is written last, so it marks a whole x."""
    x_path, y_path = (folder / f"{name}-{rows}-{sizes[0]}-{sizes[-1]}.npy" for name in "xy")
    if y_path.exists():
        return x_path, y_path
    y = np.arange(rows) * sizes[-1] // rows
    header_bytes = np.lib.format.open_memmap(x_path, "w+", np.float32, (rows, sizes[0])).offset

    def write(start: int) -> None:
        labels = y[start : start + _ROWS_AT_ONCE]
        block = np.random.default_rng(start).random((len(labels), sizes[0]), np.float32)
        block[np.arange(len(labels)), labels % sizes[0]] += 2
        with x_path.open("r+b") as file:  # twice as fast as through the map
            file.seek(header_bytes + start * block[0].nbytes)
            file.write(block.data)

    with ThreadPoolExecutor(cpu_count()) as pool:
        list(pool.map(write, range(0, rows, _ROWS_AT_ONCE)))
    with x_path.open("r+b") as file:
        os.fsync(file.fileno())  # or the disk would be written to during the timings
    np.save(y_path, y)
    return x_path, y_path


def train_unsaved(files: Files, sizes: list[int], **options: Any) -> Any:
    """A checkpoint is no part of an epoch's time, and writing a large one takes longer than all the epochs."""
    held_out = LEFT_OUT / len(np.load(files[1]))
    with tempfile.TemporaryDirectory() as out, mock.patch("handgrad.training.folder.RunFolder.save"):
        return handgrad.train(handgrad.mlp(sizes), *files, out=out, held_out=held_out, save_every=1e9, **options)
