"""How a file's columns became features and classes: all that is needed to read another file the same way."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any, Literal

from pydantic import ValidationError

from handgrad.errors import HandgradError
from handgrad.system.validation import adapter_of, message_of

Role = Literal["number", "date", "category", "key", "unused"]
DateOrder = Literal["dmy", "mdy"]
Cycle = Literal["day", "week", "year"]
CYCLE_DAYS: dict[Cycle, float] = {"day": 1, "week": 7, "year": 365.2425}
STORED_WIDTHS = {"number": 1, "category": 1, "date": 1 + 2 * len(CYCLE_DAYS)}  # a time, and its sines and cosines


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
        for feature in self.features:
            if (column := column - feature.width) < 0:
                return feature
        raise IndexError("the column is past the last feature")

    def as_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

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
