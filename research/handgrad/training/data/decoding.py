"""Reads a text file in pieces. It is UTF-8, unless --encoding names another encoding."""

import re
from codecs import BOM_UTF8, iterdecode
from collections.abc import Iterable, Iterator
from itertools import chain, pairwise
from pathlib import Path

import numpy as np
import pyarrow as pa

from handgrad.errors import HandgradError
from handgrad.training.data.files import opened
from handgrad.training.data.limits import MOST_LINE_BYTES

Piece = tuple[int, bytes]  # the number of its first line, from 1, and whole lines in UTF-8 that end in \n
_TOO_LONG = "is longer than the limit of 16 MiB, or has a quote that is never closed"


def whole_lines(path: Path, encoding: str | None, size: int, first: int = 1) -> Iterator[Piece]:
    """About `size` bytes at a time, from the line `first` on."""
    line, rest = 1, bytearray()
    try:
        with opened(path) as file:
            blocks = iter(lambda: file.read(size), b"")
            if encoding:  # a wrong byte becomes wrong UTF-8, so that it is found below, with its line
                blocks = (s.encode(errors="surrogatepass") for s in iterdecode(blocks, encoding, "surrogateescape"))
            for block, following in pairwise(chain(blocks, [b""])):
                block += b"" if following else b"\n"
                end = max(last := block.rfind(b"\n"), block.rfind(b"\r", last + 1, -1)) + 1
                text, rest = (b"".join([rest, memoryview(block)[:end]]), bytearray()) if end else (b"", rest)
                rest += block[end:]
                if len(rest) > MOST_LINE_BYTES:
                    raise HandgradError(f"{path}, line {line}, {_TOO_LONG}")
                text = text.removeprefix(BOM_UTF8) if line == 1 else text
                text = re.sub(rb"\r(?!\n)", b"\n", text).replace(b"\r", b"") if b"\r" in text else text
                offsets = pa.py_buffer(np.array([0, len(text)], np.int32))
                pa.StringArray.from_buffers(1, offsets, pa.py_buffer(text)).validate(full=True)  # faster than decode
                if wanted := text.split(b"\n", first - line)[-1] if line < first else text:
                    yield max(line, first), wanted
                line += int(np.count_nonzero(np.frombuffer(text, np.uint8) == ord("\n")))
    except pa.ArrowInvalid:
        line += text.decode(errors="replace").partition("\ufffd")[0].count("\n")
        raise not_text(path, line, encoding) from None
    except UnicodeError:
        raise not_text(path, line, encoding) from None


def not_text(path: Path, line: int, encoding: str | None) -> HandgradError:
    return HandgradError(
        f"{path}, line {line}, is not {encoding or 'UTF-8'} text; save the table as CSV in UTF-8, or name its "
        "encoding, such as --encoding cp1252 (Western European), cp1251 (Cyrillic) or utf-16"
    )


def whole_records(pieces: Iterable[Piece], separator: str, path: Path) -> Iterator[Piece]:
    """Joins pieces that end inside a quoted cell. A quote opens one only at a cell's start."""
    cell_text = rb'[^"\n]++|(?<=[^%s\n])"|"(?:[^"]++|"")*+"' % re.escape(separator.encode())
    line, rest = 0, b""
    for first, block in pieces:
        line, text = line if rest else first, rest + block
        closed = re.match(rb"(?:(?:%s)*+\n)*+" % cell_text, text) if b'"' in text and text.count(b'"') % 2 else None
        end = closed.end() if closed else len(text)
        if end:
            yield line, text[:end]
        if rest := text[end:]:
            line += text.count(b"\n", 0, end)
        if len(rest) > MOST_LINE_BYTES:
            raise HandgradError(f"{path}, line {line}, {_TOO_LONG}")
    if rest:
        raise unclosed(path, line)


def unclosed(path: Path, line: int) -> HandgradError:
    return HandgradError(f"{path}, line {line}: a quote is opened and never closed")
