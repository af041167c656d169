"""Makes samples and targets of arrays: in memory, or in npy, npz, IDX and CIFAR files."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from handgrad.errors import HandgradError
from handgrad.system.words import Note, count
from handgrad.training.data.binary import Member, map_array, npz_keys, require_shape
from handgrad.training.data.cells import listed
from handgrad.training.data.choosing import choose, columns_in, given_roles, numbered
from handgrad.training.data.cifar import map_cifar
from handgrad.training.data.dataset import Origin, Samples, Targets
from handgrad.training.data.files import format_of
from handgrad.training.data.finding import Item
from handgrad.training.data.rows import origins_of
from handgrad.training.data.schema import Column
from handgrad.training.data.source import ReadRequest


def array_samples(items: Sequence[Item], request: ReadRequest, holds_targets: bool) -> Samples:
    targets = None
    if isinstance(items[0], Path) and format_of(items[0]) == "cifar":
        pixels, labels = zip(*(map_cifar(item, request) for item in items if isinstance(item, Path)), strict=True)
        parts, origin = list(pixels), Origin([file for each in labels for file in each.origin.files])
        if len({each.names[0] for each in labels}) > 1:
            raise HandgradError(f"{origin} mix CIFAR-10 with CIFAR-100")
        if holds_targets:
            targets = replace(labels[0], parts=[each.parts[0] for each in labels], origin=origin)
        request, holds_targets = replace(request, source=replace(request.source, target=None)), False
    else:
        parts, origin = _matrices(items, request.note, "biuf")
    names, like = numbered(parts[0].shape[1]), request.like
    if holds_targets and request.source.target is None and not (like and len(like.features) < len(names)):
        raise HandgradError(f"{origin} has no labels; give them with --labels, or their column's number with --target")
    roles = [f.role for f in like.features] if like else given_roles(names, str(origin), request.source).values()
    if others := sorted({*roles} - {"number", "unused"}):
        raise HandgradError(f"{origin} is an array of numbers, and only a table can have a {others[0]} column")
    choice = choose(names, str(origin), request, holds_targets)
    if choice.targets:
        columns = [_columns(part, choice.targets) for part in parts]
        targets = Targets(columns, [names[place] for place in choice.targets], origin)
    origins = np.zeros(len(names))
    if like:
        origins[choice.features] = like.origins
    elif not np.can_cast(parts[0].dtype, np.float32):
        origins = np.nan_to_num(origins_of(parts[0]))
    stored = [Column(names[p], "number", p, True, float(origins[p]), place=p) for p in choice.features]
    return Samples(parts, stored, names, origin, targets, origins if origins.any() else None)


def array_targets(items: Sequence[Item], request: ReadRequest) -> Targets:
    parts, origin = _matrices(items, request.note, "biufUSOT")
    names = numbered(parts[0].shape[1])
    if chosen := columns_in(request.source.target, "--target", names, str(origin)):
        parts = [_columns(part, chosen) for part in parts]
    return Targets(parts, target_names(parts[0].shape[1]), origin)


def target_names(width: int) -> list[str]:
    return ["target"] if width == 1 else [f"target {k + 1}" for k in range(width)]


def _columns(part: np.ndarray, places: list[int]) -> np.ndarray:
    """A view, if they are neighbours."""
    is_run = places == list(range(places[0], places[-1] + 1))
    return part[:, places[0] : places[-1] + 1] if is_run else part[:, places]


def _matrices(items: Sequence[Item], note: Note, kinds: str) -> tuple[list[np.ndarray], Origin]:
    parts: list[np.ndarray] = []
    files: list[tuple[str, int]] = []
    for item in items:
        name, array = _array(item, note)
        require_shape(array.shape, name)
        if array.dtype.kind not in kinds:
            raise HandgradError(
                f"{name} holds {array.dtype.name}, not real numbers; save a table with text or named columns as CSV"
            )
        parts.append(array.reshape(len(array), -1))
        files.append((name, len(array)))
        if (width := parts[-1].shape[1]) != parts[0].shape[1]:
            raise HandgradError(f"{name} has {count(width, 'column')}, and {files[0][0]} has {parts[0].shape[1]:,}")
    return parts, Origin(files)


def _array(item: Item, note: Note) -> tuple[str, np.ndarray]:
    if isinstance(item, np.ma.MaskedArray):
        raise HandgradError("the array is masked, and its mask would be lost; pass array.filled(numpy.nan)")
    if isinstance(item, np.ndarray):
        return "the array", np.asarray(item)
    if isinstance(item, Member) or format_of(item) != "npz":
        return str(item), map_array(item, note)
    if len(keys := npz_keys(item)) > 1:
        raise HandgradError(f"{item} holds {listed(keys)}; choose the labels with --target")
    return _array(Member(item, keys[0]), note)
