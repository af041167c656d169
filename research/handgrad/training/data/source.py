"""What the user asked to be read, and which columns of a table or an array that makes features and targets."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

from handgrad.errors import HandgradError
from handgrad.system.words import Note
from handgrad.training.data.cells import column_words, listed, name_key
from handgrad.training.data.dataset import Column, DateOrder, Role, Schema

Task = Literal["labels", "values", "input"]
Part = Literal["features", "targets", "both"]  # what files hold
Places = list[int]  # of columns in their file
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
TARGET_NAMES = ("label", "labels", "target", "class", "y")
_KEY_NAMES = ("id", "unnamed:_0", "rowid")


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

    def with_options(self, **options: Any) -> "ReadRequest":
        return replace(self, source=replace(self.source, **options))


class UnlabelledError(HandgradError):
    """A table has the features of an earlier one, and no target."""


def numbered(count: int) -> list[str]:
    """The names of columns that have none."""
    return [f"column {number}" for number in range(1, count + 1)]


def is_named(names: list[str]) -> bool:
    return names != numbered(len(names))


@dataclass
class Table:
    """What is known of a table's or an array's columns before all its rows are read."""

    file: str
    names: list[str]
    holds_numbers: list[bool]  # by the types, or by the first rows
    types: dict[int, Role] = field(default_factory=dict)  # the roles that the file's own types settle
    unlikely: frozenset[int] = frozenset()  # never guessed to be the target: an index, or no name and no values
    decimal: str | None = None  # of numbers that are stored as text
    missing: str | None = None  # the user's words for a missing value
    empty_rows: int = 0  # that the last reading skipped

    @cached_property
    def keys(self) -> list[int]:
        """By their names. pandas and R leave an index unnamed."""
        names = ["id", *self.names[1:]] if self.names[0] == "column 1" else self.names
        return [place for place, name in enumerate(names) if name_key(name) in _KEY_NAMES] * is_named(self.names)

    def columns_in(self, text: str | None, flag: str = "--target") -> list[int]:
        """A name goes before a number, and a name with a comma in it before a list."""
        if text is None:
            return []
        names, places, found = self.names, _places(self.names), []
        parts, most = text.split(","), 1 + max(name.count(",") for name in names)
        while parts:
            taken = next((k for k in range(min(most, len(parts)), 1, -1) if name_key(",".join(parts[:k])) in places), 1)
            word, parts = ",".join(parts[:taken]), parts[taken:]
            number = int(word) if re.fullmatch(r"\s*\d{1,9}\s*", word) else 0
            found.append(names.index(word) if word in names else places.get(name_key(word), number - 1))
            if not 0 <= found[-1] < len(names):
                known = f"{listed(names)}, or " * is_named(names) + f"a number from 1 to {len(names)}"
                raise HandgradError(f"{self.file} has no column {word!r} for {flag}; give {known}")
        return list(dict.fromkeys(found))

    def matched(self, wanted: list[str], owner: str = "the training data") -> list[int]:
        """No column stands for two, as `a` might for both `a` and `A`."""
        exact, places = {name: place for place, name in enumerate(self.names)}, _places(self.names)
        found = {name: exact[name] if name in exact else places.get(name_key(name), -1) for name in wanted}
        uses = Counter(found.values())
        if lacking := [name for name, place in found.items() if place < 0 or (uses[place] > 1 and name not in exact)]:
            has = listed(self.names)
            raise HandgradError(f"{self.file} lacks the column {listed(lacking)}, which {owner} has; it has {has}")
        return list(found.values())

    def follow(self, first: "Table", wanted: list[int], request: ReadRequest) -> None:
        """Finds where this shard has those columns of the first shard."""
        places, width = wanted, len(self.names)
        if self.names != first.names and is_named(self.names) and is_named(first.names):
            places = self.matched([first.names[place] for place in wanted], first.file)
            if width > len(first.names) and not request.like:
                request.note(f"{self.file} has more columns than {first.file}, and only those of both were read.")
        elif width != len(first.names):
            raise HandgradError(f"{self.file} has {width:,} columns, and {first.file} has {len(first.names):,}")
        self.places = dict(zip(wanted, places, strict=True))

    def given_roles(self, source: DataSource) -> dict[int, Role]:
        roles: dict[int, Role] = {}
        for option, role in ROLE_OPTIONS.items():
            for place in self.columns_in(getattr(source, option), f"--{option}"):
                if role not in (other := roles.get(place, role), "unused"):  # --ignore is last, and overrides any role
                    name = column_words(self.names[place])
                    raise HandgradError(f"{name} is given two roles, {other} and {role}; give it one")
                roles[place] = role
        return roles


def _places(names: list[str]) -> dict[str, int]:
    return {name_key(name): place for place, name in reversed(list(enumerate(names)))}


def columns_of(table: Table, request: ReadRequest, part: Part, target_role: Role | None = None) -> list[Column]:
    """Each has the role that it is first read in. The targets come last."""
    names, like, order = table.names, request.like, request.source.date_order
    carried = {*map(name_key, request.carried)}
    keys = [place for place, name in enumerate(names) if carried and name_key(name) in carried]
    given: dict[int, Role] = dict.fromkeys(table.keys, "key")
    given |= {keys[0]: "key"} if len(keys) == 1 and table.holds_numbers[keys[0]] else {}
    given |= table.types
    columns = {}
    if part == "targets":
        targets = _labels(table, request, {*keys, *table.keys, *table.unlikely})
    elif like:
        known_as, features, targets = _as_before(table, request, like, part == "both")
        if not request.needs_targets:  # the key of a file with no header is where the training data had it
            names, keys = known_as, [place for place, name in enumerate(known_as) if name_key(name) in carried]
        for p, feature in zip(features, like.features, strict=True):
            columns[p] = Column(names[p], feature.role, p, True, feature.origin, order or feature.order)
    else:
        given |= (asked := table.given_roles(request.source))
        targets = table.columns_in(request.source.target) if part == "both" or request.task == "input" else []
        if part == "both" and not targets:
            left_out = {*table.unlikely, *table.keys, *(p for p, role in asked.items() if role in ("key", "unused"))}
            targets = _guess(table, [place for place in range(len(names)) if place not in left_out], request)
        for p in sorted({*range(len(names))} - {*targets}):
            role = given.get(p, "number" if table.holds_numbers[p] else "category")
            columns[p] = Column(names[p], role, p, p in given, order=order)
        if all(column.role == "unused" for column in columns.values()):
            raise HandgradError(f"{table.file} has no column left to learn from: it has only {listed(names)}")
    for p in keys:
        columns.setdefault(p, Column(names[p], "key", p)).is_carried = True
    if like or len(targets) > 1:
        target_role = "category" if like and like.classes and len(targets) == 1 else "number"
    for k, p in enumerate(targets * (part != "features")):
        role = target_role or given.get(p, "unused")
        origin = (like.target_origins[k:] or [0.0])[0] if like else None
        is_given = role in ("number", "category")
        columns[p] = Column(names[p], role if is_given else "category", p, is_given, origin, is_target=True)
    return [*columns.values()]


def _labels(table: Table, request: ReadRequest, keys: set[int]) -> list[int]:
    """In a file of nothing but targets and keys."""
    if (like := request.like) and is_named(table.names) and is_named(like.targets) and not like.classes:
        if len(like.targets) == len(table.names) == 1:
            return [0]
        return table.matched(like.targets)
    usable = [place for place in range(len(table.names)) if place not in keys] or [0]
    likely = [place for place in usable if name_key(table.names[place]) in TARGET_NAMES]
    return table.columns_in(request.source.target) or likely or usable


def _guess(table: Table, usable: list[int], request: ReadRequest) -> list[int]:
    likely = [place for place in usable if table.names[place].casefold() in TARGET_NAMES]
    if not usable:
        raise HandgradError(f"{table.file} has no column with values to take as the target")
    place, reason = (likely[0], "by its name") if len(likely) == 1 else (usable[-1], "since it is the last")
    request.note(f"Took {column_words(table.names[place])} as the target, {reason}; --target chooses another.")
    return [place]


def _as_before(table: Table, request: ReadRequest, like: Schema, has_targets: bool) -> tuple[list[str], Places, Places]:
    """The names, features and targets by an earlier schema. With no header, the number of columns gives the names."""
    wanted, target = [feature.name for feature in like.features], request.source.target
    had_targets = bool(like.targets) and {*like.targets} <= {*like.columns} - {*wanted}
    inputs = [name for name in like.columns if not (had_targets and name in like.targets)]
    if not (is_named(table.names) and is_named(like.columns)):
        places = [*range(len(table.names))]
        if not (names := next((each for each in (like.columns, inputs, wanted) if len(each) == len(places)), None)):
            # It may have its targets beside the features, where the training data had them in another file.
            likely = [place for place in places if table.names[place].casefold() in TARGET_NAMES]
            targets = table.columns_in(target) if has_targets or is_named(table.names) else []
            targets = targets or (_guess(table, places, request) if has_targets else likely)
            if len(features := sorted({*places} - {*targets})) != len(wanted):
                has = f"{table.file} has {len(features):,} feature columns"
                raise HandgradError(f"{has}, and the training data had {len(wanted):,}")
            return table.names, features, targets
        if is_named(like.columns):
            request.note(f"{table.file} names no columns, so they were taken to be {listed(names)}.")
        table = Table(table.file, names, table.holds_numbers)
    features = table.matched(wanted)
    if not has_targets:
        return table.names, features, []
    if Counter(map(name_key, table.names)) <= Counter(map(name_key, inputs)):
        raise UnlabelledError(f"{table.file} lacks the column {listed(like.targets)}, which is the target")
    if had_targets and (target is None or {*map(name_key, like.targets)} <= {*map(name_key, table.names)}):
        return table.names, features, table.matched([*wanted, *like.targets])[len(wanted) :]
    if {*(targets := table.columns_in(target))} & {*features}:
        raise HandgradError(f"{table.file} lacks the target, and --target names a column that is a feature")
    return table.names, features, targets or _guess(table, sorted({*range(len(table.names))} - {*features}), request)
