"""What the user asked to be read."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np

from handgrad.errors import HandgradError
from handgrad.system.words import Note
from handgrad.training.data.schema import Schema

Task = Literal["labels", "values", "input"]

# The comma and the space are judged against the others, so they come last.
SEPARATORS = "\t;|\u060c\u061b, "
_SEPARATOR_NAMES = {"tab": "\t", "\\t": "\t", "space": " ", "comma": ",", "semicolon": ";", "bar": "|"}


@dataclass(frozen=True)
class DataSource:
    """`target`, `ignore` and `categorical` list columns by name or 1-based number, with commas between them."""

    data: Path | np.ndarray
    labels: Path | np.ndarray | None = None
    target: str | None = None  # also a key of an npz, or CIFAR-100's "coarse" or "fine"
    ignore: str | None = None
    categorical: str | None = None  # a table's columns to one-hot, though they hold numbers
    header: bool | None = None
    decimal: str | None = None
    encoding: str | None = None
    separator: str | None = None  # one of SEPARATORS, or its name
    exclude: str | None = None  # a folder's files or an npz's keys, as names or patterns with commas between them

    @property
    def separator_mark(self) -> str | None:
        return self.separator and _SEPARATOR_NAMES.get(self.separator.lower(), self.separator)

    def __post_init__(self) -> None:
        if self.separator_mark not in (None, *SEPARATORS):
            raise HandgradError(f"--separator must be comma, semicolon, tab, bar or space, not {self.separator!r}")
        if self.decimal not in (None, ".", ","):
            raise HandgradError(f"--decimal must be '.' or ',', not {self.decimal!r}")
        try:
            "a".encode(self.encoding or "utf-8")
        except (LookupError, ValueError):
            raise HandgradError(f"unknown --encoding {self.encoding!r}; try utf-8, cp1251 or cp1252") from None


@dataclass(frozen=True)
class ReadRequest:
    source: DataSource
    task: Task
    note: Note
    like: Schema | None
    needs_targets: bool

    @property
    def wants_targets(self) -> bool:
        return self.needs_targets and self.task != "input"
