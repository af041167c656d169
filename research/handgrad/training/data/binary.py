"""Maps the array in an npy, npz or IDX file: where it lies if it can, and otherwise from the cache."""

import io
import math
import struct
import tokenize
import zipfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np

from handgrad.errors import HandgradError
from handgrad.system.words import Note
from handgrad.training.data.cache import CacheEntry, cached
from handgrad.training.data.files import is_gzipped, naming_faults, opened
from handgrad.training.data.limits import MOST_WIDTH
from handgrad.training.data.rows import blocks

Stream = IO[bytes] | io.BufferedIOBase
_IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_ZIP_HEADER = struct.Struct("<26xHH")  # a member's: its last fields are the lengths of the two that follow it


@dataclass(frozen=True)
class _Header:
    shape: tuple[int, ...]
    is_fortran: bool
    dtype: np.dtype

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def over(self, content: np.ndarray) -> np.ndarray:
        return np.ndarray(self.shape, self.dtype, content.data, order="F" if self.is_fortran else "C")


def map_array(path: Path, note: Note) -> np.ndarray:
    """Of an npy or IDX file."""
    return _mapped(path, str(path), lambda: opened(path), None if is_gzipped(path) else (0, path.stat().st_size), note)


def npz_keys(path: Path) -> list[str]:
    with _archive(path) as archive:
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


def map_member(path: Path, key: str, note: Note) -> np.ndarray:
    @contextmanager
    def stream() -> Iterator[Stream]:
        with _archive(path) as archive, archive.open(f"{key}.npy") as member:
            yield member

    extent = None
    with _archive(path) as archive, path.open("rb") as file, archive.open(info := archive.getinfo(f"{key}.npy")):
        if info.compress_type == zipfile.ZIP_STORED:
            file.seek(info.header_offset)
            extent = (sum(_ZIP_HEADER.unpack(file.read(_ZIP_HEADER.size))) + file.tell(), info.file_size)
    return _mapped(path, f"{path}[{key}]", stream, extent, note)


@contextmanager
def _archive(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with naming_faults(path), zipfile.ZipFile(path) as archive:
            yield archive
    except (RuntimeError, UnicodeDecodeError) as error:  # a password, an unknown compression, a damaged name
        raise HandgradError(f"cannot read {path}: {error}") from None


def _header(file: Stream, name: str) -> _Header:
    try:
        magic = file.read(4)
        if magic.startswith(b"\0\0"):
            return _Header(
                struct.unpack(f">{magic[3]}I", file.read(4 * magic[3])), False, np.dtype(_IDX_TYPES[magic[2]])
            )
        major, _ = np.lib.format.read_magic(io.BytesIO(magic + file.read(4)))
        read = np.lib.format.read_array_header_1_0 if major == 1 else np.lib.format.read_array_header_2_0
        header = _Header(*read(file))
    except (ValueError, TypeError, LookupError, SyntaxError, struct.error, tokenize.TokenError):
        raise HandgradError(f"{name} is damaged or cut short: its header cannot be read") from None
    if header.dtype.hasobject:
        raise HandgradError(
            f"{name} holds Python objects, and a pickle is never opened; save it with astype('float32') or astype(str)"
        )
    return header


def require_shape(shape: tuple[int, ...], name: str) -> None:
    if not shape or min(shape) < 1:
        raise HandgradError(f"{name} has no rows of values: its shape is {shape}")
    if (width := math.prod(shape[1:])) > MOST_WIDTH:
        raise HandgradError(f"{name} has {width:,} values in a row, and the limit is {MOST_WIDTH:,}")


def _require_size(header: _Header, size: int, name: str) -> None:
    if size != header.size or not size:
        fault = "is cut short" if size < header.size else "has more after its array"
        raise HandgradError(f"{name} {fault}: its shape {header.shape} takes {header.size:,} bytes, not {size:,}")


def _mapped(
    path: Path,
    name: str,
    stream: Callable[[], AbstractContextManager[Stream]],
    extent: tuple[int, int] | None,
    note: Note,
) -> np.ndarray:
    """`extent` is the offset and size in `path` of what `stream` reads, if it is not compressed."""
    with stream() as file:
        header, header_size = _header(file, name), file.tell()
    require_shape(header.shape, name)
    in_place = None
    if extent:
        with naming_faults(path):
            content = np.memmap(path, mode="r")[extent[0] + header_size : sum(extent)]
        _require_size(header, len(content), name)
        in_place = header.over(content)
        if in_place.flags.c_contiguous:
            return in_place

    def unpack(entry: CacheEntry, into: str) -> None:
        with stream() as file:
            file.read(header_size)
            size = 0
            while size <= header.size and (piece := file.read(2**22)):
                entry.append(into, piece)
                size += len(piece)
        _require_size(header, size, name)

    def convert(entry: CacheEntry) -> None:
        entry.require(header.size * (2 if header.is_fortran and in_place is None else 1))
        if not header.is_fortran:
            unpack(entry, "rows")
            return
        columns = entry.folder / "columns"
        if in_place is None:
            unpack(entry, columns.name)
        for _, block in blocks(header.over(np.memmap(columns, mode="r")) if in_place is None else in_place, 2**24):
            entry.append("rows", block)
        columns.unlink(missing_ok=True)

    _, files = cached([path], name, name.removeprefix(str(path)), convert, note)
    return np.ndarray(header.shape, header.dtype, files["rows"].data)
