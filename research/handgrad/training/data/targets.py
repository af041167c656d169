"""Decides between classification and regression, and turns targets into class numbers or float32 values."""

import re
from collections import Counter
from dataclasses import replace

import numpy as np

from handgrad.errors import HandgradError
from handgrad.system.words import count
from handgrad.training.data import cells
from handgrad.training.data.cells import is_blank, is_missing, is_numberlike, listed, shortened, whole_number_in
from handgrad.training.data.dataset import TOO_VARIED, Samples
from handgrad.training.data.rows import Rows, blocks
from handgrad.training.data.source import ReadRequest

_FEW_CLASSES = 20
_WORDS_OF_TWO_MEANINGS = ("na", "n/a", "null", "?")
_NO_CLASSES = "name the column of classes with --target, or predict numbers with --loss squared"


def are_classes(counts: dict[str, int], name: str, is_final: bool = True) -> bool:
    """Of numbers: a few whole ones that repeat, or labels that count from 0 or 1 with no gap and none rare."""
    counts = {text: rows for text, rows in counts.items() if not is_blank(text)}
    values, rows = [whole_number_in(key) for key in cells.alike(counts)], sum(counts.values())
    if not all(map(is_numberlike, counts)):  # it is a bad cell, and will be named
        return False
    is_numbering = any({*values} == {*range(first, first + len(values))} for first in (0, 1))
    if is_final and not is_numbering and rows >= _FEW_CLASSES and 2 * [*counts.values()].count(1) > len(values) > 3:
        return False  # as with many zeros, and a few amounts
    if len(values) <= min(_FEW_CLASSES, max(3, rows // 2)):
        return None not in values or len(values) < len(counts)  # 3.1 beside 3.10 may be names
    if None in values or not name.casefold().startswith(("label", "class", "column ")):
        return False
    return not is_final or (is_numbering and min(counts.values()) >= max(2, rows / len(values) / 10))


def encoded(targets: Samples, request: ReadRequest) -> tuple[Rows, list[str] | None]:
    """The targets of the rows that have them, and any classes. The first column's remark says what was decided."""
    task, kind, first, width = request.task, targets.parts[0].dtype.kind, targets.stored[0], len(targets.stored)
    if kind not in "biuf" and (task == "values" or width > 1):
        raise HandgradError(f"{targets.origin} holds text, so it must be one column of classes, and not numbers")
    if task != "values" and width > 1 and (codes := _one_hot_codes(targets, task == "labels")) is not None:
        is_unnamed = first.name.startswith(("column ", "target "))
        names = [str(k) if is_unnamed else column.name for k, column in enumerate(targets.stored)]
        return _as_classes(codes, replace(targets, classes=names), request)
    if task != "values" and first.role == "category":
        codes, values = _codes(targets), len(first.counts.keys() - {"nan"})
        is_settled = task or kind not in "iuf" or not targets.offsets  # a table's target has its role already
        if is_settled or (not first.is_full and (values == request.outputs or are_classes(first.counts, "label"))):
            return _as_classes(codes, targets, request)
    return _as_values(targets, request), None


def _as_values(targets: Samples, request: ReadRequest) -> Rows:
    y = Rows(targets.parts, dtype=np.float32, origins=targets.offsets)
    if request.like and (before := len(request.like.targets)) != y.width:
        raise HandgradError(f"{targets.origin} has {count(y.width, 'target')}, and the training data had {before}")
    present = np.empty(len(y), bool)
    for rows, block in y.blocks():
        for row, k in np.argwhere(np.isinf(block)):
            raise HandgradError(f"{targets.origin.place(rows[row])}, {targets.stored[k]}, is outside float32's range")
        present[rows] = ~np.isnan(block).any(axis=1)
    if not request.like:
        targets.stored[0].remark = "regression" + ", unless you give --loss cross-entropy" * (request.task is None)
    return y.only(present)


def _as_classes(codes: np.ndarray, targets: Samples, request: ReadRequest) -> tuple[Rows, list[str]]:
    source, first, remarks = request.source, targets.stored[0], []
    if first.is_full:
        raise HandgradError(f"{targets.origin}, {first}, cannot be classes: {TOO_VARIED}; {_NO_CLASSES}")
    names = targets.classes or [*first.counts]
    are_numbers = all(is_numberlike(name) or is_blank(name) for name in names)
    gaps = {name for name in names if (is_blank(name) if are_numbers else is_missing(name, source.missing))}
    if request.like and (classes := request.like.classes):
        names = classes if len(targets.stored) == len(classes) and names[0] == "0" else names  # one-hot, with no names
    else:
        classes = targets.classes or _classes(targets, gaps, are_numbers, request)
        other_way = ", unless you give --loss squared" * (are_numbers and not request.task)
        remarks = [f"classification into {len(classes):,} classes ({listed(classes, 6)}){other_way}"]
        rows_of = Counter({_as_integer(name): rows for name, rows in first.counts.items()} | first.counts)
        if len(codes) >= _FEW_CLASSES and (lone := [name for name in classes if rows_of[name] == 1]):
            remarks.append(f"only one row has {listed(lone, 3)}, which may be a typo or a footer")
    known = {*classes}
    spelt = [plain if name not in known and (plain := _as_integer(name)) in known else name for name in names]
    places, respelt = cells.places_among(spelt, classes, source.spellings == "keep")
    is_unseen = (places < 0) & [*(name not in gaps for name in names), False]
    for start, block in blocks(codes):
        for row in np.flatnonzero(is_unseen[block]).tolist():
            unseen = f"{targets.origin.place(start + row)}: the class {shortened(names[block[row]])}"
            raise HandgradError(f"{unseen} is not in the training data, which has {listed(classes)}")
        block[:] = places[block]
    first.remark = "; ".join(remarks + respelt)
    return Rows([codes[:, None]], dtype=np.int32).only(codes >= 0), classes


def _classes(targets: Samples, gaps: set[str], are_numbers: bool, request: ReadRequest) -> list[str]:
    source, counts, where = request.source, targets.stored[0].counts, f"{targets.origin}, {targets.stored[0]},"
    doubtful = [name for name in counts if name in gaps and name.casefold() in _WORDS_OF_TWO_MEANINGS]
    doubtful += [name for name in counts if name in cells.FORMULA_ERRORS]
    if doubtful and source.missing is None and not are_numbers:
        raise HandgradError(
            f"{where} has {doubtful[0]!r} in {count(counts[doubtful[0]], 'row')}, which may be a class or a missing "
            f"value; give --missing '' to keep it as a class, or --missing {doubtful[0]!r} to drop those rows"
        )
    counts = {name: rows for name, rows in counts.items() if name not in gaps}
    classes = cells.in_order(cells.merged(counts) if source.spellings == "merge" else counts)
    if len(classes) == 1:
        raise HandgradError(f"{where} has only the class {shortened(classes[0])}; {_NO_CLASSES}")
    rows, are_labels = sum(counts.values()), are_numbers and all(whole_number_in(name) is not None for name in classes)
    if rows >= _FEW_CLASSES and 2 * len(classes) > rows and not are_labels and (are_numbers or not request.task):
        raise HandgradError(
            f"{where} does not look like classes: it has {len(classes):,} different values in {count(rows, 'row')}, "
            f"such as {shortened(classes[0])}; {_NO_CLASSES}"
        )
    words = [name for name in classes if not (is_numberlike(name) or cells.is_code(name))]
    amounts = sum(re.fullmatch(r"\W?[1-9][\d.,]*( \w{1,4}|[kKM%])?", name) is not None for name in classes)
    if words and not request.task and amounts > max(_FEW_CLASSES, len(classes) / 2):
        remedy = "remove units and name words with --missing to predict numbers, or give --loss cross-entropy"
        raise HandgradError(
            f"{where} has {amounts:,} different amounts, but {shortened(words[0])} is no number; {remedy}"
        )
    if not source.spellings and (twins := cells.twins_among(classes)):
        flags = "give --spellings merge or --spellings keep"
        raise HandgradError(f"{where} has {listed(twins)}, which may be spellings of one class; {flags}")
    integers = [*map(_as_integer, classes)]
    return integers if are_labels and len({*integers}) == len(classes) else classes


def _as_integer(name: str) -> str:
    """pandas and NumPy write the label 1 as 1.0 or 1.000e+00. A code such as 007 keeps its zeros."""
    return name if (whole := whole_number_in(name)) is None or name.lstrip("+-").isdigit() else str(whole)


def _codes(targets: Samples) -> np.ndarray:
    """int32 [rows], with −1 for a missing label. An array's labels are counted here, as a table's have been."""
    codes, column, start = np.empty(len(targets.origin), np.int32), targets.stored[0], 0
    for labels in (block for part in targets.parts for _, block in blocks(part[:, 0], 2**18) if not column.is_full):
        if targets.offsets:
            labels = np.array([*map(_text_of, labels)]) if labels.dtype.kind == "O" else labels
            distinct, indices = np.unique(labels, return_inverse=True)
            labels = column.encode(map(_text_of, distinct), indices)
        codes[start : start + len(labels)] = np.nan_to_num(labels, nan=-1)
        start += len(labels)
    return codes


def _text_of(label: object) -> str:
    """Bytes that are not UTF-8 are escaped, so that different labels stay different."""
    if isinstance(label, float | np.floating):
        return str(label + 0).removesuffix(".0")
    return label.decode(errors="backslashreplace") if isinstance(label, bytes) else "" if label is None else str(label)


def _one_hot_codes(targets: Samples, are_labels: bool) -> np.ndarray | None:
    """int32 [rows], with −1 for a row with a gap. None if the targets are not one-hot, and need not be."""
    codes = np.empty(len(targets.origin), np.int32)
    for rows, block in Rows(targets.parts).blocks():
        gaps = np.isnan(block).any(axis=1)
        if len(wrong := rows[~gaps & (((block == 1).sum(axis=1) != 1) | ((block != 0).sum(axis=1) != 1))]):
            if not are_labels:
                return None
            fault = f"labels in {len(targets.stored):,} columns must be one-hot, a single 1 among zeros"
            raise HandgradError(f"{targets.origin.place(wrong[0])}: {fault}; {_NO_CLASSES}")
        codes[rows] = np.where(gaps, -1, block.argmax(axis=1))
    return codes
