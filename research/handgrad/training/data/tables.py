"""Makes samples and targets of CSV and Parquet files, through the cache."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np

from handgrad.errors import HandgradError
from handgrad.system.words import count
from handgrad.training.data.arrays import missing_words
from handgrad.training.data.batches import SourceTable
from handgrad.training.data.cache import CacheEntry, cached
from handgrad.training.data.categories import in_order, places_among
from handgrad.training.data.cells import is_numberlike, listed, shortened
from handgrad.training.data.choosing import TARGET_NAMES, Choice, choose, choose_labels, columns_in, is_named, matched
from handgrad.training.data.converting import Column, Converter
from handgrad.training.data.dataset import Origin, Samples, Targets, column_words
from handgrad.training.data.files import format_of
from handgrad.training.data.limits import MOST_WIDTH
from handgrad.training.data.parquet import ParquetTable
from handgrad.training.data.rows import Layout, OneHot, blocks, runs
from handgrad.training.data.schema import Feature
from handgrad.training.data.source import ReadRequest
from handgrad.training.data.text import TextTable


def table_samples(paths: list[Path], request: ReadRequest, holds_targets: bool) -> Samples:
    facts, x, targets = _through_cache(paths, request, "samples with targets" if holds_targets else "samples")
    features, moves, one_hots, width = [], [], [], 0
    for k, (stored, name, spellings) in enumerate(facts["features"]):
        feature = request.like.features[k] if request.like else Feature(name, spellings and in_order(spellings))
        if feature.categories is None:
            moves.append((stored, width))
        else:
            places = places_among(spellings, feature.categories)
            one_hots.append(OneHot(stored, np.where(places < 0, -1, places + width)))
        features.append(feature)
        width += feature.width
    if width > MOST_WIDTH:
        raise HandgradError(f"{targets.origin} has {width:,} features when encoded, and the limit is {MOST_WIDTH:,}")
    layout = Layout(width, runs(moves), one_hots)
    return Samples([x], layout, features, facts["columns"], targets.origin, targets if holds_targets else None)


def table_targets(paths: list[Path], request: ReadRequest, samples: Samples) -> Targets:
    """Of files with nothing else. That they must have a row for each sample settles whether they have a header."""

    def again(header: bool) -> Targets:
        return _through_cache(paths, replace(request, source=replace(request.source, header=header)), "targets")[2]

    notes: list[str] = []
    rows = len(samples.origin)
    targets = _through_cache(paths, replace(request, note=notes.append), "targets")[2]
    if len(targets.origin) == rows - 1 and is_named(targets.names) and targets.spellings and request.task == "labels":
        is_word = targets.names[0].casefold() not in TARGET_NAMES and not all(map(is_numberlike, targets.spellings))
        if is_word:
            return again(header=False)
    is_by_pandas = "0" in samples.columns[:2] and is_named(samples.columns)  # it calls an unnamed series 0 as well
    if is_by_pandas and len(targets.origin) == rows + len(paths) and (headed := again(header=True)).names == ["0"]:
        return headed
    for sentence in notes:
        request.note(sentence)
    return targets


def _through_cache(paths: list[Path], request: ReadRequest, role: str) -> tuple[dict[str, Any], np.ndarray, Targets]:
    def convert(entry: CacheEntry) -> dict[str, Any]:
        notes: list[str] = []
        return _convert(paths, replace(request, note=notes.append), role, entry) | {"notes": notes}

    flags = {flag: value for flag, value in vars(request.source).items() if flag not in ("data", "labels")}
    options = [flags, request.task, request.needs_targets, request.like, role]
    facts, files = cached(paths, str(Origin([(str(path), 0) for path in paths])), options, convert, request.note)
    for sentence in facts["notes"]:
        request.note(sentence)
    origin = Origin(list(zip(map(str, paths), facts["rows"], strict=True)))
    x, y = (files[file].view(np.float32).reshape(len(origin), -1) for file in "xy")
    return facts, x, Targets([y], facts["targets"], origin, facts["labels"], guessed=facts["guessed"])


def _tables(paths: list[Path], request: ReadRequest) -> Iterator[SourceTable]:
    for number, path in enumerate(paths):
        quiet = replace(request, note=lambda _: None) if number >= 3 else request
        yield ParquetTable(path, request.source.decimal) if format_of(path) == "parquet" else TextTable(path, quiet)


def _convert(paths: list[Path], request: ReadRequest, role: str, entry: CacheEntry) -> dict[str, Any]:
    tables = _tables(paths, request)
    first = next(tables)
    if role == "targets":
        choice = choose_labels(first.names, str(first.path), request)
    else:
        choice = choose(first.names, str(first.path), request, role != "samples", first.unlikely)
    places = [*choice.features, *choice.targets]
    stands_alone = role == "samples with targets" or request.task == "input"
    converter = Converter(
        _columns(first, choice, request), len(choice.features), entry, stands_alone and request.needs_targets
    )
    entry.require(4 * first.rows * len(places))
    rows = [converter.add(first, places)]
    for table in tables:
        if len(table.names) != len(first.names) and not (is_named(table.names) and is_named(first.names)):
            raise HandgradError(
                f"{table.path} has {len(table.names):,} columns, and {first.path} has {len(first.names):,}"
            )
        own = table.names if is_named(table.names) and is_named(first.names) else first.names
        if len(own) > len(first.names) and not request.like:
            request.note(f"{table.path} has more columns than {first.path}, and only those of both were read.")
        rows.append(
            converter.add(table, matched([first.names[p] for p in places], own, str(table.path), str(first.path)))
        )
    origin = Origin(list(zip(map(str, paths), rows, strict=True)))
    if not len(origin):
        raise HandgradError(f"{origin} has no rows of data")
    for path, end, length in zip(paths, accumulate(rows), rows, strict=True):
        if request.needs_targets and converter.ends_in_totals(end - length, length):
            raise HandgradError(f"{path}, row {length}, the last, holds the totals of the rows above it; delete it")
    targets = converter.columns[converter.features :]
    return {
        "rows": rows,
        "columns": first.names,
        "features": _features(converter, origin, request),
        "targets": [column.name for column in targets],
        "labels": targets[0].categories.names if targets and targets[0].is_label else None,
        "guessed": choice.guessed,
    }


def _columns(table: SourceTable, choice: Choice, request: ReadRequest) -> list[Column]:
    if request.like:
        kinds = {p: f.categories is None for p, f in zip(choice.features, request.like.features, strict=False)}
    else:
        listed_ones = request.source.categorical if choice.features else None
        kinds = dict.fromkeys(columns_in(listed_ones, "--categorical", table.names, str(table.path)), False)
    is_label = request.task == "labels" and len(choice.targets) == 1
    return [
        *(Column(table.names[p], kinds.get(p, table.holds_numbers[p]), is_settled=p in kinds) for p in choice.features),
        *(Column(table.names[p], not is_label, is_label) for p in choice.targets),
    ]


def _features(converter: Converter, origin: Origin, request: ReadRequest) -> list[tuple[int, str, list[str] | None]]:
    """Of those that are of use: the place in the cache, the name, and what the codes stand for. Notes the rest."""
    note, like = request.note, request.like
    features: list[tuple[int, str, list[str] | None]] = []
    if converter.empty_rows:
        note(f"Skipped {count(converter.empty_rows, 'row')} of {origin} with no values.")
    for k, column in enumerate(converter.columns):
        words, names = column_words(column.name), column.categories.names
        for spelling, name, times in [] if column.is_free_text else column.categories.respelt()[:3]:
            note(f"In {words}, read {shortened(spelling)} as {shortened(name)} in {count(times, 'row')}.")
        if not (like or column.is_free_text) and (alike := column.categories.kept_apart()):
            note(f"In {words}, kept {listed(alike)} apart, since letter case matters in so short a name.")
        if column.is_label and column.name in names and not column.name.isdigit():
            note(f"One class has the name of its {words}. Is the header repeated, or is it data (--no-header)?")
        if k >= converter.features:
            continue
        if word := column.stray_word():
            raise HandgradError(
                f"{origin}, {words}, is mostly numbers, but begins with {shortened(word)}; "
                "correct it, or give --ignore or --categorical for this column"
            )
        if not like and (column.identifies_rows or not converter.has_values[k]):
            reason = "its text is long or hardly repeats" if column.identifies_rows else "it is empty"
            note(f"Left out {words}: {reason}.")
            continue
        features.append((k, column.name, None if column.holds_numbers else names))
        if like and len(unseen := np.flatnonzero(places_among(names, like.features[k].categories or [])[:-1] < 0)):
            rows = count(int(np.sum(np.array(column.categories.counts)[unseen])), "row")
            note(f"In {rows}, {words} has {listed([names[u] for u in unseen])}, unseen in training and so all zeros.")
        elif names and not like:
            note(f"Encoded {words} as one-hot over {listed(in_order(names))}.")
    if converter.features and not features:
        raise HandgradError(f"{origin} has no column to learn from: each is empty, or text that hardly ever repeats")
    if converter.has_gaps and features:
        x = converter.stored(len(origin))
        used = np.array([feature[0] for feature in features])
        if incomplete := sum(int(np.isnan(block)[:, used].any(axis=1).sum()) for _, block in blocks(x)):
            note(missing_words(incomplete, origin))
    return features
