"""What reading gives: the rows, and the schema by which another file is read in the same way."""

from bisect import bisect
from collections.abc import Collection, Iterable, Sequence
from dataclasses import asdict, dataclass, field
from itertools import accumulate
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import ValidationError

from handgrad.errors import HandgradError
from handgrad.system.validation import adapter_of, message_of
from handgrad.training.data.cells import column_words, spelt
from handgrad.training.data.rows import Rows

Role = Literal["number", "date", "category", "key", "unused"]
DateOrder = Literal["dmy", "mdy"]
Cycle = Literal["day", "week", "year"]
CYCLE_DAYS: dict[Cycle, float] = {"day": 1, "week": 7, "year": 365.2425}
STORED_WIDTHS = {"number": 1, "category": 1, "date": 1 + 2 * len(CYCLE_DAYS)}  # a time, and its sines and cosines
_MOST_VALUES, _MOST_LETTERS = 100_000, 1000
TOO_VARIED = f"it has over {_MOST_VALUES:,} different values, or one of over {_MOST_LETTERS:,} letters"


@dataclass(frozen=True)
class Feature:
    """A category if it has `categories`, a date if it has `cycles`, and otherwise a number."""

    name: str
    categories: list[str] | None = None
    pools_rare: bool = False  # one more input stands for every other value
    cycles: list[Cycle] | None = None  # after the time in days, each gives a sine and a cosine
    order: DateOrder | None = None  # of a date such as 03/04/2024
    origin: float = 0.0  # subtracted in float64, before a number or a time becomes float32

    @property
    def role(self) -> Role:
        return "category" if self.categories is not None else "number" if self.cycles is None else "date"

    @property
    def inputs(self) -> list[str]:
        if self.categories is not None:
            return [f"{self.name}: {value}" for value in self.categories + ["(other)"] * self.pools_rare]
        return [self.name, *(f"{self.name}: {wave} of {c}" for c in self.cycles or () for wave in ("sin", "cos"))]

    @property
    def width(self) -> int:
        return len(self.inputs)


@dataclass(frozen=True)
class Schema:
    features: list[Feature]
    classes: list[str] | None
    targets: list[str]
    columns: list[str]  # all that the file had, in order, to match a file with no header
    keys: list[str] = field(default_factory=list)
    target_origins: list[float] = field(default_factory=list)  # empty if all are 0

    @property
    def width(self) -> int:
        return sum(feature.width for feature in self.features)

    @property
    def origins(self) -> list[float]:
        """Of each input."""
        return [origin for feature in self.features for origin in [feature.origin] + [0.0] * (feature.width - 1)]

    def feature_at(self, column: int) -> Feature:
        """`column` counts after encoding."""
        return [feature for feature in self.features for _ in feature.inputs][column]

    def as_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, fields: Any) -> "Schema":
        try:
            schema: Schema = adapter_of(cls).validate_python(fields, extra="forbid")
        except ValidationError as error:
            raise HandgradError(f"the saved schema is malformed: {message_of(error.errors()[0])}") from None
        names = {feature.name for feature in schema.features}
        if not names or not names <= set(schema.columns) or len(schema.target_origins) not in (0, len(schema.targets)):
            raise HandgradError("the saved schema is malformed: its features or targets do not match its columns")
        return schema


@dataclass
class Column:
    """A column as it is stored, before the training rows decide how it is encoded."""

    name: str
    role: Role
    index: int  # in its file
    is_given: bool = False  # the user, its type or an earlier schema chose its role
    origin: float | None = None  # None until it has had a value
    order: DateOrder | None = None
    is_target: bool = False
    is_carried: bool = False  # its text is kept, to join the labels by or for the predictions
    place: int = 0  # of its first stored column
    counts: dict[str, int] = field(default_factory=dict)  # the rows of each of a category's values, by code
    is_full: bool = False  # it has more values than those, or longer ones
    missing: int = 0  # rows
    remark: str = ""

    def __str__(self) -> str:
        return column_words(self.name)

    def encode(self, distinct: Iterable[str], indices: np.ndarray) -> np.ndarray:
        """Counts each distinct[index] among the column's values, and gives its float32 code, or NaN if it is empty.

        Only spaces and Unicode form make no difference here.
        """
        texts = [text if text in self.counts else spelt(text) for text in distinct]
        for text, times in zip(texts, np.bincount(indices).tolist(), strict=True):
            if text:
                self.counts[text] = self.counts.get(text, 0) + times
        self.is_full = len(self.counts) > _MOST_VALUES or max(map(len, texts)) > _MOST_LETTERS
        codes = {text: code for code, text in enumerate(self.counts)}
        return np.array([codes.get(text, np.nan) for text in texts], np.float32)[indices]


@dataclass(frozen=True)
class Origin:
    """The files that rows came from, each with its number of rows."""

    files: Sequence[tuple[str, int]]

    @property
    def starts(self) -> list[int]:
        """The first row of each file, and then the number of all rows."""
        return [0, *accumulate(rows for _, rows in self.files)]

    def __len__(self) -> int:
        return self.starts[-1]

    def __str__(self) -> str:
        return self.files[0][0] + (f" and {len(self.files) - 1:,} more" if len(self.files) > 1 else "")

    def place(self, row: int) -> str:
        file = bisect(self.starts, row) - 1
        return f"{self.files[file][0]}, row {row - self.starts[file] + 1}"


@dataclass(frozen=True)
class Samples:
    """The features or the targets, as a format's reader gives them. No row has been dropped for its target yet."""

    parts: list[np.ndarray]  # [rows, stored columns]
    stored: list[Column]
    names: list[str]  # of all the file's columns
    origin: Origin
    offsets: Sequence[float] = ()  # an array is stored as it came, so its columns' origins are still to be subtracted
    targets: "Samples | None" = None
    keys: Any = None  # an Arrow table of text, of the columns that a join or the predictions need
    classes: list[str] | None = None  # what the codes in `parts` stand for, if the classes are listed somewhere


@dataclass(frozen=True)
class Dataset:
    x: Rows  # not standardised. A missing number is NaN, and a missing or unseen category is all zeros.
    y: Rows | None  # int32 [count, 1] of class numbers, or float32 [count, outputs]
    schema: Schema
    fingerprint: str
    origin: Origin = field(repr=False)
    is_scanned: bool = True  # its missing cells have been counted, and it has no infinity, as is so of a table
    paths: Sequence[Path] = ()  # the file of each shard of x
    formats: Collection[str] = ()  # of the files of x and y, or "frame"
    keys: Any = None  # as in Samples
    summary: str = ""  # of what became of each column
    validation: "Dataset | None" = None  # the files or npz keys that are named as validation data
    test: "Dataset | None" = None

    @property
    def parts(self) -> list["Dataset"]:
        return [part for part in (self, self.validation, self.test) if part]

    def locate(self, row: int, column: int) -> str:
        place = self.origin.place(row if self.x.kept is None else int(self.x.kept[row]))
        return f"{place}, {column_words(self.schema.feature_at(column).name)}"
