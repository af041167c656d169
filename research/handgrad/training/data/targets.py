"""Decides between classification and regression, and turns targets into class numbers or float32 values."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import takewhile

import numpy as np

from handgrad.errors import HandgradError
from handgrad.system.words import count
from handgrad.training.data.categories import Categories, alike, in_order, merged, places_among, twins_among
from handgrad.training.data.cells import is_blank, is_missing, is_numberlike, listed, shortened, whole_number_in
from handgrad.training.data.dataset import Targets, column_words
from handgrad.training.data.limits import TOO_VARIED
from handgrad.training.data.rows import Layout, blocks, origins_of
from handgrad.training.data.source import ReadRequest

_FEW_CLASSES = 20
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


def are_classes(counts: dict[str, int], name: str, is_final: bool = True) -> bool:
    """Of numbers: a few whole ones that repeat, or labels that count from 0 or 1 with no gap and none rare."""
    counts = {text: rows for text, rows in counts.items() if not is_blank(text)}
    values, rows = [whole_number_in(key) for key in alike(counts)], sum(counts.values())
    if not all(map(is_numberlike, counts)):  # it is a bad cell, and will be named
        return False
    if len(values) <= min(_FEW_CLASSES, max(3, rows // 2)):
        return None not in values or len(values) < len(counts)  # 3.1 beside 3.10 may be names
    if None in values or not name.casefold().startswith(("label", "class", "column ")):
        return False
    is_numbering = any({*values} == {*range(first, first + len(values))} for first in (0, 1))
    return not is_final or (is_numbering and min(counts.values()) >= max(2, rows / len(values) / 10))


def _blocks(targets: Targets) -> Iterator[tuple[slice, np.ndarray]]:
    first = 0
    for part in targets.parts:
        for start, block in blocks(part, 2**18):
            yield slice(first + start, first + start + len(block)), block
        first += len(part)


def encoded(targets: Targets, request: ReadRequest) -> Encoded:
    """A table's target has its role already. An array's is decided here."""
    task, is_text = request.task, targets.parts[0].dtype.kind not in "biuf"
    if len(targets.names) > 1:
        if task == "labels" or (not task and all(_is_one_hot(block).all() for _, block in _blocks(targets))):
            return _as_classes(*_one_hot_codes(targets), request)
    elif task != "values" and (targets.spellings is not None or not targets.origins):
        codes, found = _codes(targets)
        has_classes = bool(task or is_text or targets.spellings is not None or targets.parts[0].dtype == bool)
        if has_classes and found.is_full:
            raise HandgradError(f"{targets.origin} cannot be classes: {TOO_VARIED}; {NO_CLASSES}")
        values = len(found.counts.keys() - {"nan"})
        if has_classes or (not found.is_full and (values == request.outputs or are_classes(found.counts, "label"))):
            return _as_classes(codes, replace(targets, spellings=targets.spellings or [*found.counts]), request)
    if is_text:
        raise HandgradError(f"{targets.origin} holds text, and this network predicts numbers")
    return _as_values(targets, request)


def _as_values(targets: Targets, request: ReadRequest) -> Encoded:
    like, width, layout = request.like, len(targets.names), None
    if like and (before := len(like.targets)) != width:
        raise HandgradError(f"{targets.origin} has {count(width, 'target')}, and the training data had {before}")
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
    rows = np.sum([np.bincount(block + 1, minlength=len(names) + 1)[1:] for _, block in blocks(codes)], axis=0)
    are_numbers = all(is_numberlike(name) or is_blank(name) for name in names)
    gaps = {name for name in names if (is_blank(name) if are_numbers else is_missing(name, source.missing))}
    counts = {name: times for name, times in zip(names, rows.tolist(), strict=True) if times}
    if request.like and (classes := request.like.classes):
        names = classes if len(targets.names) == len(classes) and names[0] == "0" else names  # one-hot, with no names
    else:
        classes = names if targets.in_order else _classes(counts, gaps, are_numbers, targets, request)
        other_way = ", unless you give --loss squared" * (are_numbers and not request.task)
        remarks = [f"classification into {len(classes):,} classes ({listed(classes, 6)}){other_way}"]
        if len(codes) >= _FEW_CLASSES and (lone := [name for name in classes if counts.get(name) == 1]):
            remarks.append(f"only one row has {listed(lone, 3)}, which may be a typo or a footer")
    places, respelt = places_among(names, classes, source.spellings == "keep")
    is_unseen = (places < 0) & [*(name not in gaps for name in names), False]
    for start, block in blocks(codes):
        if len(unseen := np.flatnonzero(is_unseen[block])):
            raise HandgradError(
                f"{targets.origin.place(start + unseen[0])}: the class {shortened(names[block[unseen[0]]])} "
                f"is not in the training data, which has {listed(classes)}"
            )
        block[:] = places[block]
    return Encoded([codes[:, None]], codes >= 0, classes, remarks + respelt, [])


def _classes(
    counts: dict[str, int], gaps: set[str], are_numbers: bool, targets: Targets, request: ReadRequest
) -> list[str]:
    source, where = request.source, f"{targets.origin}, {column_words(targets.names[0])},"
    doubtful = [name for name in counts if name in gaps and name.casefold() in _WORDS_OF_TWO_MEANINGS]
    if doubtful and source.missing is None and not are_numbers:
        raise HandgradError(
            f"{where} has {doubtful[0]!r} in {count(counts[doubtful[0]], 'row')}, which may be a class or a missing "
            f"value; give --missing '' to keep it as a class, or --missing {doubtful[0]!r} to drop those rows"
        )
    counts = {name: rows for name, rows in counts.items() if name not in gaps}
    classes, rows = in_order(merged(counts) if source.spellings == "merge" else counts), sum(counts.values())
    if len(classes) == 1:
        raise HandgradError(f"{where} has only the class {shortened(classes[0])}; {NO_CLASSES}")
    are_labels = are_numbers and all(whole_number_in(name) is not None for name in classes)
    if rows >= _FEW_CLASSES and 2 * len(classes) > rows and not are_labels and (are_numbers or not request.task):
        raise HandgradError(
            f"{where} does not look like classes: it has {len(classes):,} different values in {count(rows, 'row')}, "
            f"such as {shortened(classes[0])}; {NO_CLASSES}"
        )
    if not source.spellings and (twins := twins_among(classes)):
        flags = "give --spellings merge or --spellings keep"
        raise HandgradError(f"{where} has {listed(twins)}, which may be spellings of one class; {flags}")
    return classes


def _codes(targets: Targets) -> tuple[np.ndarray, Categories]:
    """int32 [rows], with −1 for a missing label, and the labels of an array."""
    codes, found = np.empty(len(targets.origin), np.int32), Categories()
    for rows, block in takewhile(lambda _: not found.is_full, _blocks(targets)):
        labels = block[:, 0]
        if targets.spellings is None:
            if labels.dtype.kind == "O":
                labels = np.array(["" if label is None else _text_of(label) for label in labels])
            distinct, indices = np.unique(labels, return_inverse=True)
            labels = found.encode(map(_text_of, distinct), indices)
        codes[rows] = np.nan_to_num(labels, nan=-1)
    return codes, found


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
