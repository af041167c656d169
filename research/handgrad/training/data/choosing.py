"""Decides which columns are features and which are targets."""

import re
from collections import Counter
from dataclasses import dataclass

from handgrad.errors import HandgradError
from handgrad.training.data.cells import listed, name_key
from handgrad.training.data.dataset import column_words
from handgrad.training.data.schema import Role, Schema
from handgrad.training.data.source import ROLE_OPTIONS, DataSource, ReadRequest

TARGET_NAMES = ("label", "labels", "target", "class", "y")
_KEY_NAMES = ("id", "unnamed:_0", "rowid")


class UnlabelledError(HandgradError):
    """A table has the features of an earlier one, and no column that could be its target."""


@dataclass(frozen=True)
class Choice:
    features: list[int]
    targets: list[int]


def numbered(count: int) -> list[str]:
    """The names of columns that have none."""
    return [f"column {number}" for number in range(1, count + 1)]


def is_named(names: list[str]) -> bool:
    return names != numbered(len(names))


def columns_in(text: str | None, flag: str, names: list[str], file: str) -> list[int]:
    """A name goes before a number, and a name with a comma in it before a list."""
    if text is None:
        return []
    places = _places(names)
    found = []
    for word in [text] if name_key(text) in places else text.split(","):
        if word in names:
            found.append(names.index(word))
        elif name_key(word) in places:
            found.append(places[name_key(word)])
        elif re.fullmatch(r"\s*\d{1,9}\s*", word) and 1 <= int(word) <= len(names):
            found.append(int(word) - 1)
        else:
            known = f"{listed(names)}, or " if is_named(names) else ""
            raise HandgradError(
                f"{file} has no column {word!r} for {flag}; give {known}a number from 1 to {len(names)}"
            )
    return list(dict.fromkeys(found))


def matched(wanted: list[str], names: list[str], file: str, owner: str) -> list[int]:
    """No column stands for two, as `a` might for both `a` and `A`."""
    exact, places = {name: place for place, name in enumerate(names)}, _places(names)
    found = {name: exact.get(name, places.get(name_key(name), -1)) for name in wanted}
    uses = Counter(found.values())
    if lacking := [name for name, place in found.items() if place < 0 or (uses[place] > 1 and name not in exact)]:
        raise HandgradError(f"{file} lacks the column {listed(lacking)}, which {owner} has; it has {listed(names)}")
    return list(found.values())


def _places(names: list[str]) -> dict[str, int]:
    return {name_key(name): place for place, name in reversed(list(enumerate(names)))}


def given_roles(names: list[str], file: str, source: DataSource) -> dict[int, Role]:
    roles: dict[int, Role] = {}
    for option, role in ROLE_OPTIONS.items():
        for place in columns_in(getattr(source, option), f"--{option}", names, file):
            if (other := roles.setdefault(place, role)) != role:
                raise HandgradError(f"{column_words(names[place])} is given two roles, {other} and {role}; give it one")
    return roles


def named_keys(names: list[str]) -> list[int]:
    found = [place for place, name in enumerate(names) if name_key(name) in _KEY_NAMES]
    return [0, *found] if is_named(names) and names[0] == "column 1" else found  # pandas and R leave an index unnamed


def choose(
    names: list[str], file: str, request: ReadRequest, holds_targets: bool, unlikely: frozenset[int] = frozenset()
) -> Choice:
    """`holds_targets` says that they are to be found nowhere else. No `unlikely` column is guessed to be one."""
    if request.like:
        return _as_before(names, file, request, request.like, holds_targets)
    source, roles = request.source, given_roles(names, file, request.source)
    targets = columns_in(source.target, "--target", names, file) if holds_targets or request.task == "input" else []
    if holds_targets and not targets:
        left_out = {*unlikely, *named_keys(names), *(p for p, role in roles.items() if role in ("key", "unused"))}
        targets = _guess(names, [place for place in range(len(names)) if place not in left_out], file, request)
    if not (features := [p for p in range(len(names)) if p not in targets and roles.get(p) != "unused"]):
        raise HandgradError(f"{file} has no column left to learn from: it has only {listed(names)}")
    return Choice(features, targets if holds_targets else [])


def choose_labels(names: list[str], file: str, request: ReadRequest, keys: list[int]) -> Choice:
    """In a file of nothing but targets and keys."""
    usable = [place for place in range(len(names)) if place not in keys] or [0]
    targets = columns_in(request.source.target, "--target", names, file)
    if request.like and is_named(names) and is_named(request.like.targets) and not request.like.classes:
        targets = matched(request.like.targets, names, file, "the training data")
    targets = targets or [place for place in usable if name_key(names[place]) in TARGET_NAMES]
    return Choice([], targets or usable)


def _guess(names: list[str], usable: list[int], file: str, request: ReadRequest) -> list[int]:
    likely = [place for place in usable if names[place].casefold() in TARGET_NAMES]
    if not usable:
        raise HandgradError(f"{file} has no column with values to take as the target")
    place, reason = (likely[0], "by its name") if len(likely) == 1 else (usable[-1], "since it is the last")
    request.note(f"Took {column_words(names[place])} as the target, {reason}; --target chooses another.")
    return [place]


def _lacks_targets(names: list[str], like: Schema) -> bool:
    """It has only columns that were not targets."""
    others = Counter(name_key(name) for name in like.columns if name not in like.targets)
    return Counter(map(name_key, names)) <= others


def _as_before(names: list[str], file: str, request: ReadRequest, like: Schema, holds_targets: bool) -> Choice:
    wanted = [feature.name for feature in like.features]
    had_targets = bool(like.targets) and set(like.targets) <= set(like.columns) - set(wanted)
    layouts = [like.columns] if had_targets or not holds_targets else []
    if had_targets and not holds_targets:
        layouts.append([name for name in like.columns if name not in like.targets])
    by_name = is_named(names) and is_named(like.columns)
    if own := names if by_name else next((layout for layout in layouts if len(layout) == len(names)), None):
        features = matched(wanted, own, file, "the training data")
        if not by_name and is_named(like.columns):
            request.note(f"{file} names no columns, so they were taken to be {listed(own)}.")
        if not holds_targets:
            return Choice(features, [])
        if had_targets and _lacks_targets(own, like):
            raise UnlabelledError(f"{file} lacks the column {listed(like.targets)}, which is the target")
        is_renamed = request.source.target is not None and not {*map(name_key, like.targets)} <= _places(own).keys()
        if had_targets and not is_renamed:
            return Choice(features, matched([*wanted, *like.targets], own, file, "the training data")[len(wanted) :])
        others = sorted(set(range(len(own))) - set(features))
        targets = columns_in(request.source.target, "--target", own, file)
        if set(targets) & set(features):
            raise HandgradError(f"{file} lacks the target, and --target names a column that is a feature")
        return Choice(features, targets or _guess(own, others, file, request))
    targets = []
    if len(names) > len(wanted) and (holds_targets or is_named(names)):
        targets = columns_in(request.source.target, "--target", names, file)
        likely = [place for place, name in enumerate(names) if name.casefold() in TARGET_NAMES]
        targets = targets or (_guess(names, list(range(len(names))), file, request) if holds_targets else likely)
    features = [place for place in range(len(names)) if place not in targets]
    if len(features) != len(wanted):
        raise HandgradError(f"{file} has {len(features):,} feature columns, and the training data had {len(wanted):,}")
    if holds_targets and not targets:
        raise UnlabelledError(f"{file} has the features but no target column; give its labels in a file of their own")
    return Choice(features, targets if holds_targets else [])
