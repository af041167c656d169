"""Reads arrays: in memory, or in npy, npz, IDX and CIFAR files, which are mapped where they lie if they can be."""

import io
import math
import struct
import tokenize
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from handgrad.errors import HandgradError, one_of
from handgrad.system.words import Note, count
from handgrad.training.data.cache import CacheEntry, cached, remembered
from handgrad.training.data.cells import missing_numbers, whole_number_in
from handgrad.training.data.dataset import Column, Origin, Samples
from handgrad.training.data.files import CIFAR_PIXELS, format_of, is_gzipped, naming_faults, opened, whole_lines
from handgrad.training.data.rows import MOST_WIDTH, blocks, origins_of
from handgrad.training.data.source import Part, ReadRequest, Table, columns_of, is_named, numbered

Stream = IO[bytes] | io.BufferedIOBase
_CIFAR_LABELS = ({"label": 10}, {"coarse": 20, "fine": 100})  # the classes of each label byte
CIFAR_NAME_FILES = {"label": "batches.meta.txt", "coarse": "coarse_label_names.txt", "fine": "fine_label_names.txt"}
_IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


class Member(NamedTuple):
    """An array of an npz."""

    path: Path
    name: str

    def __str__(self) -> str:
        return f"{self.path}[{self.name}]"


def _map_array(item: Path | Member, note: Note) -> np.ndarray:
    if isinstance(item, Path) and format_of(item) == "cifar":
        return _map_cifar(item)
    path, name = item.path if isinstance(item, Member) else item, str(item)
    with _stream(item) as (file, extent):
        (shape, is_fortran, dtype), start = _header(file, name), file.tell()
    size = math.prod(shape) * dtype.itemsize

    def pieces() -> Iterator[bytes]:
        with _stream(item) as (file, _):
            file.read(start)
            while file.tell() <= start + size and (piece := file.read(2**22)):
                yield piece

    def converted(step: str, content: Iterable[bytes | np.ndarray]) -> np.ndarray:
        def convert(entry: CacheEntry) -> None:
            entry.require(size)
            for piece in content:
                entry.append("array", piece)

        return cached([path], name, [step, name.removeprefix(str(path))], convert, note)[1]["array"]

    if extent and isinstance(item, Member):  # zipfile checks the CRC when a member is read to its end
        remembered([path], ["CRC", item.name], lambda: sum(map(len, pieces())))
    with naming_faults(path):
        in_place = np.memmap(path, mode="r")[extent[0] + start : sum(extent)] if extent else None
    content = converted("unpack", pieces()) if in_place is None else in_place
    if len(content) != size or min(shape, default=0) < 0:
        fault = "is cut short" if len(content) < size else "has more after its array"
        raise HandgradError(f"{name} {fault}: its shape {shape} takes {size:,} bytes, not {len(content):,}")
    array = np.ndarray(shape, dtype, content.data, order="F" if is_fortran else "C")
    by_rows = (block for _, block in blocks(array, 2**24))
    return array if array.flags.c_contiguous else np.ndarray(shape, dtype, converted("transpose", by_rows).data)


def _map_cifar(path: Path) -> np.ndarray:
    """uint8 [records, bytes]. A record is one label byte, or a coarse and a fine one, and then 3,072 of pixels."""
    content, fault = np.memmap(path, mode="r"), ""
    for kinds in _CIFAR_LABELS:
        if len(content) % (size := len(kinds) + CIFAR_PIXELS) == 0:
            records = content.reshape(-1, size)
            if not len(wrong := np.argwhere(records[:, : len(kinds)] >= np.array([*kinds.values()]))):
                return records
            fault = f"record {wrong[0, 0] + 1} has the label {records[tuple(wrong[0])]}"
    raise HandgradError(f"{path} is damaged, or is not CIFAR: {fault}")


def npz_keys(path: Path) -> list[str]:
    with naming_faults(path), zipfile.ZipFile(path) as archive:
        names = archive.namelist()
    if {"data.npy", "format.npy", "shape.npy"} <= set(names):
        raise HandgradError(f"{path} is a SciPy sparse matrix; save its toarray() with numpy.save")
    if keys := [name.removesuffix(".npy") for name in names if name.endswith(".npy")]:
        return keys
    if "[Content_Types].xml" in names or "mimetype" in names:
        raise HandgradError(f"{path} is a spreadsheet's workbook; save the sheet as CSV")
    if any(name.endswith(".pkl") for name in names):
        raise HandgradError(f"{path} holds a Python pickle, which is never opened; save the arrays with numpy.save")
    raise HandgradError(f"{path} is a zip archive with no NumPy array in it; unpack it first")


@contextmanager
def _stream(item: Path | Member) -> Iterator[tuple[Stream, tuple[int, int] | None]]:
    """With its offset and size in the file, if it is not compressed."""
    if isinstance(item, Path):
        with opened(item) as file:
            yield file, None if is_gzipped(item) else (0, item.stat().st_size)
        return
    with naming_faults(item.path), zipfile.ZipFile(item.path) as archive:
        info = archive.getinfo(f"{item.name}.npy")
        with archive.open(info) as member:
            lengths = np.fromfile(item.path, "<u2", 2, offset=info.header_offset + 26)  # of what follows its 30 bytes
            extent = (info.header_offset + 30 + int(lengths.sum()), info.file_size)
            yield member, extent if info.compress_type == zipfile.ZIP_STORED else None


def _header(file: Stream, name: str) -> tuple[tuple[int, ...], bool, np.dtype]:
    """The shape, whether it is in Fortran order, and the dtype."""
    try:
        magic = file.read(4)
        if magic.startswith(b"\0\0"):
            return struct.unpack(f">{magic[3]}I", file.read(4 * magic[3])), False, np.dtype(_IDX_TYPES[magic[2]])
        major, _ = np.lib.format.read_magic(io.BytesIO(magic + file.read(4)))
        read = np.lib.format.read_array_header_1_0 if major == 1 else np.lib.format.read_array_header_2_0
        header = read(file)
    except (ValueError, TypeError, LookupError, SyntaxError, struct.error, tokenize.TokenError):
        raise HandgradError(f"{name} is damaged or cut short: its header cannot be read") from None
    if header[2].hasobject:
        raise HandgradError(
            f"{name} holds Python objects, and a pickle is never opened; save it with astype('float32') or astype(str)"
        )
    return header


def array_samples(items: Sequence[Any], request: ReadRequest, part: Part) -> Samples:
    parts, origin = _matrices(items, request.note, "biufUSOT" if part == "targets" else "biuf")
    targets, like = None, request.like
    if isinstance(items[0], Path) and format_of(items[0]) == "cifar":
        targets = _cifar_labels(parts, origin, items[0].parent, request) if part == "both" else None
        parts, request, part = [p[:, -CIFAR_PIXELS:] for p in parts], request.with_options(target=None), "features"
    marks = missing_numbers(request.source.missing)
    if marks and part != "targets" and like and is_named([each.name for each in like.features]):  # as in its table
        parts = [np.where(np.logical_or.reduce([array == mark for mark in marks]), np.nan, array) for array in parts]
    names = numbered(parts[0].shape[1])
    if part == "both" and request.source.target is None and not (like and len(like.features) < len(names)):
        raise HandgradError(f"{origin} has no labels; give them with --labels, or their column's number with --target")
    columns, origins = columns_of(Table(str(origin), names, [True] * len(names)), request, part), [0.0] * len(names)
    if not like and parts[0].dtype.kind in "iuf" and not np.can_cast(parts[0].dtype, np.float32):
        origins = np.nan_to_num(origins_of(parts[0][:: 1 + parts[0].size // 2**20])).tolist()
    for column in columns:
        if column.role in ("date", "category") and not column.is_target:
            raise HandgradError(f"{origin} is an array of numbers, and only a table can have a {column.role} column")
        column.place = column.index
        column.origin = origins[column.place] = column.origin or origins[column.place]
    if wanted := [column for column in columns if column.is_target]:
        places = [column.index for column in wanted]
        is_run = places == [*range(places[0], places[-1] + 1)]  # then they are not copied
        chosen = [array[:, places[0] : places[-1] + 1] if is_run else array[:, places] for array in parts]
        for column, name in zip(wanted, target_names(len(wanted)) * (part == "targets"), strict=False):
            column.name = name
        targets = Samples(chosen, wanted, names, origin, [origins[place] for place in places])
    keys = None
    if carried := {c.name: [array[:, c.index].tolist() for array in parts] for c in columns if c.is_carried}:
        import pyarrow as pa  # here, since most arrays have no key

        keys = pa.table({name: pa.chunked_array(values).cast(pa.string()) for name, values in carried.items()})
    return Samples(parts, columns[: len(columns) - len(wanted)], names, origin, origins, targets, keys)


def target_names(width: int) -> list[str]:
    return ["target"] if width == 1 else [f"target {k + 1}" for k in range(width)]


def _cifar_labels(records: list[np.ndarray], origin: Origin, folder: Path, request: ReadRequest) -> Samples:
    kinds, like, names = _CIFAR_LABELS[records[0].shape[1] - CIFAR_PIXELS - 1], request.like, None
    trained_on = like.targets[0] if like and like.targets and like.targets[0] in kinds else None
    kind = one_of("CIFAR --target", (request.source.target or trained_on or [*kinds][-1]).lower(), [*kinds])
    if like and like.classes and trained_on:  # the names must be the run's, whichever files lie here
        names = like.classes if whole_number_in(like.classes[0]) is None else None
    elif (path := folder / CIFAR_NAME_FILES[kind]).exists():
        text = b"".join(block for _, block in whole_lines(path, request.source.encoding, 2**16)).decode()
        names = [line.strip() for line in text.splitlines() if line.strip()]
        if not len(names) == len({*names}) == kinds[kind]:
            raise HandgradError(f"{path} must list {kinds[kind]} different class names, and has {len({*names})}")
    labels = [part[:, [*kinds].index(kind), None] for part in records]
    return Samples(labels, [Column(kind, "category", 0)], [kind], origin, () if names else [0.0], classes=names)


def _matrices(items: Sequence[Any], note: Note, kinds: str) -> tuple[list[np.ndarray], Origin]:
    parts: list[np.ndarray] = []
    files: list[tuple[str, int]] = []
    for item in items:
        if isinstance(item, np.ma.MaskedArray):
            raise HandgradError("the array is masked, and its mask would be lost; pass array.filled(numpy.nan)")
        is_file = not isinstance(item, np.ndarray)
        name, array = (str(item), _map_array(item, note)) if is_file else ("the array", np.asarray(item))
        if not (array.ndim and array.nbytes):
            raise HandgradError(f"{name} has no rows of values: its shape is {array.shape}")
        if (width := array.size // len(array)) > MOST_WIDTH:
            raise HandgradError(f"{name} has {width:,} values in a row, and the limit is {MOST_WIDTH:,}")
        if array.dtype.kind not in kinds:
            raise HandgradError(
                f"{name} holds {array.dtype.name}, not real numbers; save a table with text or named columns as CSV"
            )
        parts.append(array.reshape(len(array), -1))
        files.append((name, len(array)))
        if width != parts[0].shape[1]:
            raise HandgradError(f"{name} has {count(width, 'column')}, and {files[0][0]} has {parts[0].shape[1]:,}")
    return parts, Origin(files)
