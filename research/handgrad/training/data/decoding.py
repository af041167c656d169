"""A text file as UTF-8, in pieces of whole records."""

import codecs
import json
import re
from collections.abc import Iterator
from pathlib import Path

from handgrad.errors import HandgradError
from handgrad.training.data.files import opened
from handgrad.training.data.limits import MOST_LINE_BYTES

_PROBE_BYTES = 2**18


def encoding_of(path: Path) -> str:
    with opened(path) as file:
        head = file.read(_PROBE_BYTES)
    encoding: str = json.detect_encoding(head)
    try:
        text = codecs.getincrementaldecoder(encoding)().decode(head, final=len(head) < _PROBE_BYTES)
    except UnicodeError:
        # Cyrillic words are made of high bytes, while Western ones have an accent here and there.
        encoding = (
            "cp1251" if re.search(rb"[\xc0-\xff]{3}", head) or not re.search(rb"[a-z][\xc0-\xff]", head) else "cp1252"
        )
        if re.search(rb"[\xc2-\xdf][\x80-\xbf][\xc2-\xdf][\x80-\xbf]|[a-z]\xc3[\x80-\xbf]", head):
            encoding = "utf-8"  # with a fault, which is named when its line is read
        text = head.decode(encoding, "replace")
    if 20 * len(re.findall(r"[\0-\x08\x0e-\x19]", text[:4096])) > len(text[:4096]):
        raise HandgradError(f"{path} is in no known format; use CSV, TSV, Parquet, npy, npz, IDX or CIFAR's binary")
    return encoding


def undecodable(path: Path, line: int, encoding: str) -> HandgradError:
    return HandgradError(f"{path}, line {line}, is not {encoding} text; name its encoding, as in --encoding cp1251")


def line_breaks(text: bytes) -> int:
    return text.count(b"\n") + text.count(b"\r") - text.count(b"\r\n")


def utf8_blocks(path: Path, encoding: str, size: int) -> Iterator[bytes]:
    """A file that is UTF-8 already is passed on unchecked."""
    with opened(path) as file:
        if codecs.lookup(encoding).name in ("utf-8", "utf-8-sig"):
            yield file.read(size).removeprefix(codecs.BOM_UTF8)
            yield from iter(lambda: file.read(size), b"")
            return
        decoder, lines, block = codecs.getincrementaldecoder(encoding)(), 1, b"?"
        while block:
            block = file.read(size)
            try:
                text = decoder.decode(block, final=not block)
            except UnicodeError as error:
                before = block[: getattr(error, "start", 0)].decode(encoding, "replace")
                raise undecodable(path, lines + before.count("\n"), encoding) from None
            lines += text.count("\n")
            yield text.encode(errors="replace")


def line_at(path: Path, encoding: str, offset: int) -> int:
    """The line of a byte of the UTF-8 text. It reads the file again, so that only a fault pays for counting."""
    line, last = 1, b""
    for block in utf8_blocks(path, encoding, 2**22):
        line += line_breaks(block[:offset]) - (last + block[: min(1, offset)] == b"\r\n")
        last = block[-1:]
        if (offset := offset - len(block)) <= 0:
            break
    return line


def pieces(path: Path, encoding: str, separator: str, start: int, size: int) -> Iterator[tuple[int, bytes]]:
    """Whole records from the offset `start` on, about `size` bytes at a time, each with its offset."""
    offset, rest = 0, b""
    for block in utf8_blocks(path, encoding, size):
        if offset < start:
            block, offset = block[start - offset :], min(start, offset + len(block))
        end = max(last := block.rfind(b"\n"), block.rfind(b"\r", last + 1)) + 1
        text, rest = (b"".join([rest, memoryview(block)[:end]]), block[end:]) if end else (b"", rest + block)
        if (whole := _whole_records(text, separator)) < len(text):
            text, rest = text[:whole], text[whole:] + rest
        if text:
            yield offset, text
        offset += len(text)
        if len(rest) > MOST_LINE_BYTES:
            raise too_long(path, line_at(path, encoding, offset))
    if rest:
        if _whole_records(rest + b"\n", separator) <= len(rest):
            raise unclosed(path, line_at(path, encoding, offset))
        yield offset, rest + b"\n"


def unclosed(path: Path, line: int) -> HandgradError:
    return HandgradError(f"{path}, line {line}: a quote is opened and never closed")


def too_long(path: Path, line: int) -> HandgradError:
    return HandgradError(
        f"{path}, line {line}, is longer than the limit of 16 MiB, or has a quote that is never closed"
    )


def stray_quote(text: bytes, separator: str) -> int | None:
    """The offset of a quote that swallows lines: the next one does not end a cell, so it was not meant to pair."""
    ends = re.escape(separator.encode())
    for cell in re.finditer(rb'(?<![^%s\r\n])"(?:[^"]++|"")*+"([^%s\s])?' % (ends, ends), text):
        if cell[1] and line_breaks(cell[0]):
            return cell.start()
    return None


def _whole_records(text: bytes, separator: str) -> int:
    """The length of the lines before a quoted cell that is left open. A quote opens one only at a cell's start."""
    if b'"' not in text or text.count(b'"') % 2 == 0:
        return len(text)
    cell_text = rb'[^"\r\n]++|(?<=[^%s\r\n])"|"(?:[^"]++|"")*+"' % re.escape(separator.encode())
    match = re.match(rb"(?:(?:%s)*+[\r\n]++)*+" % cell_text, text)
    return match.end() if match else 0
