"""Records on disk: one JSON object a line, each with the version of its format."""

import dataclasses
import json
import math
import re
import reprlib
import typing
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TypeVar

from handgrad.errors import HandgradError

FORMAT_VERSION = 1
_RECORD_START = '{"format_version"'
RecordT = TypeVar("RecordT")


def as_json(record: Any) -> dict[str, Any]:
    return {"format_version": FORMAT_VERSION, **dataclasses.asdict(record)}


def as_lines(records: Iterable[Any]) -> str:
    return "".join(json.dumps(as_json(record), ensure_ascii=False, allow_nan=False) + "\n" for record in records)


def decoded(content: bytes, errors: str = "strict") -> str:
    return content.decode(json.detect_encoding(content), errors)  # PowerShell's > writes UTF-16


def _lines(content: bytes, path: Path, errors: str = "strict") -> list[str]:
    try:
        return re.split(r"\r\n|\r|\n", decoded(content, errors))  # splitlines would also cut at U+2028
    except UnicodeDecodeError as error:
        raise HandgradError(f"{path} is not Unicode text: {error}") from None


def whole_lines(content: bytes, path: Path) -> list[str]:
    """Without a last record that its writer did not finish, which may end within a letter."""
    lines = _lines(content, path, "replace")
    last = lines[-1].rstrip("\0")
    try:
        json.loads(last)
    except (ValueError, RecursionError):
        if _RECORD_START.startswith(last) or last.startswith(_RECORD_START):
            return lines[:-1]
    return _lines(content, path)


def read_records(path: Path, kind: type[RecordT]) -> list[RecordT]:
    return parse_records(_lines(path.read_bytes(), path), kind, path)


def parse_records(lines: Iterable[str], kind: type[RecordT], path: Path) -> list[RecordT]:
    records, types = [], typing.get_type_hints(kind)
    for number, line in enumerate(lines, start=1):
        if not line.strip():
            continue
        try:
            fields = dict(json.loads(line))
            if (version := fields.pop("format_version", None)) != FORMAT_VERSION:
                raise ValueError(f"its format version is {version!r}, and this handgrad reads {FORMAT_VERSION}")
            for name, value in fields.items():
                if name not in types:
                    raise ValueError(f"it has the unknown field {name!r}")
                if not _is_a(value, types[name]):
                    raise ValueError(f"its {name} cannot be {reprlib.repr(value)}")
            records.append(kind(**fields))
        except (ValueError, TypeError, OverflowError, RecursionError) as error:
            raise HandgradError(f"{path}, line {number}, cannot be read: {error}") from None
    return records


def _is_a(value: Any, hint: Any) -> bool:
    """For the types that records use."""
    container, inner = typing.get_origin(hint), typing.get_args(hint)
    if container in (list, dict):
        return type(value) is container and all(
            _is_a(item, inner[-1]) for item in (value.values() if isinstance(value, dict) else value)
        )
    if container is typing.Literal:
        return value in inner
    if inner:
        return any(_is_a(value, choice) for choice in inner)
    return hint is Any or (
        type(value) in (int, float) and math.isfinite(value) if hint is float else type(value) is hint
    )
