"""Maps the array in an npy, npz or IDX file: where it lies if it can, and otherwise from the cache."""

import io
import math
import struct
import tokenize
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np

from handgrad.errors import HandgradError
from handgrad.system.words import Note
from handgrad.training.data.cache import CacheEntry, cached, remembered
from handgrad.training.data.files import is_gzipped, naming_faults, opened
from handgrad.training.data.limits import MOST_WIDTH
from handgrad.training.data.rows import blocks

Stream = IO[bytes] | io.BufferedIOBase
_IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


@dataclass(frozen=True)
class Member:
    """An array of an npz."""

    path: Path
    name: str

    def __str__(self) -> str:
        return f"{self.path}[{self.name}]"


def map_array(item: Path | Member, note: Note) -> np.ndarray:
    path, name = item.path if isinstance(item, Member) else item, str(item)
    with _stream(item) as (file, extent):
        (shape, is_fortran, dtype), start = _header(file, name), file.tell()
    require_shape(shape, name)
    size = math.prod(shape) * dtype.itemsize

    def over(content: np.ndarray) -> np.ndarray:
        if len(content) != size or not size:
            fault = "is cut short" if len(content) < size else "has more after its array"
            raise HandgradError(f"{name} {fault}: its shape {shape} takes {size:,} bytes, not {len(content):,}")
        return np.ndarray(shape, dtype, content.data, order="F" if is_fortran else "C")

    def pieces() -> Iterator[bytes]:
        with _stream(item) as (file, _):
            file.read(start)
            while file.tell() <= start + size and (piece := file.read(2**22)):
                yield piece

    def convert(entry: CacheEntry) -> None:
        entry.require(size * (2 if is_fortran and not extent else 1))
        array, unpacked = in_place, entry.folder / ("columns" if is_fortran else "rows")
        if array is None:
            for piece in pieces():
                entry.append(unpacked.name, piece)
            array = over(np.memmap(unpacked, mode="r") if unpacked.exists() else np.empty(0))
        for _, block in blocks(array, 2**24) if is_fortran else ():
            entry.append("rows", block)
        (entry.folder / "columns").unlink(missing_ok=True)

    with naming_faults(path):
        in_place = over(np.memmap(path, mode="r")[extent[0] + start : sum(extent)]) if extent else None
    if extent and isinstance(item, Member):  # zipfile checks the CRC when a member is read to its end
        remembered([path], ["CRC", item.name], lambda: sum(map(len, pieces())))
    if in_place is not None and in_place.flags.c_contiguous:
        return in_place
    return np.ndarray(shape, dtype, cached([path], name, name.removeprefix(str(path)), convert, note)[1]["rows"].data)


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


@contextmanager
def _stream(item: Path | Member) -> Iterator[tuple[Stream, tuple[int, int] | None]]:
    """With its offset and size in the file, if it is not compressed."""
    if isinstance(item, Path):
        with opened(item) as file:
            yield file, None if is_gzipped(item) else (0, item.stat().st_size)
        return
    with _archive(item.path) as archive, archive.open(info := archive.getinfo(f"{item.name}.npy")) as member:
        lengths = np.fromfile(item.path, "<u2", 2, offset=info.header_offset + 26)  # of what follows the 30-byte header
        extent = (info.header_offset + 30 + int(lengths.sum()), info.file_size)
        yield member, extent if info.compress_type == zipfile.ZIP_STORED else None


@contextmanager
def _archive(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with naming_faults(path), zipfile.ZipFile(path) as archive:
            yield archive
    except (RuntimeError, UnicodeDecodeError) as error:  # a password, an unknown compression, a damaged name
        raise HandgradError(f"cannot read {path}: {error}") from None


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


def require_shape(shape: tuple[int, ...], name: str) -> None:
    if not shape or min(shape) < 1:
        raise HandgradError(f"{name} has no rows of values: its shape is {shape}")
    if (width := math.prod(shape[1:])) > MOST_WIDTH:
        raise HandgradError(f"{name} has {width:,} values in a row, and the limit is {MOST_WIDTH:,}")
