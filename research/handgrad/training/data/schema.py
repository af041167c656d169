"""How a file's columns became features and classes: all that is needed to read another file the same way."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from handgrad.errors import HandgradError


@dataclass(frozen=True)
class Feature:
    name: str
    categories: list[str] | None = None  # None for a number

    @property
    def width(self) -> int:
        return 1 if self.categories is None else len(self.categories)


@dataclass(frozen=True)
class Schema:
    features: list[Feature]
    classes: list[str] | None
    targets: list[str]
    columns: list[str]  # all that the file had, in order, to match a file with no header

    @property
    def width(self) -> int:
        return sum(feature.width for feature in self.features)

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
            schema = cls(**{**fields, "features": [Feature(**feature) for feature in fields["features"]]})
        except (TypeError, KeyError) as error:
            raise HandgradError(f"the saved description of the data is malformed: {error!r}") from None
        optional = [schema.classes, *(feature.categories for feature in schema.features)]
        checks = {
            "features": schema.features and _are_names([feature.name for feature in schema.features]),
            "classes or categories": all(names is None or (names and _are_names(names)) for names in optional),
            "targets": _are_names(schema.targets),
            "columns": _are_names(schema.columns),
        }
        if wrong := [name for name, passed in checks.items() if not passed]:
            raise HandgradError(
                f"the saved description of the data is malformed: its {wrong[0]} are not a list of names"
            )
        if not {feature.name for feature in schema.features} <= set(schema.columns):
            raise HandgradError("the saved description of the data is malformed: a feature is not among its columns")
        return schema


def _are_names(names: Any) -> bool:
    return isinstance(names, list) and all(isinstance(name, str) for name in names) and len(set(names)) == len(names)
