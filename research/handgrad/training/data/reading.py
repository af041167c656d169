"""Reads a source of any format into a data set."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from handgrad.errors import HandgradError
from handgrad.system.words import Note, count
from handgrad.training.data.arrays import array_samples, array_targets, target_names
from handgrad.training.data.cells import listed, name_key
from handgrad.training.data.choosing import UnlabelledError, is_named, numbered
from handgrad.training.data.dataset import Dataset, Origin, Samples
from handgrad.training.data.files import format_of
from handgrad.training.data.finding import Item, SplitItems, find, paths_of
from handgrad.training.data.fingerprint import fingerprint
from handgrad.training.data.roles import IsTraining, features_of, layout_of
from handgrad.training.data.rows import Rows
from handgrad.training.data.schema import Feature, Schema
from handgrad.training.data.source import DataSource, ReadRequest, Task, is_frame
from handgrad.training.data.summary import differences, schema_table
from handgrad.training.data.targets import encoded

Training = Callable[[int], IsTraining]  # tells the training rows among so many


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
    request, others = ReadRequest(source, task, note, like, needs_targets, outputs), {}
    parts = find(request)
    training = None if "validation" in parts else training
    dataset = _dataset(parts.pop("training"), replace(request, like=like or resumed), training, not resumed)
    for name, part in parts.items():
        try:
            others[name] = _dataset(part, replace(request, like=dataset.schema), None, not resumed)
        except UnlabelledError:
            note(f"Left out the {name} part of {source.data}, which has no labels.")
    return replace(dataset, validation=others.get("validation"), test=others.get("test"))


def synthetic(x: np.ndarray, y: np.ndarray | None, classes: int | None) -> Dataset:
    """Made by a network, so there is nothing to check, and a class need not occur."""
    rows, columns = Rows([x]), numbered(x.shape[1])
    targets = None if y is None else Rows([y.reshape(len(y), -1)], dtype=np.int32 if classes else np.float32)
    names = target_names(targets.width) if targets else []
    schema = Schema([*map(Feature, columns)], [*map(str, range(classes))] if classes else None, names, columns)
    return Dataset(rows, targets, schema, "synthetic", None, Origin([("the synthetic data", len(x))]))


def _are_tables(items: Sequence[Item]) -> bool:
    """Shards of different kinds are refused."""
    kinds = {format_of(item): item for item in items if isinstance(item, Path)}
    if len(kinds) > 1 and set(kinds) != {"text", "parquet"}:
        (kind, file), (other_kind, other), *_ = kinds.items()
        raise HandgradError(f"shards must be of one format, but {file} is {kind} and {other} is {other_kind}")
    return bool(kinds.keys() & {"text", "parquet"}) or any(map(is_frame, items))


def _samples(split: SplitItems, request: ReadRequest, joins: bool) -> Samples:
    if split.target_is_key:
        request = replace(request, source=replace(request.source, target=None))
    labels = split.labels if request.wants_targets else []
    is_table, has_table = _are_tables(split.data), _are_tables(labels)
    holds_targets = request.wants_targets and not labels
    if is_table or has_table:
        from handgrad.training.data import joining, tables  # here, since they import PyArrow
    if labels and is_frame(labels[0]) and is_frame(split.data[0]):
        data, series = joining.with_named_indexes(split.data[0], labels[0])
        split, labels = replace(split, data=[data]), [series]
    if is_table:
        if has_table and joins:
            request = replace(request, carried=joining.shared_key(split.data[0], labels[0], request))
        samples = tables.table_samples(split.data, request, "both" if holds_targets else "features")
        request = replace(request, source=replace(request.source, header=None))  # that was said of the features
    else:
        samples = array_samples(split.data, request, holds_targets)
    if not labels:
        return samples
    found = tables.table_labels(labels, request, samples) if has_table else None
    if found and request.carried:
        request.note(f"Joined {found.origin} to {samples.origin} by {listed(request.carried)}.")
        return replace(samples, targets=joining.joined(samples, found))
    targets = (found and found.targets) or array_targets(labels, request)
    pairs = [(str(samples.origin), len(samples.origin), str(targets.origin), len(targets.origin))]
    if len(split.data) == len(labels):
        pairs = [(*data, *labels) for data, labels in zip(samples.origin.files, targets.origin.files, strict=True)]
    for data_name, rows, labels_name, length in pairs:
        if rows != length:
            raise HandgradError(f"{data_name} has {count(rows, 'row')}, but {labels_name} has {count(length, 'label')}")
    both = {*map(name_key, targets.names)} & {name_key(c.name) for c in samples.stored if c.role != "unused"}
    if not request.like and is_named(targets.names) and (shared := sorted(n for n in both if not n.isdigit())):
        request.note(f"{listed(shared)} is the name of a target and of a feature too; if they are one, give --ignore.")
    return replace(samples, targets=targets)


def _dataset(split: SplitItems, request: ReadRequest, training: Training | None = None, joins: bool = True) -> Dataset:
    if like := request.like:
        task: Task = "input" if request.task == "input" else "labels" if like.classes else "values"
        request = replace(request, task=task, carried=[] if request.needs_targets else like.keys)
    samples = _samples(split, request, joins)
    targets, y, kept = samples.targets and encoded(samples.targets, request), None, None
    present = targets.present if targets else np.broadcast_to(True, len(samples.origin))
    if not present.any():
        raise HandgradError(f"{samples.origin} has no row with a target")
    remarks = targets.remarks if targets else []
    if not present.all():
        kept = np.flatnonzero(present)
        remarks.append(f"dropped {count(len(present) - len(kept), 'row')} with no target")
    if targets:
        y = Rows(targets.parts, targets.layout, kept, np.float32 if targets.classes is None else np.int32)
    is_kept_training = training(len(present if kept is None else kept)) if training else None

    def is_training(rows: np.ndarray) -> np.ndarray:
        if is_kept_training is None:
            return present[rows]
        return present[rows] & is_kept_training(rows if kept is None else kept.searchsorted(rows) % len(kept))

    if (schema := like) is None:
        features = features_of(samples, is_training, request.source)
        keys = [column.name for column in samples.stored if column.role == "key"]
        of_targets = (targets.classes, samples.targets.names) if targets and samples.targets else (None, [])
        schema = Schema(features, *of_targets, samples.columns, keys, targets.origins if targets else [])
    x = Rows(samples.parts, layout_of(samples, schema.features, request), kept)
    if shown := differences(samples, remarks) if like else schema_table(samples, schema, remarks):
        request.note(shown)
    known_by = fingerprint(request.source, split, x, y) if request.needs_targets else ""
    items, is_table = [*split.data, *split.labels], _are_tables(split.data)
    formats = {*map(format_of, paths_of(items)), *("frame" for item in items if is_frame(item))}
    dataset = Dataset(x, y, schema, known_by, None, samples.origin, is_table)
    return replace(dataset, paths=paths_of(split.data), formats=formats, keys=samples.keys)
