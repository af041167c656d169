"""Decides between classification and regression, and turns targets into class numbers or float32 values."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

import numpy as np

from handgrad.errors import HandgradError
from handgrad.system.words import count
from handgrad.training.data.categories import Categories, alike, in_order, merged, places_among
from handgrad.training.data.cells import is_blank, is_missing, is_numberlike, listed, shortened, whole_number_in
from handgrad.training.data.dataset import Targets, column_words
from handgrad.training.data.limits import MOST_VALUES
from handgrad.training.data.rows import Layout, blocks, origins_of
from handgrad.training.data.source import ReadRequest

_FEW_CLASSES, _MOST_FRACTIONS = 20, 1000
_WORDS_OF_TWO_MEANINGS = ("na", "n/a", "null", "?")
NO_CLASSES = "name the column of classes with --target, or predict numbers with --loss squared"


@dataclass(frozen=True)
class Encoded:
    parts: list[np.ndarray]
    present: np.ndarray  # bool [rows]
    classes: list[str] | None
    remarks: list[str]
    origins: list[float]
    layout: Layout | None = None


def may_be_classes(names: Collection[str]) -> bool:
    return len(names) <= _MOST_FRACTIONS or all(whole_number_in(n) is not None or is_blank(n) for n in names)


def _blocks(targets: Targets) -> Iterator[tuple[slice, np.ndarray]]:
    first = 0
    for part in targets.parts:
        for start, block in blocks(part, 2**20):
            yield slice(first + start, first + start + len(block)), block
        first += len(part)


def encoded(targets: Targets, request: ReadRequest) -> Encoded:
    if len(targets.names) > 1:
        is_one_hot = request.task is None and all(_is_one_hot(block).all() for _, block in _blocks(targets))
        return (
            _as_classes(*_one_hot_codes(targets), request)
            if is_one_hot or request.task == "labels"
            else _as_values(targets, request)
        )
    is_stored_as_text = targets.spellings is not None or targets.parts[0].dtype.kind not in "biuf"
    if not is_stored_as_text and (request.task == "values" or targets.origins):
        if request.task == "labels":
            raise HandgradError(
                f"{targets.origin}, {column_words(targets.names[0])}, holds measured numbers; {NO_CLASSES}"
            )
        return _as_values(targets, request)
    codes, coded = _codes(targets)
    if codes is None and (is_stored_as_text or request.task == "labels"):
        raise HandgradError(f"{targets.origin} has too many different labels, or too long a one; {NO_CLASSES}")
    if codes is not None and request.task != "values" and (request.task or _are_classes(codes, coded, request.outputs)):
        return _as_classes(codes, coded, request)
    if codes is not None and targets.numbers is not None:
        numbers = np.array([*targets.numbers, np.nan])[:, None]
        origins = np.nan_to_num(origins_of(numbers))
        with np.errstate(over="ignore"):
            targets = replace(targets, parts=[(numbers - origins).astype(np.float32)[codes]], origins=origins.tolist())
    elif is_stored_as_text:
        raise HandgradError(f"{targets.origin} holds text, and this network predicts numbers; for classes, use mlp")
    return _as_values(targets, request)


def _counts(codes: np.ndarray, targets: Targets) -> dict[str, int]:
    names = targets.spellings or []
    rows = np.sum([np.bincount(block + 1, minlength=len(names) + 1)[1:] for _, block in blocks(codes)], axis=0)
    return {name: times for name, times in zip(names, rows.tolist(), strict=True) if times}


def _are_classes(codes: np.ndarray, targets: Targets, outputs: int | None) -> bool:
    """Text is classes. So are a few whole numbers that repeat, or as many as the network has outputs."""
    counts = {name: times for name, times in _counts(codes, targets).items() if not is_blank(name)}
    if targets.numbers is None or len(alike(counts)) == outputs:
        return True
    values, rows = np.unique([number for number in targets.numbers if not np.isnan(number)]), sum(counts.values())
    if len(values) <= min(_FEW_CLASSES, max(3, rows // 2)):
        return not (values % 1).any() or len(values) < len(counts)  # 3.1 beside 3.10 may be names
    # More are classes only if they are labels: numbered from 0 or 1 with no gap, and none rare.
    is_label = targets.names[0].casefold().startswith(("label", "class", "column ")) or not targets.origins
    is_numbering = np.array_equal(values, np.arange(len(values)) + (values[0] == 1))
    return is_label and is_numbering and min(counts.values()) >= max(2, rows / len(values) / 10)


def _as_values(targets: Targets, request: ReadRequest) -> Encoded:
    like, width, layout = request.like, len(targets.names), None
    if any(part.dtype.kind not in "biuf" for part in targets.parts):
        raise HandgradError(f"{targets.origin} holds text in several columns, and targets must then be numbers")
    if like and len(like.targets) != width:
        raise HandgradError(
            f"{targets.origin} has {count(width, 'target')}, and the training data had {len(like.targets)}"
        )
    if not (origins := targets.origins):  # an array, which is centred as its rows are gathered
        origins = like.target_origins if like else np.nan_to_num(origins_of(targets.parts[0])).tolist()
        layout = Layout(width, [(slice(0, width),) * 2], origins=np.array(origins)) if any(origins) else None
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
    remarks = [] if like else ["regression" + ", unless you give --loss cross-entropy" * (request.task is None)]
    return Encoded(targets.parts, present, None, remarks, origins if any(origins) else [], layout)


def _as_classes(codes: np.ndarray, targets: Targets, request: ReadRequest) -> Encoded:
    source, names, remarks = request.source, targets.spellings or [], []
    is_gap = [is_blank(name) if targets.numbers else is_missing(name, source.missing) for name in names]
    if request.like and (classes := request.like.classes):
        names = classes if len(targets.names) == len(classes) and names[0] == "0" else names  # one-hot, with no names
    else:
        classes = names if targets.in_order else _classes(_counts(codes, targets), targets, request)
        remarks = [f"classification into {len(classes):,} classes: {listed(classes, 6)}"]
        remarks[0] += ", unless you give --loss squared" * (request.task is None and targets.numbers is not None)
        if len(codes) >= _FEW_CLASSES and (
            lone := [n for n, rows in _counts(codes, targets).items() if rows == 1 and n in classes]
        ):
            remarks.append(f"only one row has {listed(lone, 3)}, which may be a typo or a footer")
    places, respelt = places_among(names, classes, source.spellings == "keep")
    codes = np.array(
        [*(-1 if gap and place < 0 else k for k, (gap, place) in enumerate(zip(is_gap, places, strict=False))), -1],
        np.int32,
    )[codes]
    for start, block in blocks(codes):
        if len(unseen := np.flatnonzero((places[block] < 0) & (block >= 0))):
            raise HandgradError(
                f"{targets.origin.place(start + unseen[0])}: the class {shortened(names[block[unseen[0]]])} "
                f"is not in the training data, which has {listed(classes)}"
            )
        block[:] = places[block]
    return Encoded([codes[:, None]], codes >= 0, classes, remarks + respelt, [])


def _classes(counts: dict[str, int], targets: Targets, request: ReadRequest) -> list[str]:
    source, where = request.source, f"{targets.origin}, {column_words(targets.names[0])},"
    gaps = [name for name in counts if (is_blank(name) if targets.numbers else is_missing(name, source.missing))]
    if (
        source.missing is None
        and not targets.numbers
        and (word := next((g for g in gaps if g.casefold() in _WORDS_OF_TWO_MEANINGS), None))
    ):
        raise HandgradError(
            f"{where} has {word!r} in {count(counts[word], 'row')}, which may be a class or a missing value; "
            f"give --missing '' to keep it as a class, or --missing {word!r} to drop those rows"
        )
    counts = {name: rows for name, rows in counts.items() if name not in gaps}
    counts = merged(counts) if source.spellings == "merge" else counts
    classes, rows = in_order(counts), sum(counts.values())
    if len(classes) == 1:
        raise HandgradError(f"{where} has only the class {shortened(classes[0])}; {NO_CLASSES}")
    fractions = [name for name in classes if is_numberlike(name) and whole_number_in(name) is None]
    if rows >= _FEW_CLASSES and 2 * len(classes) > rows and (fractions or not (request.task or targets.numbers)):
        raise HandgradError(
            f"{where} does not look like classes: it has {len(classes):,} different values in {count(rows, 'row')}, "
            f"such as {shortened((fractions or classes)[0])}; {NO_CLASSES}"
        )
    if not source.spellings and (twins := next((group for group in alike(classes).values() if len(group) > 1), None)):
        raise HandgradError(
            f"{where} has both {shortened(twins[0])} and {shortened(twins[1])}, which may be one class or two; "
            "give --spellings merge or --spellings keep"
        )
    return classes


def _codes(targets: Targets) -> tuple[np.ndarray | None, Targets]:
    """int32 [rows], with −1 for a missing label, or None for too many labels; and the targets with their spellings."""
    codes, categories = np.empty(len(targets.origin), np.int32), Categories()
    for rows, block in _blocks(targets):
        labels = block[:, 0]
        if targets.spellings is None:
            if labels.dtype.kind == "O":
                labels = np.array(["" if label is None else _text_of(label) for label in labels])
            distinct, indices = np.unique(labels, return_inverse=True)
            if len(distinct) > MOST_VALUES or (
                labels.dtype.kind == "f" and not may_be_classes([*map(_text_of, distinct)])
            ):
                return None, targets
            labels = categories.encode(map(_text_of, distinct), indices)
            if categories.is_full:
                return None, targets
        codes[rows] = np.nan_to_num(labels, nan=-1)
    if targets.spellings is not None:
        return codes, targets
    numbers = [*map(float, categories.counts)] if targets.parts[0].dtype.kind in "iuf" else None
    return codes, replace(targets, spellings=[*categories.counts], numbers=numbers)


def _text_of(label: object) -> str:
    """Bytes that are not UTF-8 are escaped, so that different labels stay different."""
    if isinstance(label, float | np.floating):
        return str(label + 0).removesuffix(".0")
    return label.decode(errors="backslashreplace") if isinstance(label, bytes) else str(label)


def _is_one_hot(block: np.ndarray) -> np.ndarray:
    """bool [rows]. A row with a gap passes."""
    return (block != block).any(axis=1) | (((block == 1).sum(axis=1) == 1) & ((block != 0).sum(axis=1) == 1))


def _one_hot_codes(targets: Targets) -> tuple[np.ndarray, Targets]:
    codes = np.empty(len(targets.origin), np.int32)
    for rows, block in _blocks(targets):
        if len(wrong := np.flatnonzero(~_is_one_hot(block))):
            raise HandgradError(
                f"{targets.origin.place(rows.start + wrong[0])}: labels in {len(targets.names):,} columns must be "
                f"one-hot, a single 1 among zeros; {NO_CLASSES}"
            )
        codes[rows] = np.where((block != block).any(axis=1), -1, (block == 1).argmax(axis=1))
    is_unnamed = targets.names[0].startswith(("column ", "target "))
    names = [*map(str, range(len(targets.names)))] if is_unnamed else targets.names
    return codes, replace(targets, spellings=names, in_order=True)
