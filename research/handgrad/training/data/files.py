"""Opens a file, gzipped or not, as bytes or as text, and tells its format by its content."""

import gzip
import io
import re
import zipfile
import zlib
from codecs import BOM_UTF8
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Literal

import numpy as np

from handgrad.errors import HandgradError

Format = Literal["npy", "npz", "idx", "cifar", "parquet", "text"]
Piece = tuple[int, bytes]  # the number of its first line, from 1, and whole lines in UTF-8 that end in \n
CIFAR_PIXELS, MOST_LINE_BYTES = 3072, 2**24
_BLOCK_LETTERS = 2**16  # decoding more at once is slower, since its temporaries need fresh pages
TOO_LONG = "is longer than the limit of 16 MiB, or has a quote that is never closed"

_DAMAGE: tuple[type[Exception], ...] = (zlib.error, gzip.BadGzipFile, zipfile.BadZipFile, UnicodeDecodeError)
_FORMATS: dict[Format, bytes] = {
    "npy": rb"\x93NUMPY",
    "npz": rb"PK(\x03\x04|\x05\x06)",
    "parquet": rb"PAR1[\x00-\x08\x15]",
    "idx": rb"\0\0[\x08\x09\x0b-\x0e][\x01-\x08]",
}
_REFUSED = {
    rb"\Z": "is empty",
    rb"\x80[\x02-\x05]|\(dp\d+\n": "is a Python pickle, which could run any code and is never opened; "
    "save the arrays with numpy.save, or for CIFAR download the binary version",
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|head|\?xml)": "is an HTML or XML page, not data; download the file again",
    rb"version https://git-lfs": "is a Git LFS pointer, not the data; run `git lfs pull`",
    rb'\s*(\[\s*)?\{\s*"': "is JSON; save it as CSV or Parquet",
    rb"\xd0\xcf\x11\xe0": "is an Excel workbook; save the sheet as CSV",
    rb"\x89HDF": "is an HDF5 file; save the arrays with numpy.save",
    rb"\x89PNG|\xff\xd8\xff": "is a picture; put the pixels of all the pictures in one npy file",
    rb"(?s).{257}ustar|BZh\d1AY|\xfd7zXZ|\x28\xb5\x2f\xfd|7z\xbc\xaf|Rar!\x1a|\x1f\x8b": "is an archive; unpack it",
}


@contextmanager
def naming_faults(name: Path, *damage: type[Exception]) -> Iterator[None]:
    """`damage` is what else the library that reads the file raises on a damaged one."""
    try:
        yield
    except EOFError:
        raise HandgradError(f"{name} is cut short; copy or download it again") from None
    except _DAMAGE + damage as error:
        raise HandgradError(f"{name} is damaged or cut short: {str(error).strip()[:200]!r}") from None
    except (OSError, RuntimeError) as error:  # the last is of a zip's password or its compression
        raise HandgradError(f"cannot read {name}: {getattr(error, 'strerror', None) or error}") from None


def is_gzipped(path: Path) -> bool:
    with naming_faults(path), path.open("rb") as file:
        return file.read(2) == b"\x1f\x8b"


@contextmanager
def opened(path: Path) -> Iterator[io.BufferedIOBase]:
    with naming_faults(path), gzip.open(path) if is_gzipped(path) else path.open("rb") as file:
        yield file


def whole_lines(path: Path, encoding: str | None, size: int, line: int = 1) -> Iterator[Piece]:
    """About `size` letters at a time, from `line` on. The file is UTF-8, unless `encoding` names another."""
    with opened(path) as content, io.TextIOWrapper(content, encoding or "utf-8", "surrogateescape") as file:  # type: ignore[type-var]
        try:
            for _ in range(line - 1):
                file.readline()
            blocks = iter(lambda: file.read(min(size, _BLOCK_LETTERS)), "")
            while any(texts := [*islice(blocks, size // _BLOCK_LETTERS or 1), file.readline(MOST_LINE_BYTES)]):
                if line == 1 and 20 * len(re.findall(r"[\0-\x08\x0e-\x19]", texts[0][:4096])) > len(texts[0][:4096]):
                    raise UnicodeError  # it is binary, or UTF-16 with no mark
                piece = b"".join([*map(str.encode, texts), b"\n" * (not texts[-1].endswith("\n"))])
                if len(texts[-1]) == MOST_LINE_BYTES:
                    line += piece.count(b"\n", 0, -2)
                    raise HandgradError(f"{path}, line {line}, {TOO_LONG}")
                yield line, piece.removeprefix(BOM_UTF8) if line == 1 else piece
                line += int(np.count_nonzero(np.frombuffer(piece, np.uint8) == ord("\n")))
        except UnicodeError as error:  # a wrong byte is decoded as a surrogate, which fails to be encoded
            if isinstance(error, UnicodeEncodeError):
                line += "".join(texts).partition(error.object[error.start])[0].count("\n")
            raise HandgradError(
                f"{path}, line {line}, is not {encoding or 'UTF-8'} text; save the table as CSV in UTF-8, or name its "
                "encoding, such as --encoding cp1252 (Western European), cp1251 (Cyrillic) or utf-16"
            ) from None


def is_npz(path: Path) -> bool:
    """For a file that may be no data at all."""
    try:
        return path.is_file() and format_of(path) == "npz"
    except HandgradError:
        return False


def format_of(path: Path) -> Format:
    if path.exists() and not path.is_file():
        raise HandgradError(f"{path} is a pipe or a device; save the data to a file first")
    with opened(path) as file:
        head = file.read(512)
    size = path.stat().st_size
    is_bin = path.suffix.lower() == ".bin"
    has_records = size > 0 and not is_gzipped(path) and any(size % (CIFAR_PIXELS + labels) == 0 for labels in (1, 2))
    if is_bin and has_records and head[0] < 20:  # CIFAR has no magic bytes, and a dark picture can pass for IDX's
        return "cifar"
    for name, magic in _FORMATS.items():
        if re.match(magic, head):
            if name in ("npz", "parquet") and is_gzipped(path):
                raise HandgradError(f"{path} is a gzipped {name} file; unpack it first")
            return name
    for magic, words in _REFUSED.items():
        if re.match(magic, head):
            raise HandgradError(f"{path} {words}")
    if has_records and head[0] < 9 and head[1:2] != b"\0":
        return "cifar"
    if is_bin and head[0] < 20:
        raise HandgradError(
            f"{path} is cut short, or is not CIFAR: {size:,} bytes do not divide into records of 3,073 or 3,074"
        )
    return "text"
