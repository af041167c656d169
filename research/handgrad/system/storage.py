"""Records on disk: one JSON object a line, each with the version of its format."""

import dataclasses
import functools
import json
import math
import re
import reprlib
import typing
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from handgrad.errors import HandgradError

FORMAT_VERSION = 1
_RECORD_START = '{"format_version"'
RecordT = TypeVar("RecordT")
_field_types: Callable[[Any], dict[str, Any]] = functools.cache(typing.get_type_hints)


def as_json(record: Any) -> dict[str, Any]:
    return {"format_version": FORMAT_VERSION, **dataclasses.asdict(record)}


def as_lines(records: Iterable[Any]) -> str:
    return "".join(json.dumps(as_json(record), ensure_ascii=False, allow_nan=False) + "\n" for record in records)


def json_lines(records: Iterable[Mapping[str, Any]]) -> bytes:
    """For the benchmarks' records, which have no class."""
    return "".join(f"{json.dumps(record)}\n" for record in records).encode()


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
    return parse_records(path.read_bytes(), kind, path)


def parse_records(content: bytes, kind: type[RecordT], path: Path) -> list[RecordT]:
    numbered = enumerate(whole_lines(content, path), start=1)
    return [parse_record(line, kind, f"{path}, line {number},") for number, line in numbered if line.strip()]


def parse_record(text: str | bytes, kind: type[RecordT] | Mapping[str, type[RecordT]], place: str) -> RecordT:
    """Where a file has several kinds, a record names its own in the field `kind`."""
    try:
        fields = dict(json.loads(text))
        if (version := fields.pop("format_version", None)) != FORMAT_VERSION:
            raise ValueError(f"its format version is {version!r}, and this handgrad reads {FORMAT_VERSION}")
        if isinstance(kind, Mapping):
            if (name := fields.pop("kind", None)) not in kind:
                raise ValueError(f"its kind is {reprlib.repr(name)}, and not one of {', '.join(kind)}")
            kind = kind[name]
        return _built(fields, kind)
    except (ValueError, TypeError, OverflowError, RecursionError) as error:
        raise HandgradError(f"{place} cannot be read: {error}") from None


def _built(fields: Any, kind: type[RecordT]) -> RecordT:
    """A field may be a record itself, or a list of records."""
    types, fields = _field_types(kind), dict(fields)
    for name, value in fields.items():
        if name not in types:
            raise ValueError(f"it has the unknown field {name!r}")
        hint: Any = types[name]
        if dataclasses.is_dataclass(hint):
            fields[name] = _built(value, types[name])
        elif typing.get_origin(hint) is list and dataclasses.is_dataclass(typing.get_args(hint)[0]):
            fields[name] = [_built(item, *typing.get_args(hint)) for item in value]
        elif not _is_a(value, hint):
            raise ValueError(f"its {name} cannot be {reprlib.repr(value)}")
    return kind(**fields)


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
