"""Makes samples and targets of CSV files, Parquet files and DataFrames, through the cache."""

import tempfile
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from pathlib import Path
from typing import Any, Literal, cast

import numpy as np
import pyarrow as pa

from handgrad.errors import HandgradError
from handgrad.system.words import count
from handgrad.training.data import choosing
from handgrad.training.data.batches import SourceTable
from handgrad.training.data.cache import CacheEntry, cached
from handgrad.training.data.cells import is_numberlike, name_key
from handgrad.training.data.choosing import TARGET_NAMES, is_named, matched, named_keys
from handgrad.training.data.converting import Converter
from handgrad.training.data.dataset import Origin, Samples, Targets, column_words
from handgrad.training.data.files import format_of
from handgrad.training.data.limits import TOO_VARIED
from handgrad.training.data.parquet import ArrowTable, FrameTable, ParquetTable
from handgrad.training.data.rows import blocks
from handgrad.training.data.schema import Column, Role
from handgrad.training.data.source import ReadRequest
from handgrad.training.data.text import TextTable

Part = Literal["features", "targets", "both"]  # what files hold

_SHEET_ROWS = range(6, 2**20 + 1)


def open_table(item: Any, request: ReadRequest) -> SourceTable:
    if not isinstance(item, Path):
        return FrameTable(item, request.source.decimal)
    return ParquetTable(item, request.source.decimal) if format_of(item) == "parquet" else TextTable(item, request)


def table_samples(items: Sequence[Any], request: ReadRequest, part: Part, target_role: Role | None = None) -> Samples:
    """The target's values choose its role, so one converted copy serves a run before and after its task is stored."""
    facts, files = _converted(items, request, part, target_role)
    origin, columns = Origin(facts["files"]), [Column(**column) for column in facts["columns"]]
    x, y = (files[file].view(np.float32).reshape(len(origin), -1) for file in "xy")
    wanted, stored = ([column for column in columns if column.is_target == is_target] for is_target in (True, False))
    targets = Targets([y], [c.name for c in wanted], origin, origins=[c.origin or 0.0 for c in wanted])
    if len(wanted) == 1:
        target, task = wanted[0], request.task
        if not task and request.outputs and len(np.unique(y[~np.isnan(y)])) == request.outputs:
            task = "labels"
        if (role := {"labels": "category", "values": "number"}.get(task or "", target.role)) != target.role:
            return table_samples(items, request, part, cast(Role, role))
        if target.is_full:
            raise HandgradError(f"{origin}, {column_words(target.name)}, cannot be classes: {TOO_VARIED}")
        targets = replace(targets, spellings=[*target.counts] if role == "category" else None)
    for (name, rows), end in zip(origin.files, accumulate(rows for _, rows in origin.files), strict=True):
        if request.needs_targets and _ends_in_totals(x[end - rows : end], stored):
            raise HandgradError(f"{name}, row {rows}, the last, holds the totals of the rows above it; delete it")
    keys = pa.ipc.open_stream(files["keys"].data).read_all()
    return Samples([x], stored, facts["names"], origin, targets if wanted else None, keys=keys)


def table_labels(items: Sequence[Any], request: ReadRequest, samples: Samples) -> Samples:
    """Of files with no features. That they must have a row for each sample settles whether they have a header."""

    def again(header: bool) -> Samples:
        return table_samples(items, replace(request, source=replace(request.source, header=header)), "targets")

    notes: list[str] = []
    labels = table_samples(items, replace(request, note=notes.append), "targets")
    assert labels.targets
    names, spellings, surplus = labels.columns, labels.targets.spellings or [], len(labels.origin) - len(samples.origin)
    is_word = names[0].casefold() not in TARGET_NAMES and not all(map(is_numberlike, spellings))
    if surplus == -1 and is_named(names) and len(names) == 1 and is_word:
        return again(header=False)
    is_by_pandas = "0" in samples.columns[:2] and is_named(samples.columns)  # it calls an unnamed series 0 as well
    if is_by_pandas and surplus == len(items) and (headed := again(header=True)).columns[-1] == "0":
        return headed
    for sentence in notes:
        request.note(sentence)
    return labels


def _converted(items: Sequence[Any], request: ReadRequest, *how: Any) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    def convert(entry: CacheEntry) -> dict[str, Any]:
        notes: list[str] = []
        return {**_convert(items, replace(request, note=notes.append), entry, *how), "notes": notes}

    if isinstance(items[0], Path):
        flags = {flag: value for flag, value in vars(request.source).items() if flag not in ("data", "labels")}
        options = [flags, request.wants_targets, request.needs_targets, request.like, request.carried, how]
        facts, files = cached(items, str(Origin([(str(path), 0) for path in items])), options, convert, request.note)
        facts["files"] = [(str(path), rows) for path, (_, rows) in zip(items, facts["files"], strict=True)]
    else:
        with tempfile.TemporaryDirectory() as folder:
            facts = convert(CacheEntry(Path(folder), "the DataFrame"))
            files = {file.name: np.fromfile(file, np.uint8) for file in Path(folder).iterdir()}
    for sentence in facts["notes"]:
        request.note(sentence)
    return facts, files


def _convert(items: Sequence[Any], request: ReadRequest, entry: CacheEntry, part: Part, role: Role | None) -> Any:
    tables = [open_table(item, request if k < 3 else replace(request, note=len)) for k, item in enumerate(items)]
    columns = _columns(first := tables[0], request, part, role)
    read = [column.index for column in columns if column.role != "unused" or column.is_carried]
    entry.require(4 * first.rows * len(read))
    shards = [(table, dict(zip(read, _places(read, table, first, request), strict=True))) for table in tables]
    converter = Converter(columns, shards, request.source, entry)
    rows = converter.run(part == "both" or bool(request.carried) or not request.wants_targets)  # else rows are paired
    origin = Origin([(str(table.path), length) for table, length in zip(tables, rows, strict=True)])
    if not len(origin):
        raise HandgradError(f"{origin} has no rows of data")
    if converter.empty_rows:
        request.note(f"Skipped {count(converter.empty_rows, 'row')} of {origin} with no values.")
    return {"files": origin.files, "names": first.names, "columns": [*map(vars, columns)]}


def _places(wanted: list[int], table: SourceTable, first: SourceTable, request: ReadRequest) -> list[int]:
    """Where a shard has these columns of the first."""
    if is_named(table.names) and is_named(first.names):
        if len(table.names) > len(first.names) and not request.like:
            request.note(f"{table.path} has more columns than {first.path}, and only those of both were read.")
        return matched([first.names[place] for place in wanted], table.names, str(table.path), str(first.path))
    if len(table.names) != len(first.names):
        raise HandgradError(f"{table.path} has {len(table.names):,} columns, and {first.path} has {len(first.names):,}")
    return wanted


def _columns(table: SourceTable, request: ReadRequest, part: Part, target_role: Role | None) -> list[Column]:
    """Each has the role that it is first read in. The targets come last."""
    names, file, like, order = table.names, str(table.path), request.like, request.source.date_order
    carried = {*map(name_key, request.carried)}
    keys = [place for place, name in enumerate(names) if carried and name_key(name) in carried]
    given: dict[int, Role] = dict.fromkeys(named_keys(names), "key")
    given |= {keys[0]: "key"} if len(keys) == 1 and table.holds_numbers[keys[0]] else {}
    given |= table.types if isinstance(table, ArrowTable) else {}
    if part == "targets":
        choice = choosing.choose_labels(names, file, request, [*keys, *named_keys(names), *table.unlikely])
    else:
        choice = choosing.choose(names, file, request, part == "both", table.unlikely)
    columns = {}
    if like:
        for p, feature in zip(choice.features, like.features, strict=False):
            columns[p] = Column(names[p], feature.role, p, True, feature.origin, order or feature.order)
    elif part != "targets":
        given |= (asked := choosing.given_roles(names, file, request.source))
        for p in sorted({*choice.features, *asked} - {*choice.targets}):
            role = given.get(p, "number" if table.holds_numbers[p] else "category")
            columns[p] = Column(names[p], role, p, p in given, order=order)
    for p in sorted({*keys} - {*choice.targets}):
        columns.setdefault(p, Column(names[p], "key", p)).is_carried = True
    if like or len(choice.targets) > 1:
        target_role = "category" if like and like.classes and len(choice.targets) == 1 else "number"
    for k, p in enumerate(choice.targets):
        role = target_role or given.get(p, "unused")
        origin = (like.target_origins[k:] or [0.0])[0] if like else None
        is_given = role in ("number", "category")
        columns[p] = Column(names[p], role if is_given else "category", p, is_given, origin, is_target=True)
    return [*columns.values()]


def _ends_in_totals(x: np.ndarray, columns: list[Column]) -> bool:
    """Whether the last row has the sums of the others in most columns, as a spreadsheet's may."""
    numbers = [column.place for column in columns if column.role == "number" and not column.origin][:16]
    if not numbers or len(x) not in _SHEET_ROWS:
        return False
    last, start = x[-1, numbers], np.abs(np.nan_to_num(x[:-1][:100, numbers]))
    large = (np.abs(last) > start.max(axis=0)) & (np.count_nonzero(start, axis=0) > 3)
    if (needed := max(2, np.isfinite(last).sum() / 2)) > large.sum():
        return False
    sums = sum(np.nansum(block[:, numbers], axis=0, dtype=np.float64) for _, block in blocks(x[:-1]))
    return bool((large & np.isclose(last, sums, rtol=1e-4, atol=0)).sum() >= needed)
