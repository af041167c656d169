"""What reading gives, and the steps towards it that every format shares."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from handgrad.training.data.rows import Rows
from handgrad.training.data.schema import Column, Schema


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
    origins: list[float] = field(default_factory=list)  # a table's columns have had these subtracted


@dataclass(frozen=True)
class Samples:
    """A format's reader gives these. No row has been dropped for its target yet."""

    parts: list[np.ndarray]  # [rows, stored columns]
    stored: list[Column]  # all but the targets
    columns: list[str]
    origin: Origin
    targets: Targets | None
    origins: np.ndarray | None = None  # still to be subtracted from an array's columns
    keys: Any = None  # an Arrow table of text, of the columns that a join or the predictions need


@dataclass(frozen=True)
class Dataset:
    x: Rows  # not standardised. A missing number is NaN, and a missing or unseen category is all zeros.
    y: Rows | None  # int32 [count, 1] of class numbers, or float32 [count, outputs]
    schema: Schema
    fingerprint: str
    test: "Dataset | None"
    origin: Origin = field(repr=False)
    is_scanned: bool = True  # its missing cells have been counted, and it has no infinity, as is so of a table
    validation: "Dataset | None" = None  # the files or npz keys that are named as validation data
    paths: Sequence[Path] = ()  # the file of each shard of x
    formats: Collection[str] = ()  # of the files of x and y, or "frame"
    keys: Any = None  # as in Samples

    @property
    def parts(self) -> list["Dataset"]:
        return [part for part in (self, self.validation, self.test) if part]

    def locate(self, row: int, column: int) -> str:
        return f"{self.origin.place(self.x.stored_row(row))}, {column_words(self.schema.feature_at(column).name)}"
