"""Records on disk: one JSON object a line, each with the version of its format."""

import dataclasses
import json
import math
import reprlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from handgrad.errors import HandgradError
from handgrad.system.validation import adapter_of, message_of

FORMAT_VERSION = 1
_RECORD_START = b'{"format_version"'
RecordT = TypeVar("RecordT")


def as_json(record: Any) -> dict[str, Any]:
    return {"format_version": FORMAT_VERSION, **dataclasses.asdict(record)}


def as_lines(records: Iterable[Any]) -> str:
    return "".join(json.dumps(as_json(record), ensure_ascii=False, allow_nan=False) + "\n" for record in records)


def read_records(path: Path, kind: type[RecordT]) -> list[RecordT]:
    return [parse_record(line, kind, place) for place, line in numbered_lines(path)]


def numbered_lines(path: Path) -> list[tuple[str, bytes]]:
    """Each line with its place for a message. A last record that its writer did not finish is left out."""
    *lines, last = (path.read_bytes() + b"\0").splitlines()
    last = last.rstrip(b"\0")  # a power cut can also leave zeros
    try:
        json.loads(last)
    except (ValueError, RecursionError):
        if _RECORD_START.startswith(last) or last.startswith(_RECORD_START):
            last = b""
    return [(f"{path}, line {number},", line) for number, line in enumerate([*lines, last], start=1) if line.strip()]


def parse_record(content: bytes, kind: type[RecordT] | Mapping[str, type[RecordT]], place: str) -> RecordT:
    """Where a file has several kinds, a record names its own in the field `kind`."""
    try:
        fields = dict(json.loads(content.decode("utf-8-sig"), parse_float=_finite, parse_constant=_finite))
        if (version := fields.pop("format_version", None)) != FORMAT_VERSION:
            raise ValueError(f"its format version is {version!r}, and this handgrad reads {FORMAT_VERSION}")
        if isinstance(kind, Mapping):
            if (name := fields.pop("kind", None)) not in kind:
                raise ValueError(f"its kind is {reprlib.repr(name)}, and not one of {', '.join(kind)}")
            kind = kind[name]
        return adapter_of(kind).validate_python(fields, extra="forbid")
    except ValidationError as error:
        cause = message_of(min(error.errors(), key=lambda each: each["type"] == "missing"))
    except UnicodeDecodeError:
        cause = "it is not UTF-8 text; save the file as UTF-8"
    except (ValueError, TypeError, OverflowError, RecursionError) as error:
        cause = str(error)
    raise HandgradError(f"{place} cannot be read: {cause}")


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"it holds {text:.20}, which is not a finite number")
    return number
