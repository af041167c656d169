"""Reads a source of any format into a data set."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import numpy as np

from handgrad.errors import HandgradError
from handgrad.system.words import Note, count
from handgrad.training.data.arrays import array_samples, target_names
from handgrad.training.data.dataset import Dataset, Feature, Origin, Samples, Schema
from handgrad.training.data.files import format_of
from handgrad.training.data.finding import Item, SplitItems, find, paths_of
from handgrad.training.data.hashes import fingerprint
from handgrad.training.data.roles import IsTraining, layout_of, schema_of, schema_table
from handgrad.training.data.rows import Rows
from handgrad.training.data.source import DataSource, Part, ReadRequest, Task, UnlabelledError, is_frame, numbered
from handgrad.training.data.targets import encoded

Training = Callable[..., IsTraining]  # (rows, has_test): tells the training rows among so many


def read(
    source: DataSource,
    task: Task | None,
    note: Note,
    like: Schema | None = None,
    needs_targets: bool = True,
    training: Training | None = None,
    outputs: int | None = None,
    resumed: Schema | None = None,
) -> Dataset:
    """`note` gets a sentence on each thing that was done to the data.

    With `like`, the columns, categories and classes are those of an earlier data set. Without `needs_targets`,
    `y` is None and no row is dropped. `resumed` is the schema that a run of format 1 made of this very source.
    """
    request = ReadRequest(source, task, cache(note), like, needs_targets, outputs)  # a sentence is said only once
    parts = find(request)
    found: dict[str, Dataset] = {}
    while names := [name for name in ("training", "validation", "test") if name in parts and name not in found]:
        schema = found["training"].schema if found else like or resumed
        split = partial(training, has_test="test" in parts) if training and "validation" not in parts else None
        try:
            found[names[0]] = _dataset(parts[names[0]], replace(request, like=schema), split, not resumed)
        except UnlabelledError:
            if not found:
                raise
            note(f"Left out the {names[0]} part of {source.data}, which has no labels.")
            del parts[names[0]]
            found.clear()  # without that part, other rows may be for training
    for summary in filter(None, (part.summary for part in found.values())):
        note(summary)
    return replace(found["training"], validation=found.get("validation"), test=found.get("test"))


def synthetic(x: np.ndarray, y: np.ndarray | None, classes: int | None) -> Dataset:
    """Made by a network, so there is nothing to check, and a class need not occur."""
    rows, columns = Rows([x]), numbered(x.shape[1])
    targets = None if y is None else Rows([y.reshape(len(y), -1)], dtype=np.int32 if classes else np.float32)
    names = target_names(targets.width) if targets else []
    schema = Schema([*map(Feature, columns)], [*map(str, range(classes))] if classes else None, names, columns)
    return Dataset(rows, targets, schema, "synthetic", Origin([("the synthetic data", len(x))]))


def _format(item: Item) -> str:
    return format_of(item) if isinstance(item, Path) else "frame" if is_frame(item) else "array"


def _are_tables(items: Sequence[Item]) -> bool:
    """Shards of different kinds are refused."""
    kinds = {_format(item): item for item in items}
    if len(kinds) > 1 and {*kinds} not in ({"text", "parquet"}, {"npy", "array"}):
        (kind, file), (other_kind, other), *_ = kinds.items()
        raise HandgradError(f"shards must be of one format, but {file} is {kind} and {other} is {other_kind}")
    return bool(kinds.keys() & {"text", "parquet", "frame"})


def _read(items: Sequence[Item], request: ReadRequest, part: Part) -> Samples:
    if not _are_tables(items):
        return array_samples(items, request, part)
    from handgrad.training.data.tables import table_samples  # here, since it imports PyArrow

    return table_samples(items, request, part)


def _samples(split: SplitItems, request: ReadRequest, joins: bool) -> Samples:
    data, labels, asked = split.data, split.labels, request
    request = request.with_options(target=None) if split.target_is_key else request
    if not (labels and request.wants_targets):
        return _read(data, request, "both" if request.wants_targets else "features")
    if has_table := _are_tables(labels):
        from handgrad.training.data import tables  # here, since it imports PyArrow

        if is_frame(data[0]) and is_frame(labels[0]):
            data, labels = ([item] for item in tables.with_named_indexes(data[0], labels[0]))
        if joins and _are_tables(data):
            request = replace(request, carried=tables.shared_key(data[0], labels[0], request))
    samples = _read(data, request, "features")
    request = request.with_options(header=None) if _are_tables(data) else request  # that was said of the features
    targets = tables.table_labels(labels, request, samples) if has_table else _read(labels, request, "targets").targets
    if targets is None:  # two ids of different names have turned out not to be one
        return _samples(split, asked, joins=False)
    _require_pairs(samples.origin, targets.origin)
    return replace(samples, targets=targets)


def _require_pairs(ours: Origin, theirs: Origin) -> None:
    """Each row must have a label. As many files of labels as of features are paired file by file."""
    whole = [((str(ours), len(ours)), (str(theirs), len(theirs)))]
    pairs = zip(ours.files, theirs.files, strict=True) if len(ours.files) == len(theirs.files) else whole
    for (data, rows), (labels, length) in pairs:
        if rows != length:
            raise HandgradError(f"{data} has {count(rows, 'row')}, but {labels} has {count(length, 'label')}")


def _dataset(split: SplitItems, request: ReadRequest, training: Training | None, joins: bool) -> Dataset:
    if like := request.like:
        task: Task = "input" if request.task == "input" else "labels" if like.classes else "values"
        request = replace(request, task=task, carried=[] if request.needs_targets else like.keys)
    samples = _samples(split, request, joins)
    y, classes = encoded(samples.targets, request) if samples.targets else (None, None)
    stored = Rows(samples.parts, kept=None if y is None else y.kept)
    if not stored:
        raise UnlabelledError(f"{samples.origin} has no row with a target")
    is_training = training and training(len(stored))
    blocks = (block[is_training(rows)] if is_training else block for rows, block in stored.blocks())
    schema = like or schema_of(samples, classes, blocks, request.source)
    x = Rows(samples.parts, layout_of(samples, schema.features, request), stored.kept, origins=samples.offsets)
    known_by = fingerprint(request.source, split, x, y) if request.needs_targets else ""
    summary = schema_table(samples, schema, len(samples.origin) - len(x), not like)
    paths, formats = paths_of(split.data), {*map(_format, (*split.data, *split.labels))}
    return Dataset(x, y, schema, known_by, samples.origin, not samples.offsets, paths, formats, samples.keys, summary)
