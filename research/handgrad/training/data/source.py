"""What the user asked to be read."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from handgrad.errors import HandgradError
from handgrad.system.words import Note
from handgrad.training.data.schema import DateOrder, Role, Schema

Task = Literal["labels", "values", "input"]
ROLE_OPTIONS: dict[str, Role] = {
    "numeric": "number",
    "date": "date",
    "categorical": "category",
    "key": "key",
    "ignore": "unused",
}

# The comma and the space are judged against the others, so they come last.
SEPARATORS = "\t;|\u060c\u061b, "
_SEPARATOR_NAMES = {"tab": "\t", "\\t": "\t", "space": " ", "comma": ",", "semicolon": ";", "bar": "|"}


def is_frame(data: Any) -> bool:
    """Whether it is a DataFrame or a Series. This does not import pandas."""
    return hasattr(data, "iloc")


@dataclass(frozen=True)
class DataSource:
    """`target` and each of ROLE_OPTIONS list columns by name or 1-based number, with commas between them."""

    data: Any  # a path, a NumPy array, or a pandas DataFrame or Series
    labels: Any = None
    target: str | None = None  # also a key of an npz, or CIFAR-100's "coarse" or "fine"
    ignore: str | None = None
    categorical: str | None = None
    header: bool | None = None
    decimal: str | None = None
    encoding: str | None = None
    separator: str | None = None  # one of SEPARATORS, or its name
    exclude: str | None = None  # a folder's files or an npz's keys, as names or patterns with commas between them
    numeric: str | None = None
    date: str | None = None
    key: str | None = None
    date_order: DateOrder | None = None
    missing: str | None = None  # the words for a missing value, with commas between them
    spellings: Literal["keep", "merge"] | None = None  # of values such as `Male` and `male`, or `1` and `1.0`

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
    task: Task | None  # None if it follows from the target
    note: Note
    like: Schema | None
    needs_targets: bool
    outputs: int | None = None  # of the network, if its sizes are given
    carried: Sequence[str] = ()  # the columns whose text is kept: to join the labels by, or for the predictions

    @property
    def wants_targets(self) -> bool:
        return self.needs_targets and self.task != "input"
