"""Turns targets as a file has them into class numbers or float32 values."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from handgrad.errors import HandgradError
from handgrad.system.words import count
from handgrad.training.data.categories import Categories, in_order, places_among
from handgrad.training.data.cells import is_numberlike, listed, shortened, whole_number_in
from handgrad.training.data.dataset import Targets, column_words
from handgrad.training.data.limits import MOST_CLASSES
from handgrad.training.data.rows import blocks
from handgrad.training.data.source import ReadRequest

_ROWS_TO_JUDGE_BY = 20
NO_CLASSES = "name the column of classes with --target, or predict numbers with a squared loss"


@dataclass(frozen=True)
class Encoded:
    parts: list[np.ndarray]
    present: np.ndarray  # bool [rows]
    classes: list[str] | None


def _blocks(targets: Targets) -> Iterator[tuple[slice, np.ndarray]]:
    first = 0
    for part in targets.parts:
        for start, block in blocks(part, 2**20):
            yield slice(first + start, first + start + len(block)), block
        first += len(part)


def as_values(targets: Targets, request: ReadRequest) -> Encoded:
    if any(part.dtype.kind not in "biuf" for part in targets.parts):
        raise HandgradError(f"{targets.origin} holds text, and this network predicts numbers")
    if request.like and len(request.like.targets) != len(targets.names):
        raise HandgradError(
            f"{targets.origin} has {count(len(targets.names), 'target')}, "
            f"and the training data had {len(request.like.targets)}"
        )
    present = np.empty(len(targets.origin), bool)
    for rows, block in _blocks(targets):
        with np.errstate(over="ignore"):
            values = block.astype(np.float32)
        if len(wrong := np.argwhere(np.isinf(values))):
            row, column = wrong[0]
            raise HandgradError(
                f"{targets.origin.place(rows.start + row)}, {column_words(targets.names[column])}: "
                f"{block[row, column]} is outside the range of float32"
            )
        present[rows] = ~np.isnan(values).any(axis=1)
    return Encoded(targets.parts, present, None)


def as_classes(targets: Targets, request: ReadRequest) -> Encoded:
    is_one_hot = len(targets.names) > 1
    codes, names = _one_hot_codes(targets) if is_one_hot else _codes(targets, request)
    present = codes >= 0
    if request.like and request.like.classes:
        classes = request.like.classes
        if is_one_hot and len(names) == len(classes) and names[0] == "0":
            names = classes
    elif is_one_hot or targets.in_order:
        classes = names
    else:
        classes = in_order(names)
        _require_classes(classes, int(present.sum()), targets)
        if len(codes) >= _ROWS_TO_JUDGE_BY and (lone := _lone_classes(codes, names)):
            request.note(f"In {targets.origin}, only one row has the class {listed(lone)}. Is it a typo, or a footer?")
        if all(whole_number_in(name) is not None for name in classes) and classes != [*map(str, range(len(classes)))]:
            request.note(f"Numbered the labels {listed(classes)} as the classes 0 to {len(classes) - 1}.")
    places = places_among(names, classes)
    for start, block in blocks(codes):
        numbers = places[block]
        if len(unseen := np.flatnonzero((numbers < 0) & (block >= 0))):
            raise HandgradError(
                f"{targets.origin.place(start + unseen[0])}: the class {shortened(names[block[unseen[0]]])} "
                f"is not in the training data, which has {listed(classes)}"
            )
        block[:] = numbers
    return Encoded([codes[:, None]], present, classes)


def _lone_classes(codes: np.ndarray, names: list[str]) -> list[str]:
    rows = sum(np.bincount(block + 1, minlength=len(names) + 1)[1:] for _, block in blocks(codes))
    return [names[code] for code in np.flatnonzero(rows == 1)]


def _codes(targets: Targets, request: ReadRequest) -> tuple[np.ndarray, list[str]]:
    """int32 [rows], with −1 for a missing label, and the name of each code."""
    codes, categories = np.empty(len(targets.origin), np.int32), Categories()
    for rows, block in _blocks(targets):
        labels = block[:, 0]
        if targets.spellings is None:
            if labels.dtype.kind == "O":
                labels = np.array(["" if label is None else str(label) for label in labels])
            distinct, indices = np.unique(labels, return_inverse=True)
            labels = categories.encode([*map(_text_of, distinct)], indices)
            if len(categories) > MOST_CLASSES:
                raise HandgradError(f"{targets.origin} has more than {MOST_CLASSES:,} different labels; {NO_CLASSES}")
        codes[rows] = np.nan_to_num(labels, nan=-1)
    for spelling, name, times in categories.respelt()[:3]:
        request.note(f"Read the label {shortened(spelling)} as {shortened(name)} in {count(times, 'row')}.")
    return codes, categories.names if targets.spellings is None else targets.spellings


def _text_of(label: object) -> str:
    """Bytes that are not UTF-8 are escaped, so that different labels stay different."""
    return label.decode(errors="backslashreplace") if isinstance(label, bytes) else str(label)


def _one_hot_codes(targets: Targets) -> tuple[np.ndarray, list[str]]:
    codes = np.empty(len(targets.origin), np.int32)
    for rows, block in _blocks(targets):
        ones, missing = block == 1, (block != block).any(axis=1)
        if len(wrong := np.flatnonzero(~missing & ((ones.sum(axis=1) != 1) | ((block != 0).sum(axis=1) != 1)))):
            raise HandgradError(
                f"{targets.origin.place(rows.start + wrong[0])}: labels in {len(targets.names):,} columns must be "
                f"one-hot, a single 1 among zeros; {NO_CLASSES}"
            )
        codes[rows] = np.where(missing, -1, ones.argmax(axis=1))
    is_unnamed = targets.names[0].startswith(("column ", "target "))
    return codes, [*map(str, range(len(targets.names)))] if is_unnamed else targets.names


def _require_classes(classes: list[str], rows: int, targets: Targets) -> None:
    where = f"{targets.origin}, {column_words(targets.names[0])},"
    if len(classes) == 1:
        raise HandgradError(f"{where} has only the class {shortened(classes[0])}; {NO_CLASSES}")
    fractions = [name for name in classes if is_numberlike(name) and whole_number_in(name) is None]
    hardly_repeats = rows >= _ROWS_TO_JUDGE_BY and 2 * len(classes) > rows
    if (fractions and (targets.guessed or hardly_repeats)) or (targets.guessed and hardly_repeats):
        raise HandgradError(
            f"{where} does not look like classes: it has {len(classes):,} different values in {count(rows, 'row')}, "
            f"such as {shortened((fractions or classes)[0])}; {NO_CLASSES}"
        )
