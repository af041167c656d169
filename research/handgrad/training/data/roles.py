"""Decides from the training rows which columns are of use, and how each becomes inputs."""

import re
from collections.abc import Callable

import numpy as np

from handgrad.errors import HandgradError
from handgrad.system.words import count
from handgrad.training.data.categories import alike, in_order, merged, places_among
from handgrad.training.data.cells import is_missing, listed
from handgrad.training.data.dataset import Samples, column_words
from handgrad.training.data.limits import MOST_CATEGORIES, MOST_WIDTH
from handgrad.training.data.rows import Layout, OneHot, blocks, runs
from handgrad.training.data.schema import CYCLE_DAYS, Column, Feature
from handgrad.training.data.source import ReadRequest

IsTraining = Callable[[np.ndarray], np.ndarray]  # of row numbers

_FEW_VALUES, _LEAST_ROWS = 20, 5  # among more values than the first, one needs so many rows to have its own input
_LEAST_COVER = 0.2  # the share of a column's rows that must have such values
_KEY_ROWS, _KEY_SHARE = range(20, 2**20), 0.99  # the rows that a key is judged by, and its share of different values
_YEARS, _UNIX_TIME = range(1800, 2101), 10**9


def features_of(samples: Samples, is_training: IsTraining, request: ReadRequest) -> list[Feature]:
    """It changes the roles of the columns that turn out to be keys or of no use, and gives each its remark."""
    _find_keys(samples)
    columns = [column for column in samples.stored if column.role in ("category", "date")]
    tallies = {column.name: _tally(column, samples.parts[0][:0]) for column in columns}
    for start, block in blocks(samples.parts[0]) if columns else ():
        block = block[is_training(np.arange(start, start + len(block)))]
        for column in columns:
            combine = np.add if column.role == "category" else np.fmax
            tallies[column.name] = combine(tallies[column.name], _tally(column, block))
    features = []
    for column in samples.stored:
        if column.role == "number":
            features.append(Feature(column.name, origin=column.origin or 0.0))
        elif column.role == "date":
            features.append(_date(column, tallies[column.name]))
        elif column.role == "category" and (feature := _category(column, tallies[column.name], request)):
            features.append(feature)
    if not features:
        reasons = "; ".join(f"{column_words(column.name)}: {column.remark}" for column in samples.stored[:3])
        raise HandgradError(f"{samples.origin} has no column to learn from ({reasons})")
    if (width := sum(feature.width for feature in features)) > MOST_WIDTH:
        raise HandgradError(f"{samples.origin} has {width:,} features when encoded, and the limit is {MOST_WIDTH:,}")
    return features


def _tally(column: Column, block: np.ndarray) -> np.ndarray:
    """The rows that have each of a category's values, or the most [2, 7] of a date's columns and of their negatives."""
    if column.role == "category":
        codes = block[:, column.place]
        return np.bincount(codes[~np.isnan(codes)].astype(np.intp), minlength=len(column.values))
    parts = block[:, column.place :][:, : 1 + 2 * len(CYCLE_DAYS)]
    return np.fmax.reduce([parts, -parts], axis=1, initial=-np.inf)


def _find_keys(samples: Samples) -> None:
    """The first column that only tells the rows apart is the key, unless there is one already."""
    rows = samples.origin.files[0][1]  # each shard may count from 1
    x, used = (
        samples.parts[0][: min(rows, _KEY_ROWS.stop)],
        [c for c in samples.stored if c.role in ("number", "date", "category")],
    )
    found = [
        c for c in used if not c.is_given and rows >= _KEY_ROWS.start and _tells_rows_apart(c, x, len(samples.origin))
    ]
    if len(found) == len(used):  # with nothing else, a counter is the input of a curve
        found = [column for column in found if column.role != "number"]
    has_key = any(column.role == "key" for column in samples.stored)
    for rank, column in enumerate(sorted(found, key=lambda column: column.role != "number"), has_key):
        column.remark = "it only numbers the rows" if column.role == "number" else "it differs in every row"
        column.role = "unused" if rank else "key"


def _tells_rows_apart(column: Column, x: np.ndarray, rows: int) -> bool:
    """Text that never repeats, or whole numbers that never repeat and fill half their range, in any order."""
    head = x[: _KEY_ROWS.start, column.place]
    if column.role == "date" or (head % 1 > 0).any() or len(set(head.tolist())) < len(head) - 2:
        return False
    values = np.unique(x[:, column.place][~np.isnan(x[:, column.place])]).astype(np.float64) + (column.origin or 0)
    if len(values) < _KEY_SHARE * len(x) or (values % 1).any():
        return False
    if column.role == "category" or re.search(r"(\b|_)(?i:id)$|[a-z]I[dD]$", column.name):
        return True
    least, most = int(values[0]), int(values[-1])
    return most - least < 2 * rows and least < _UNIX_TIME and not (least in _YEARS and most in _YEARS)


def _date(column: Column, extremes: np.ndarray) -> Feature:
    """A cycle counts if the training rows go nearly round it, and are not all at one place in it."""
    days, *ranges = extremes.sum(axis=0)
    cycles = [c for k, c in enumerate(CYCLE_DAYS) if days >= 0.85 * CYCLE_DAYS[c] and max(ranges[2 * k :][:2]) > 0.1]
    order = {"dmy": "; the day is first", "mdy": "; the month is first", None: ""}[column.order]
    column.remark = "its time" + f", and its place in the {', '.join(cycles)}" * bool(cycles) + order
    return Feature(column.name, cycles=cycles, order=column.order, origin=column.origin or 0.0)


def _category(column: Column, rows: np.ndarray, request: ReadRequest) -> Feature | None:
    source = request.source
    counts = {
        text: n
        for text, n in zip(column.values, rows.tolist(), strict=True)
        if n and not is_missing(text, source.missing)
    }
    counts = merged(counts) if source.spellings == "merge" else counts
    common = sorted(counts, key=lambda text: (-counts[text], text))[:MOST_CATEGORIES]
    common = in_order(text for text in common if len(counts) <= _FEW_VALUES or counts[text] >= _LEAST_ROWS)
    if not counts or (
        not column.is_given and sum(counts[text] for text in common) < _LEAST_COVER * sum(counts.values())
    ):
        column.role, column.remark = "unused", "its values hardly repeat" if counts else "no training row has a value"
        return None
    remarks = [
        listed(common, 4),
        f"{count(len(counts) - len(common), 'rare value')} as one" * (len(counts) > len(common)),
    ]
    if not source.spellings and (twins := next((group for group in alike(common).values() if len(group) > 1), None)):
        remarks.append(f"{listed(twins)} are kept apart, unless you give --spellings merge")
    column.remark = "; ".join(filter(None, remarks))
    return Feature(column.name, common, pools_rare=len(counts) > len(common))


def layout_of(samples: Samples, features: list[Feature], request: ReadRequest) -> Layout:
    """What a file has that its schema lacks goes into the columns' remarks."""
    stored, moves, one_hots, width = {column.name: column for column in samples.stored}, [], [], 0
    for k, feature in enumerate(features):
        column = samples.stored[k] if request.like else stored[feature.name]
        if feature.categories is None:
            waves = [1 + 2 * [*CYCLE_DAYS].index(cycle) + wave for cycle in feature.cycles or () for wave in (0, 1)]
            moves += [(column.place + part, width + to) for to, part in enumerate([0, *waves])]
        else:
            places, remarks = places_among(column.values, feature.categories, request.source.spellings == "keep")
            has_value = np.array([*(not is_missing(text, request.source.missing) for text in column.values), False])
            if len(unseen := np.flatnonzero(has_value & (places < 0))) and (request.like or not feature.pools_rare):
                fate = "the input for rare values" if feature.pools_rare else "all zeros"
                remarks.append(
                    f"{listed([column.values[u] for u in unseen], 4)} had no input in training, and becomes {fate}"
                )
            places[unseen] = len(feature.categories) if feature.pools_rare else -1
            one_hots.append(OneHot(column.place, np.where(has_value & (places >= 0), places + width, -1)))
            column.remark = "; ".join(filter(None, [column.remark, *remarks]))
        width += feature.width
    return Layout(width, runs(moves), one_hots, samples.origins)
