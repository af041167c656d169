"""Reads a source of any format into a data set."""

from collections.abc import Sequence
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
from handgrad.training.data.rows import Rows
from handgrad.training.data.schema import Feature, Schema
from handgrad.training.data.source import DataSource, ReadRequest, Task
from handgrad.training.data.targets import as_classes, as_values


def read(source: DataSource, task: Task, note: Note, like: Schema | None = None, needs_targets: bool = True) -> Dataset:
    """`note` gets a sentence on each thing that was done to the data.

    With `like`, the columns, categories and classes are those of an earlier data set. Without `needs_targets`,
    `y` is None and no row is dropped.
    """
    request = ReadRequest(source, task, note, like, needs_targets)
    parts = find(request)
    dataset, others = _dataset(parts.pop("training"), request), {}
    for name, part in parts.items():
        try:
            others[name] = _dataset(part, replace(request, like=dataset.schema))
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


def _tables(items: Sequence[Item]) -> list[Path]:
    """All of the items, or none. Shards of different kinds are refused."""
    kinds = {format_of(item): item for item in items if isinstance(item, Path)}
    if len(kinds) > 1 and set(kinds) != {"text", "parquet"}:
        (kind, file), (other_kind, other), *_ = kinds.items()
        raise HandgradError(f"shards must be of one format, but {file} is {kind} and {other} is {other_kind}")
    return [item for item in items if isinstance(item, Path)] if kinds.keys() & {"text", "parquet"} else []


def _samples(split: SplitItems, request: ReadRequest) -> Samples:
    if split.target_is_key:
        request = replace(request, source=replace(request.source, target=None))
    holds_targets = request.wants_targets and not split.labels
    if tables := _tables(split.data):
        from handgrad.training.data.tables import table_samples  # here, since it imports PyArrow

        samples = table_samples(tables, request, holds_targets)
        request = replace(request, source=replace(request.source, header=None))  # that was said of the features
    else:
        samples = array_samples(split.data, request, holds_targets)
    if not (split.labels and request.wants_targets):
        return samples
    if tables := _tables(split.labels):
        from handgrad.training.data.tables import table_targets

        targets = table_targets(tables, request, samples)
    else:
        targets = array_targets(split.labels, request)
    pairs = [(str(samples.origin), len(samples.origin), str(targets.origin), len(targets.origin))]
    if len(split.data) == len(split.labels):
        pairs = [(*data, *labels) for data, labels in zip(samples.origin.files, targets.origin.files, strict=True)]
    for data_name, rows, labels_name, labels in pairs:
        if rows != labels:
            raise HandgradError(f"{data_name} has {count(rows, 'row')}, but {labels_name} has {count(labels, 'label')}")
    both = {name_key(name) for name in targets.names} & {name_key(feature.name) for feature in samples.features}
    if not request.like and is_named(targets.names) and (shared := sorted(n for n in both if not n.isdigit())):
        request.note(f"{listed(shared)} is the name of a target and of a feature too; if they are one, give --ignore.")
    return replace(samples, targets=targets)


def _dataset(split: SplitItems, request: ReadRequest) -> Dataset:
    samples = _samples(split, request)
    y, kept, classes = None, None, None
    if targets := samples.targets:
        encoded = (as_classes if request.task == "labels" else as_values)(targets, request)
        if not encoded.present.any():
            raise HandgradError(f"{targets.origin} has no row with a target")
        if not encoded.present.all():
            kept = np.flatnonzero(encoded.present)
            request.note(
                f"Dropped {count(len(encoded.present) - len(kept), 'row')} of {samples.origin} with no target."
            )
        classes = encoded.classes
        y = Rows(encoded.parts, kept=kept, dtype=np.float32 if classes is None else np.int32)
    x = Rows(samples.parts, samples.layout, kept)
    schema = request.like or Schema(samples.features, classes, targets.names if targets else [], samples.columns)
    known_by = fingerprint(request.source, split, x, y) if request.needs_targets else ""
    return Dataset(x, y, schema, known_by, None, samples.origin, samples.is_scanned, paths=paths_of(split.data))
