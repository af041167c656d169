"""Makes samples and targets of CSV files, Parquet files and DataFrames, through the cache."""

import tempfile
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from handgrad.errors import HandgradError
from handgrad.system.words import count
from handgrad.training.data.batches import SourceTable
from handgrad.training.data.cache import CacheEntry, cached
from handgrad.training.data.cells import cleaned, is_missing, is_numberlike, name_key, number_in
from handgrad.training.data.choosing import (
    TARGET_NAMES,
    choose,
    choose_labels,
    given_roles,
    is_named,
    matched,
    named_keys,
)
from handgrad.training.data.converting import Converter, role_of
from handgrad.training.data.dataset import Origin, Samples, Targets, column_words
from handgrad.training.data.files import format_of
from handgrad.training.data.limits import MOST_NAME_LETTERS, MOST_VALUES
from handgrad.training.data.parquet import ArrowTable, FrameTable, ParquetTable
from handgrad.training.data.schema import Column, Role
from handgrad.training.data.source import ReadRequest
from handgrad.training.data.text import TextTable

_TOO_VARIED = f"it has over {MOST_VALUES:,} different values, or one of over {MOST_NAME_LETTERS:,} letters"


def open_table(item: Any, request: ReadRequest) -> SourceTable:
    if not isinstance(item, Path):
        return FrameTable(item, request.source.decimal)
    return ParquetTable(item, request.source.decimal) if format_of(item) == "parquet" else TextTable(item, request)


def table_samples(items: Sequence[Any], request: ReadRequest, part: str, target_role: Role | None = None) -> Samples:
    """`part` is what the files hold: "features", "targets" or "both"."""
    facts, files = _converted(items, request, part, target_role)
    origin = Origin(facts["files"])
    x, y = (files[file].view(np.float32).reshape(len(origin), -1) for file in "xy")
    stored, wanted = ([Column(**column) for column in facts[which]] for which in ("stored", "targets"))
    samples = Samples(
        [x], stored, facts["columns"], origin, None, keys=pa.ipc.open_stream(files["keys"].data).read_all()
    )
    if not wanted:
        return samples
    first, numbers = wanted[0], facts["numbers"]
    targets = Targets([y], [column.name for column in wanted], origin, origins=[c.origin or 0.0 for c in wanted])
    if first.role == "category":
        if None in numbers and (request.task == "values" or (request.task is None and facts["is_numeric"])):
            return table_samples(items, request, part, "number")  # this names the line of the bad cell
        are_numbers = facts["is_numeric"] or request.task == "values"
        targets = replace(
            targets, spellings=first.values, numbers=numbers if are_numbers and None not in numbers else None
        )
    return replace(samples, targets=targets)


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
        return _convert(items, replace(request, note=notes.append), entry, *how) | {"notes": notes}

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


def _convert(
    items: Sequence[Any], request: ReadRequest, entry: CacheEntry, part: str, target_role: Role | None
) -> dict[str, Any]:
    tables = [open_table(item, request if k < 3 else replace(request, note=len)) for k, item in enumerate(items)]
    first = tables[0]
    columns, targets = _columns(first, request, part, target_role)
    carried = {*map(name_key, request.carried)}
    keys = [k for k, place in enumerate(columns) if name_key(first.names[place]) in carried]
    everything = columns | targets
    converter = Converter([*everything.values()], len(targets), keys, request.source, entry)
    read = {
        place: column for k, (place, column) in enumerate(everything.items()) if column.role != "unused" or k in keys
    }
    entry.require(4 * first.rows * len(read))
    places = [dict(zip(read, _places([*read], table, first, request), strict=True)) for table in tables]
    is_paired = request.wants_targets and part != "both" and not keys  # by position, so every row counts
    rows = converter.run(
        [(t, [own.get(p, -1) for p in everything]) for t, own in zip(tables, places, strict=True)], not is_paired
    )
    origin = Origin([(str(table.path), length) for table, length in zip(tables, rows, strict=True)])
    if not len(origin):
        raise HandgradError(f"{origin} has no rows of data")
    for table, end, length in zip(tables, accumulate(rows), rows, strict=True):
        if request.needs_targets and converter.ends_in_totals(end - length, length):
            raise HandgradError(
                f"{table.path}, row {length}, the last, holds the totals of the rows above it; delete it"
            )
    if converter.empty_rows:
        request.note(f"Skipped {count(converter.empty_rows, 'row')} of {origin} with no values.")
    for k, column in enumerate(everything.values()):
        column.missing = int(converter.gaps[column.place]) if column.role in ("number", "date", "category") else 0
        if found := converter.categories.get(k):
            if found.is_full and (column.is_given or k >= len(columns)):
                raise HandgradError(
                    f"{origin}, {column_words(column.name)}, cannot be categories or classes: {_TOO_VARIED}"
                )
            column.role, column.remark, column.values = (
                ("unused", _TOO_VARIED, []) if found.is_full else ("category", "", [*found.counts])
            )
            column.missing += sum(n for text, n in found.counts.items() if is_missing(text, request.source.missing))
        if column.missing == len(origin) and column.role != "unused" and not request.like and k < len(columns):
            column.role, column.remark = "unused", "it is empty"
    labels = found.counts if targets and (found := converter.categories.get(len(columns))) else {}
    return {
        "files": origin.files,
        "columns": first.names,
        "stored": [vars(column) for column in columns.values()],
        "targets": [vars(column) for column in targets.values()],
        "numbers": [number_in(cleaned(text), first.decimal) for text in labels],
        "is_numeric": bool(labels) and not converter.columns[-1].is_given and role_of(labels, None) == "number",
    }


def _places(wanted: list[int], table: SourceTable, first: SourceTable, request: ReadRequest) -> list[int]:
    """Where a shard has these columns of the first."""
    by_name = is_named(table.names) and is_named(first.names)
    if len(table.names) != len(first.names) and not by_name:
        raise HandgradError(f"{table.path} has {len(table.names):,} columns, and {first.path} has {len(first.names):,}")
    if len(table.names) > len(first.names) and not request.like:
        request.note(f"{table.path} has more columns than {first.path}, and only those of both were read.")
    return (
        matched([first.names[p] for p in wanted], table.names, str(table.path), str(first.path)) if by_name else wanted
    )


def _columns(
    table: SourceTable, request: ReadRequest, part: str, target_role: Role | None
) -> tuple[dict[int, Column], dict[int, Column]]:
    """The targets come second. Each is under its place in the table, with the role that it is first read in."""
    names, file, like, order = table.names, str(table.path), request.like, request.source.date_order
    types = table.types if isinstance(table, ArrowTable) else {}
    joined = {*map(name_key, request.carried)}
    keys = [place for place, name in enumerate(names) if name_key(name) in joined]
    given = {} if like or part == "targets" else given_roles(names, file, request.source)
    if part == "targets":
        choice = choose_labels(names, file, request, [*keys, *named_keys(names), *table.unlikely])
    else:
        choice = choose(names, file, request, part == "both", table.unlikely)
    columns: dict[int, Column] = {}
    if like:
        for place, feature in zip(choice.features, like.features, strict=False):
            columns[place] = Column(names[place], feature.role, 0, True, "", feature.origin, order or feature.order)
    elif part != "targets":
        named = {*named_keys(names), *(keys if len(keys) == 1 and table.holds_numbers[keys[0]] else ())}
        for place in sorted({*choice.features, *given} - {*choice.targets}):
            role = given.get(place) or types.get(names[place]) or ("key" if place in named else None)
            remark = "as you asked" if given.get(place) == "unused" else "it names the rows" if role == "key" else ""
            guess: Role = "number" if table.holds_numbers[place] else "category"
            columns[place] = Column(names[place], role or guess, 0, role is not None, remark, order=order)
    columns |= {place: Column(names[place], "key") for place in keys if place not in (*columns, *choice.targets)}
    targets = {}
    for k, place in enumerate(choice.targets):
        role = target_role or given.get(place) or ("category" if types.get(names[place]) == "category" else None)
        if like or len(choice.targets) > 1:
            role = "category" if like and like.classes and len(choice.targets) == 1 else "number"
        origin = (like.target_origins[k:] or [0.0])[0] if like else None
        targets[place] = Column(
            names[place], "number" if role == "number" else "category", 0, role is not None, origin=origin
        )
    return columns, targets
