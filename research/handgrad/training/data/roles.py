"""Decides from the training rows which columns are of use and how each becomes inputs, and tells the user."""

from collections.abc import Callable, Iterable

import numpy as np
from rich.cells import cell_len, set_cell_size

from handgrad.errors import HandgradError
from handgrad.system.words import count
from handgrad.training.data.cells import (
    in_order,
    is_id,
    is_missing,
    listed,
    merged,
    places_among,
    shortened,
    twins_among,
)
from handgrad.training.data.dataset import CYCLE_DAYS, STORED_WIDTHS, TOO_VARIED, Column, Feature, Samples, Schema
from handgrad.training.data.rows import MOST_WIDTH, Layout, blocks
from handgrad.training.data.source import DataSource, ReadRequest, is_named

IsTraining = Callable[[np.ndarray], np.ndarray]  # of row numbers

_FEW_VALUES, _LEAST_ROWS = 20, 5  # among more values than the first, one needs so many rows to have its own input
_MOST_CATEGORIES = 10_000  # of one column that have an input of their own
_LEAST_COVER = 0.2  # the share of a column's rows that must have such values
_KEY_SHARE, _MOST_KEY_ROWS, _MOST_KEY_LETTERS = 0.98, 2**20, 100  # a key's values differ in this share of the rows
_CHANCE_PAIRS = 20  # where chance gives so many equal pairs, none at all has a probability of e⁻²⁰
_TREND = 0.8  # a correlation
_YEARS, _UNIX_TIME = range(1800, 2101), 10**9
_MOST_LINES = 25
_MISSING = {"number": "the mean", "date": "the mean", "category": "all zeros"}


def schema_of(samples: Samples, classes: list[str] | None, rows: Iterable[np.ndarray], source: DataSource) -> Schema:
    """`rows` gives blocks of the training rows. Columns of no use change their roles, and each gets its remark."""
    _set_aside(samples, is_regression=not classes)
    tallies = {c.place: np.zeros(len(c.counts), np.int64) for c in samples.stored if c.role == "category"}
    extremes = {c.place: np.full((2, STORED_WIDTHS["date"]), -np.inf) for c in samples.stored if c.role == "date"}
    for block in rows if tallies or extremes else ():
        for place, tally in tallies.items():
            tally += np.bincount(block[~np.isnan(block[:, place]), place].astype(np.intp), minlength=len(tally))
        for place, most in extremes.items():  # of a date's columns and of their negatives
            parts = block[:, place : place + STORED_WIDTHS["date"]]
            np.fmax(most, np.fmax.reduce([parts, -parts], axis=1, initial=-np.inf), out=most)
    features = []
    for column in samples.stored:
        if column.role == "number":
            features.append(Feature(column.name, origin=column.origin or 0.0))
        elif column.role == "date":
            features.append(_date(column, extremes[column.place]))
        elif column.role == "category" and (feature := _category(column, tallies[column.place], source)):
            features.append(feature)
    if not features:
        reasons = "; ".join(f"{column}: {column.remark}" for column in samples.stored[:3])
        raise HandgradError(f"{samples.origin} has no column to learn from ({reasons})")
    if (width := sum(feature.width for feature in features)) > MOST_WIDTH:
        raise HandgradError(f"{samples.origin} has {width:,} features when encoded, and the limit is {MOST_WIDTH:,}")
    keys = [column.name for column in samples.stored if column.role == "key"]
    targets = samples.targets.stored if samples.targets else []
    origins = [column.origin or 0.0 for column in targets if not classes]
    return Schema(features, classes, [column.name for column in targets], samples.names, keys, origins * any(origins))


def _set_aside(samples: Samples, is_regression: bool) -> None:
    """Finds the columns that no rows could make features of. The first that only tells the rows apart is the key."""
    x = np.asarray(samples.parts[0])[: min(samples.origin.files[0][1], _MOST_KEY_ROWS)]  # each shard may count from 1
    may_count, used = [flag for _, columns in blocks(x[:200].T) for flag in _are_distinct(columns)], []
    for column in samples.stored:
        if column.role not in STORED_WIDTHS:
            column.remark = "as you asked" if column.role == "unused" else "it names the rows"
        elif column.missing == len(samples.origin):
            column.role, column.remark = "unused", "it is empty"
        else:
            used.append(column)
    doubtful = (c for c in used if not c.is_given and (c.role == "category" or may_count[c.place]))
    found = [column for column in doubtful if _tells_rows_apart(column, x[:, column.place], samples)]
    for column in sorted(found, key=lambda column: column.role != "number"):
        if column.role != "number" or len(found) < len(used):  # with nothing else, a counter is the input of a curve
            if is_regression and column.role == "number" and not is_id(column.name):
                _require_no_trend(column, x[:, column.place], samples)
            column.remark = "it only numbers the rows" if column.role == "number" else "it differs in every row"
            column.role = "unused" if any(other.role == "key" for other in samples.stored) else "key"
    for column in (column for column in used if column.is_full and column.role == "category"):
        column.role, column.remark = "unused", TOO_VARIED


def _require_no_trend(column: Column, cells: np.ndarray, samples: Samples) -> None:
    """The steps of an experiment, such as 20, 21 and 22 degrees, look like the counter of a sorted table."""
    targets = np.asarray(samples.targets.parts[0])[: len(cells), :16].T if samples.targets else ()
    if any(abs(np.ma.corrcoef(np.ma.masked_invalid([cells[: len(y)], y]))[0, 1]) > _TREND for y in targets):
        doubt = "may only number the rows, but the target follows it; give --key or --numeric for this column"
        raise HandgradError(f"{samples.origin}, {column}, {doubt}")


def _are_distinct(columns: np.ndarray) -> np.ndarray:
    """bool [columns] of [columns, rows]: whether nearly all the values differ, and by whole numbers."""
    with np.errstate(invalid="ignore"):
        steps = np.diff(np.sort(columns).astype(np.float64))
    return 1 + ((steps > 0) & (steps == np.rint(steps))).sum(axis=1) >= max(_FEW_VALUES, _KEY_SHARE * columns.shape[1])


def _tells_rows_apart(column: Column, cells: np.ndarray, samples: Samples) -> bool:
    """Short text that never repeats, or whole numbers that never repeat though their range is narrow, in any order."""
    if column.role == "category":
        is_short = max(map(len, column.counts)) <= _MOST_KEY_LETTERS
        return is_short and len(column.counts) >= max(_FEW_VALUES, _KEY_SHARE * sum(column.counts.values()))
    values = np.unique(cells[np.isfinite(cells)]).astype(np.float64) + (0 if samples.offsets else column.origin or 0)
    if column.role == "date" or not _are_distinct(cells[None]) or (values % 1).any():
        return False
    least, most = int(values[0]), int(values[-1])
    # Among n measured values in a range R, about n² / 2R pairs are equal. A sample of a counter has none, and no step.
    is_sample = len(values) == len(cells) and len(cells) ** 2 > 2 * _CHANCE_PAIRS * (most - least)
    is_sample = is_sample and np.gcd.reduce(np.diff(values).astype(np.int64)) == 1
    is_time = least >= _UNIX_TIME or (least in _YEARS and most in _YEARS)
    counts_rows = (most - least < 2 * len(samples.origin) or is_sample) and not is_time
    return counts_rows or is_id(column.name)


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
    common = sorted(counts, key=lambda text: (-counts[text], text))[:_MOST_CATEGORIES]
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
    source, layout = request.source, Layout(0, [], {})
    for column, feature in zip((c for c in samples.stored if c.role in STORED_WIDTHS), features, strict=True):
        if column.is_full:
            raise HandgradError(f"{samples.origin}, {column}, cannot be categories: {TOO_VARIED}")
        if feature.categories is None:
            waves = [1 + 2 * [*CYCLE_DAYS].index(cycle) + wave for cycle in feature.cycles or () for wave in (0, 1)]
            for part in (0, *waves):
                layout.copy(column.place + part)
            continue
        places, remarks = places_among(values := [*column.counts], feature.categories, source.spellings == "keep")
        unseen = [code for code, text in enumerate(values) if places[code] < 0 and not is_missing(text, source.missing)]
        if unseen and (request.like or not feature.pools_rare):
            fate = "the input of rare values" if feature.pools_rare else "all zeros"
            remarks.append(f"{listed([values[u] for u in unseen], 4)} had no input in training, and gets {fate}")
        places[unseen] = len(feature.categories) if feature.pools_rare else -1
        layout.one_hots[column.place] = np.where(places < 0, -1, places + layout.width)
        layout.width += feature.width
        column.remark = "; ".join([column.remark, *remarks]).strip("; ")
    return layout


def schema_table(samples: Samples, schema: Schema, dropped: int, is_new: bool) -> str:
    """A line for each column. In a wide table, the columns of one role share a line.

    A file that is read by an earlier schema gets only the lines on what was missing or new, and none if nothing was.
    """
    columns = [column for column in samples.stored if is_new or column.remark or column.missing]
    shared = {"number"} if len(columns) > _MOST_LINES or not is_named(samples.names) else set()
    shared |= {c.role for c in columns} if sum(c.role != "number" for c in columns) > _MOST_LINES else set()
    groups: dict[tuple[str, str], list[Column]] = {}
    for column in columns:
        groups.setdefault((column.role, "" if column.role in shared else column.name), []).append(column)
    if samples.targets and (dropped or samples.targets.stored[0].remark):
        groups["target", ""] = samples.targets.stored
    widths, lines = {feature.name: feature.width for feature in schema.features}, [("column", "role", "inputs", "")]
    for (role, _), group in groups.items():
        names = [shortened(column.name)[1:-1] for column in group]
        shown = ", ".join(names) if len(names) <= 3 else f"{names[0]} … {names[-1]} ({len(names):,} columns)"
        remarks = [*dict.fromkeys(column.remark for column in group if column.remark)][: 2 if is_new else _MOST_LINES]
        if (missing := sum(column.missing for column in group)) and role in _MISSING:
            remarks.append(f"{count(missing, 'missing value')} taken as {_MISSING[role]}")
        if role == "target" and dropped:
            remarks.append(f"dropped {count(dropped, 'row')} with no target")
        inputs = sum(widths.get(column.name, 0) for column in group if role != "target")
        lines.append((shown, role, f"{inputs or ''}", "; ".join(remarks)))
    size = max(cell_len(line[0]) for line in lines)
    text = [f"  {set_cell_size(name, size)}  {role:8}  {inputs:>6}  {remark}" for name, role, inputs, remark in lines]
    flags = "--numeric, --date, --categorical, --key and --ignore change a role."
    if samples.offsets:  # an array
        flags = "--numeric keeps a column that was taken for a key." * bool(schema.keys)
    title = f"{samples.origin} has {count(len(samples.origin), 'row')}. {flags * is_new}"
    return "\n".join(map(str.rstrip, [title, *text])) if groups else ""
