"""Decides from the training rows which columns are of use, and how each becomes inputs."""

import re
from collections.abc import Callable

import numpy as np

from handgrad.errors import HandgradError
from handgrad.system.words import count
from handgrad.training.data.categories import in_order, merged, places_among, twins_among
from handgrad.training.data.cells import is_missing, listed
from handgrad.training.data.dataset import Samples, column_words
from handgrad.training.data.limits import MOST_CATEGORIES, MOST_WIDTH, TOO_VARIED
from handgrad.training.data.rows import Layout, OneHot, blocks, runs
from handgrad.training.data.schema import CYCLE_DAYS, STORED_WIDTHS, Column, Feature
from handgrad.training.data.source import DataSource, ReadRequest

IsTraining = Callable[[np.ndarray], np.ndarray]  # of row numbers

_FEW_VALUES, _LEAST_ROWS = 20, 5  # among more values than the first, one needs so many rows to have its own input
_LEAST_COVER = 0.2  # the share of a column's rows that must have such values
_KEY_SHARE, _MOST_KEY_ROWS, _MOST_KEY_LETTERS = 0.98, 2**20, 100  # a key's values differ in this share of the rows
_CHANCE_PAIRS = 20  # where chance gives so many equal pairs, none at all has a probability of e⁻²⁰
_YEARS, _UNIX_TIME = range(1800, 2101), 10**9


def features_of(samples: Samples, is_training: IsTraining, source: DataSource) -> list[Feature]:
    """It changes the roles of the columns that turn out to be keys or of no use, and gives each its remark."""
    _set_aside(samples)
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
        elif column.role == "category" and (feature := _category(column, tallies[column.name], source)):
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
        return np.bincount(codes[~np.isnan(codes)].astype(np.intp), minlength=len(column.counts))
    parts = block[:, column.place :][:, : STORED_WIDTHS["date"]]
    return np.fmax.reduce([parts, -parts], axis=1, initial=-np.inf)


def _set_aside(samples: Samples) -> None:
    """Finds the columns that no rows could make features of. The first that only tells the rows apart is the key."""
    x, used = (
        np.asarray(samples.parts[0])[: min(samples.origin.files[0][1], _MOST_KEY_ROWS)],
        [],
    )  # each shard may count from 1
    for column in samples.stored:
        if column.role not in STORED_WIDTHS:
            column.remark = "as you asked" if column.role == "unused" else "it names the rows"
        elif column.missing == len(samples.origin):
            column.role, column.remark = "unused", "it is empty"
        else:
            used.append(column)
    found = [column for column in used if not column.is_given and _tells_rows_apart(column, x, len(samples.origin))]
    for column in sorted(found, key=lambda column: column.role != "number"):
        if column.role != "number" or len(found) < len(used):  # with nothing else, a counter is the input of a curve
            column.remark = "it only numbers the rows" if column.role == "number" else "it differs in every row"
            column.role = "unused" if any(other.role == "key" for other in samples.stored) else "key"
    for column in (column for column in used if column.is_full and column.role == "category"):
        column.role, column.remark = "unused", TOO_VARIED


def _tells_rows_apart(column: Column, x: np.ndarray, rows: int) -> bool:
    """Short text that never repeats, or whole numbers that never repeat though their range is narrow, in any order."""
    if column.role == "category":
        is_short = max(map(len, column.counts)) <= _MOST_KEY_LETTERS
        return is_short and len(column.counts) >= max(_FEW_VALUES, _KEY_SHARE * sum(column.counts.values()))
    for cells in (x[:200, column.place], x[:, column.place]):  # the first rows rule most columns out quickly
        values = np.unique(cells[~np.isnan(cells)]).astype(np.float64) + (column.origin or 0)
        if column.role == "date" or len(values) < max(_FEW_VALUES, _KEY_SHARE * len(cells)) or (values % 1).any():
            return False
    least, most = int(values[0]), int(values[-1])
    # Among n measured values in a range R, about n² / 2R pairs are equal. A sample of a counter has none, and no step.
    is_sample = len(values) == len(cells) and len(cells) ** 2 > 2 * _CHANCE_PAIRS * (most - least)
    is_sample = is_sample and np.gcd.reduce(np.diff(values).astype(np.int64)) == 1
    counts_rows = (
        (most - least < 2 * rows or is_sample) and least < _UNIX_TIME and not (least in _YEARS and most in _YEARS)
    )
    return counts_rows or re.search(r"(\b|_)(?i:id)$|[a-z]I[dD]$", column.name) is not None


def _date(column: Column, extremes: np.ndarray) -> Feature:
    """A cycle counts if the training rows go nearly round it, and are not all at one place in it."""
    days, *ranges = extremes.sum(axis=0)
    cycles = [c for k, c in enumerate(CYCLE_DAYS) if days >= 0.85 * CYCLE_DAYS[c] and max(ranges[2 * k :][:2]) > 0.1]
    order = {"dmy": "; the day is first", "mdy": "; the month is first", None: ""}[column.order]
    column.remark = "its time" + f", and its place in the {' and the '.join(cycles)}" * bool(cycles) + order
    return Feature(column.name, cycles=cycles, order=column.order, origin=column.origin or 0.0)


def _category(column: Column, tally: np.ndarray, source: DataSource) -> Feature | None:
    rows = zip(column.counts, tally.tolist(), strict=True)
    counts = {text: times for text, times in rows if times and not is_missing(text, source.missing)}
    counts = merged(counts) if source.spellings == "merge" else counts
    common = sorted(counts, key=lambda text: (-counts[text], text))[:MOST_CATEGORIES]
    common = in_order(text for text in common if len(counts) <= _FEW_VALUES or counts[text] >= _LEAST_ROWS)
    covered, rare = sum(counts[text] for text in common), len(counts) - len(common)
    if not counts or (not column.is_given and covered < _LEAST_COVER * sum(counts.values())):
        column.role, column.remark = "unused", "its values hardly repeat" if counts else "no training row has a value"
        return None
    column.remark = listed(common, 4) + f"; {count(rare, 'rare value')} in one input" * bool(rare)
    if not source.spellings and (twins := twins_among(common)):
        column.remark += f"; {listed(twins)} are kept apart, unless you give --spellings merge"
    return Feature(column.name, common, pools_rare=rare > 0)


def layout_of(samples: Samples, features: list[Feature], request: ReadRequest) -> Layout:
    """What a file has that its schema lacks goes into the columns' remarks."""
    source, moves, one_hots, width = request.source, [], [], 0
    for column, feature in zip((c for c in samples.stored if c.role in STORED_WIDTHS), features, strict=True):
        if column.is_full:
            raise HandgradError(f"{samples.origin}, {column_words(column.name)}, cannot be categories: {TOO_VARIED}")
        if feature.categories is None:
            waves = [1 + 2 * [*CYCLE_DAYS].index(cycle) + wave for cycle in feature.cycles or () for wave in (0, 1)]
            moves += [(column.place + part, width + to) for to, part in enumerate([0, *waves])]
        else:
            places, remarks = places_among(values := [*column.counts], feature.categories, source.spellings == "keep")
            unseen = [
                code for code, text in enumerate(values) if places[code] < 0 and not is_missing(text, source.missing)
            ]
            if unseen and (request.like or not feature.pools_rare):
                fate = "the input of rare values" if feature.pools_rare else "all zeros"
                remarks.append(f"{listed([values[u] for u in unseen], 4)} had no input in training, and gets {fate}")
            places[unseen] = len(feature.categories) if feature.pools_rare else -1
            one_hots.append(OneHot(column.place, np.where(places < 0, -1, places + width)))
            column.remark = "; ".join([column.remark, *remarks]).strip("; ")
        width += feature.width
    return Layout(width, runs(moves), one_hots, samples.origins)
