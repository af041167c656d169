"""Makes samples and labels of CSV files, Parquet files and DataFrames, whose columns become float32 in the cache."""

import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import compress
from pathlib import Path
from typing import Any, cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from handgrad.errors import HandgradError
from handgrad.system.words import count
from handgrad.training.data.batches import Batch, CellError, date_values, order_of, times_in
from handgrad.training.data.cache import CacheEntry, cached
from handgrad.training.data.cells import is_id, is_missing, is_numberlike, listed, name_key, role_of, shortened
from handgrad.training.data.dataset import STORED_WIDTHS, Column, Origin, Role, Samples
from handgrad.training.data.files import format_of
from handgrad.training.data.parquet import ArrowTable
from handgrad.training.data.rows import origins_of
from handgrad.training.data.source import TARGET_NAMES, Part, ReadRequest, columns_of, is_named
from handgrad.training.data.targets import are_classes
from handgrad.training.data.text import TextTable

_SHEET_ROWS = range(6, 2**20 + 1)


def open_table(item: Any, request: ReadRequest, is_paired: bool = False) -> TextTable | ArrowTable:
    is_text = isinstance(item, Path) and format_of(item) == "text"
    return TextTable(item, request, is_paired) if is_text else ArrowTable(item, request.source)


def table_samples(items: Sequence[Any], request: ReadRequest, part: Part, target_role: Role | None = None) -> Samples:
    """The target's values choose its role, so one converted copy serves a run before and after its task is stored."""

    def convert(entry: CacheEntry) -> dict[str, Any]:
        notes: list[str] = []
        return _Converter(items, replace(request, note=notes.append), entry, part, target_role).run() | {"notes": notes}

    if isinstance(items[0], Path):
        flags = {flag: value for flag, value in vars(request.source).items() if flag not in ("data", "labels")}
        how = [flags, request.wants_targets, request.needs_targets, request.like, request.carried, part, target_role]
        facts, files = cached(items, str(Origin([(str(path), 0) for path in items])), how, convert, request.note)
        facts["files"] = [(str(path), rows) for path, (_, rows) in zip(items, facts["files"], strict=True)]
    else:
        with tempfile.TemporaryDirectory() as folder:
            facts = convert(CacheEntry(Path(folder), "the DataFrame"))
            files = {file.name: np.fromfile(file, np.uint8) for file in Path(folder).iterdir()}
    for sentence in facts["notes"]:
        request.note(sentence)
    origin = Origin(facts["files"])
    x, y = (files[file].view(np.float32).reshape(len(origin), -1) for file in "xy")
    stored, wanted = ([Column(**c) for c in facts["columns"] if c["is_target"] == target] for target in (False, True))
    if len(wanted) == 1:
        is_labels = not request.task and request.outputs and len(np.unique(y[~np.isnan(y)])) == request.outputs
        role: Role | None = "category" if is_labels or request.task == "labels" else "number" if request.task else None
        if role and role != wanted[0].role:
            return table_samples(items, request, part, role)
    numbers = [y[:, k] for k, column in enumerate(wanted) if column.role == "number" and not column.origin]
    numbers += [x[:, column.place] for column in stored if column.role == "number" and not column.origin]
    for (name, rows), end in zip(origin.files, origin.starts[1:], strict=True):
        if request.needs_targets and _ends_in_totals([column[end - rows : end] for column in numbers[:16]]):
            raise HandgradError(f"{name}, row {rows}, the last, holds the totals of the rows above it; delete it")
    samples = Samples([x], stored, facts["names"], origin, keys=pa.ipc.open_stream(files["keys"].data).read_all())
    return replace(samples, targets=replace(samples, parts=[y], stored=wanted) if wanted else None)


def _ends_in_totals(columns: list[np.ndarray]) -> bool:
    """Whether the last row has the sums of the others in most of its numbers, as a spreadsheet's may."""
    filled = [each for each in columns if len(each) in _SHEET_ROWS and np.isfinite(each[-1])]
    starts = ((each, np.abs(np.nan_to_num(each[:-1][:100]))) for each in filled)
    large = [each for each, start in starts if abs(each[-1]) > start.max() and np.count_nonzero(start) > 3]
    sums = sum(np.isclose(each[-1], np.nansum(each[:-1], dtype=np.float64), rtol=1e-4, atol=0) for each in large)
    return sums >= max(2, len(filled) / 2) or sums == len(filled) == 1 < len(columns)


class _Converter:
    """Appends to the entry's files `x` [rows, stored columns], `y` [rows, targets] and `keys`, an Arrow stream.

    A column's first rows suggest its role. If later rows contradict that, the whole column decides, and the conversion
    starts again. So the order of the rows does not matter.
    """

    def __init__(self, items: Sequence[Any], request: ReadRequest, entry: CacheEntry, part: Part, role: Role | None):
        is_paired, quiet = part != "both" and request.wants_targets and not request.carried, replace(request, note=len)
        self._tables = [open_table(item, request if k < 3 else quiet, is_paired) for k, item in enumerate(items)]
        self._columns, self._request, self._entry = columns_of(self._tables[0], request, part, role), request, entry
        self._settled: set[int] = set()  # the columns whose role all the rows have decided
        read = [column.index for column in self._columns if column.role != "unused" or column.is_carried]
        for table in self._tables:
            table.follow(self._tables[0], read, request)

    def run(self) -> dict[str, Any]:
        """Returns the facts of the copy. The columns get their places, origins, values and missing rows."""
        while True:
            rows = self._start()
            try:
                for number, batch in self._batches(self._numbers, self._texts):
                    rows[number] += self._add(batch)
                    if sum(rows) == len(batch.numbers) and (self._find_days(batch) | self._revise(is_final=False)):
                        break
                else:
                    if not self._revise(is_final=True):
                        break
            except CellError as error:
                self._reconsider(error)
        if not (origin := Origin([(table.file, length) for table, length in zip(self._tables, rows, strict=True)])):
            raise HandgradError(f"{origin} has no rows of data")
        if empty_rows := sum(table.empty_rows for table in self._tables):
            self._request.note(f"Skipped {count(empty_rows, 'row')} of {origin} with no values.")
        origins, gaps = np.nan_to_num(self._origins).tolist(), self._gaps.tolist()
        for column in (column for column in self._columns if column.role in STORED_WIDTHS):
            words = sum(n for text, n in column.counts.items() if is_missing(text, self._request.source.missing))
            column.origin, column.missing = origins[column.place], gaps[column.place] + words
        return {"files": origin.files, "names": self._tables[0].names, "columns": [*map(vars, self._columns)]}

    def _batches(self, numbers: list[Column], texts: list[Column]) -> Iterator[tuple[int, Batch]]:
        return (
            (k, batch) for k, each in enumerate(self._tables) for batch in each.batches(numbers, texts, self._entry)
        )

    def _start(self) -> list[int]:
        """The numbers are stored side by side, so that they take one copy. The targets are last."""
        stored = [column for column in self._columns if column.role in STORED_WIDTHS]
        origins: list[float | None] = []
        for column in sorted(stored, key=lambda column: (column.is_target, column.role == "number")):
            column.place, column.counts, column.is_full = len(origins), {}, False
            origins += [column.origin] + [0.0] * (STORED_WIDTHS[column.role] - 1)
        self._origins, self._gaps = np.array(origins, np.float64), np.zeros(len(origins), np.int64)
        self._width = len(origins) - sum(column.is_target for column in stored)
        self._numbers = sorted((column for column in stored if column.role == "number"), key=lambda c: c.place)
        self._texts = [column for column in self._columns if column.role in ("date", "category") or column.is_carried]
        self._keys = pa.schema([(column.name, pa.string()) for column in self._columns if column.is_carried])
        for file in ("x", "y", "keys"):
            (self._entry.folder / file).unlink(missing_ok=True)
        self._entry.append("keys", self._keys.serialize().to_pybytes())
        return [0] * len(self._tables)

    def _add(self, batch: Batch) -> int:
        block = np.empty((len(batch.numbers), len(self._gaps)), np.float32)
        numbers = self._store(batch.numbers, block, self._numbers[0]) if self._numbers else block[:, :0]
        for column in self._texts:
            if column.role == "date":
                self._store(date_values(times_in(batch, column)), block, column)
            elif column.role == "category":
                block[:, column.place] = np.nan if column.is_full else column.encode(*batch.distinct(column))
        if not np.isfinite(block).all():
            self._gaps += np.isnan(block).sum(axis=0)
            for row, k in np.argwhere(np.isinf(numbers)).tolist():
                raise batch.fault(row, self._numbers[k], batch.numbers[row, k], "is outside the range of float32")
        keys = [pc.utf8_trim_whitespace(batch.text(c, as_written=True)) for c in self._texts if c.is_carried]
        self._entry.append("x", block[:, : self._width])
        self._entry.append("y", block[:, self._width :])
        self._entry.append("keys", pa.record_batch(keys, self._keys).serialize().to_pybytes())
        return len(block)

    def _store(self, values: np.ndarray, block: np.ndarray, first: Column) -> np.ndarray:
        """Centres the columns from `first` on, and narrows them into `block`. Their first values set their origins."""
        origins, out = (array[..., first.place : first.place + values.shape[1]] for array in (self._origins, block))
        if (new := np.isnan(origins)).any():
            origins[new] = origins_of(values if new.all() else values[:, new], first.role == "date")
        with np.errstate(over="ignore"):
            out[:] = values - origins if origins.any() else values
        return out

    def _find_days(self, first: Batch) -> bool:
        """Tries numbers such as 20240131 as dates. They become numbers again if many of them are no dates."""
        fit = (np.fmin.reduce(first.numbers) > 1900_00_00) & (np.fmax.reduce(first.numbers) < 2100_00_00)
        found = [c for c in compress(self._numbers, fit) if not (c.is_given or c.is_target or c.index in self._settled)]
        for column in (found := [column for column in found if not is_id(column.name)]):
            column.role = "date"
        return bool(found)

    def _revise(self, is_final: bool) -> bool:
        """Whether a column that was read as text has turned out to be numbers or dates."""
        doubtful = [c for c in self._texts if c.role == "category" and not (c.is_given or c.index in self._settled)]
        for column in doubtful:
            role = role_of(column.counts, self._request.source.missing)
            if not column.is_target or (role == "number" and not are_classes(column.counts, column.name, is_final)):
                column.role, column.order = role, column.order or order_of([*column.counts])
        return any(column.role != "category" for column in doubtful)

    def _reconsider(self, error: CellError) -> None:
        """Reads all of a column in which a cell did not fit, to tell a bad cell from a wrong role."""
        column, source = error.column, self._request.source
        if column.index in self._settled or (column.is_given and column.role == "number"):
            raise error
        self._settled.add(column.index)
        order, column.counts, column.is_full = None, {}, False
        for _, batch in self._batches([], [column]):
            distinct, indices = batch.distinct(column)
            order = order or order_of(distinct)
            if not column.is_full:
                column.encode(distinct, indices)
        stored = column.order if self._request.like else None  # one odd cell must not turn all the others round
        column.order = source.date_order or stored or order or column.order
        if not column.is_given and (role := role_of(column.counts, source.missing)) != column.role:
            column.role = "category" if column.is_target else role


def with_named_indexes(data: Any, labels: Any) -> tuple[Any, Any]:
    """pandas pairs rows by their index, so where two differ, they become a column of one name."""
    names = [ours or theirs for ours, theirs in zip(data.index.names, labels.index.names, strict=False)]
    is_column = names[0] in getattr(data, "columns", ())
    if is_column or data.index.equals(labels.index) or data.index.nlevels != labels.index.nlevels:
        return data, labels
    names = [name or f"index {level or ''}".strip() for level, name in enumerate(names)]
    return data.rename_axis(names), labels.rename_axis(names)


def shared_key(data: Any, labels: Any, request: ReadRequest) -> list[str]:
    """Empty if the rows are paired by position. pandas calls columns 0, 1 and so on, which says nothing."""
    quiet = replace(request, note=len)
    table, others = open_table(data, quiet), open_table(labels, quiet.with_options(header=None)).names
    if not (is_named(table.names) and is_named(others)):
        return []
    both = {*map(name_key, others)} - {*map(name_key, (request.source.target or "").split(","))}
    shared = [place for place, name in enumerate(table.names) if name_key(name) in both and not name.isdigit()]
    roles = table.given_roles(request.source) if not request.like else {}
    known = [p for p in shared if roles.get(p) == "key" or (request.like and table.names[p] in request.like.keys)]
    known = known or [p for p in shared if name_key(table.names[p]) == "id"]  # an index may have been reset
    known = known or [place for place in shared if place in (*table.keys, *table.unlikely)] or shared
    ours, theirs = [*filter(is_id, table.names)], [name for name in others if is_id(name) and name_key(name) in both]
    if not known and len(ours) == len(theirs) == 1 < len(others):  # such as `id` and `customer_id`
        return ours + theirs
    return [table.names[place] for place in known] if len(known) < len(others) else []


def table_labels(items: Sequence[Any], request: ReadRequest, samples: Samples) -> Samples | None:
    """That the files must have a row for each sample settles whether they have a header."""
    labels = cast(Samples, table_samples(items, request, "targets").targets)
    names, surplus = labels.names, len(labels.origin) - len(samples.origin)
    is_word = names[0].casefold() not in TARGET_NAMES and not all(map(is_numberlike, labels.stored[0].counts))
    is_label = surplus == -1 and is_named(names) and len(names) == 1 and is_word
    is_by_pandas = "0" in samples.names[:2] and surplus == len(items)  # it calls an unnamed series 0 as well
    if is_label or is_by_pandas:
        other = table_samples(items, replace(request.with_options(header=not is_label), note=len), "targets").targets
        if other and (is_label or other.names[-1] == "0"):
            labels, kind = other, "a label" if is_label else "a header"
            request.note(f"By the number of rows, the first row of {labels.origin} is {kind} after all.")
    both = {name_key(c.name) for c in labels.stored} & {name_key(c.name) for c in samples.stored if c.role != "unused"}
    if not request.like and is_named(labels.names) and (shared := sorted(n for n in both if not n.isdigit())):
        request.note(f"{listed(shared)} is the name of a target and of a feature too; if they are one, give --ignore.")
    return _joined(samples, labels, request) if request.carried else labels


def _joined(samples: Samples, labels: Samples, request: ReadRequest) -> Samples | None:
    """The labels in the order of the samples. None if the keys have different names, and do not match."""
    names = listed(request.carried)
    ours, theirs = (
        pc.binary_join_element_wise(*(keys[name] for name in sorted(keys.column_names, key=name_key)), ", ")
        for keys in (samples.keys, labels.keys)
    )
    is_guessed = len(request.carried) > samples.keys.num_columns
    if is_guessed and not ours.sort().combine_chunks().equals(theirs.unique().sort()):
        return None
    request.note(f"Joined {labels.origin} to {samples.origin} by {names}.")
    if ours.equals(theirs):
        return replace(labels, origin=samples.origin)
    firsts, rows = pc.index_in(theirs, theirs).to_numpy(), pc.index_in(ours, theirs)
    for part, keys, wrong, fault in (
        (labels, theirs, pa.array(firsts != range(len(firsts))), "is in an earlier row too"),
        (samples, ours, rows.is_null(), f"is not in {labels.origin}"),
        (labels, theirs, pc.invert(pc.is_in(theirs, ours)), f"is not in {samples.origin}"),
    ):
        if (row := pc.index(wrong, True).as_py()) >= 0:
            key = f"{part.origin.place(row)}: the key {shortened(keys[row].as_py())}"
            raise HandgradError(f"{key} {fault}, so the labels cannot be joined by {names}")
    return replace(labels, parts=[labels.parts[0][rows.to_numpy()]], origin=samples.origin)
