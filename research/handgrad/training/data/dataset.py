"""What reading gives, and the steps towards it that every format shares."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from handgrad.training.data.rows import Layout, Rows
from handgrad.training.data.schema import Feature, Schema

_HASHED_WHOLE_BYTES, _SAMPLES, _SAMPLE_BYTES = 2**24, 256, 2**14


@dataclass(frozen=True)
class Origin:
    """The files that rows came from, each with its number of rows."""

    files: Sequence[tuple[str, int]]

    def __len__(self) -> int:
        return sum(rows for _, rows in self.files)

    def __str__(self) -> str:
        return self.files[0][0] + (f" and {len(self.files) - 1:,} more" if len(self.files) > 1 else "")

    def place(self, row: int) -> str:
        for name, rows in self.files:
            if row < rows:
                return f"{name}, row {row + 1}"
            row -= rows
        raise IndexError("the row is past the last file")


def column_words(name: str) -> str:
    return name if name.startswith("column ") else f"column {name!r}"


@dataclass(frozen=True)
class Targets:
    """As a file has them."""

    parts: list[np.ndarray]  # [rows, columns], of numbers or text
    names: list[str]
    origin: Origin
    spellings: list[str] | None = None  # what the numbers in `parts` stand for, if they are codes
    in_order: bool = False  # the spellings are the classes, whether or not each occurs
    guessed: bool = False  # nobody named the column


@dataclass(frozen=True)
class Samples:
    """A format's reader gives these. No row has been dropped for its target yet."""

    parts: list[np.ndarray]  # [rows, stored columns]
    layout: Layout
    features: list[Feature]
    columns: list[str]
    origin: Origin
    targets: Targets | None
    is_scanned: bool = True  # its missing cells have been counted, and it has no infinity


@dataclass(frozen=True)
class Dataset:
    x: Rows  # not standardised. A missing number is NaN, and a missing or unseen category is all zeros.
    y: Rows | None  # int32 [count, 1] of class numbers, or float32 [count, outputs]
    schema: Schema
    fingerprint: str
    test: "Dataset | None"
    origin: Origin = field(repr=False)
    is_scanned: bool = True
    validation: "Dataset | None" = None  # the files or npz keys that are named as validation data

    def locate(self, row: int, column: int) -> str:
        return f"{self.origin.place(self.x.stored_row(row))}, {column_words(self.schema.feature_at(column).name)}"


def fingerprint(schema: Schema, matrices: Sequence[Rows], file_sizes: Sequence[int]) -> str:
    """Of the content, and of no name or date. A large matrix is sampled in runs of rows, from its first to its last."""
    digest = hashlib.sha256(json.dumps([vars(schema), file_sizes], default=vars).encode())
    for rows in matrices:
        row_bytes = rows.width * rows.dtype.itemsize
        run = len(rows) if len(rows) * row_bytes <= _HASHED_WHOLE_BYTES else max(1, _SAMPLE_BYTES // row_bytes)
        sample = np.empty((run, rows.width), rows.dtype)
        digest.update(f"{len(rows)} {rows.dtype}".encode())
        for start in np.unique(np.linspace(0, len(rows) - run, _SAMPLES).astype(np.int64)):
            rows.take(np.arange(start, start + run), sample)
            digest.update(sample.data)
    return digest.hexdigest()[:32]
