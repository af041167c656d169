"""Records on disk: one JSON object a line, each with the version of its format."""

import dataclasses
import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TypeVar

from handgrad.errors import HandgradError

FORMAT_VERSION = 1
RecordT = TypeVar("RecordT")


def as_json(record: Any) -> dict[str, Any]:
    return {"format_version": FORMAT_VERSION, **dataclasses.asdict(record)}


def as_lines(records: Iterable[Any]) -> str:
    return "".join(json.dumps(as_json(record), ensure_ascii=False, allow_nan=False) + "\n" for record in records)


def read_records(path: Path, kind: type[RecordT]) -> list[RecordT]:
    records, content = [], path.read_bytes()
    try:
        text = content.decode(json.detect_encoding(content))  # PowerShell's > writes UTF-16
    except UnicodeDecodeError as error:
        raise HandgradError(f"{path} is not Unicode text: {error}") from None
    for number, line in enumerate(re.split(r"\r\n|\r|\n", text), start=1):  # splitlines would also cut at U+2028
        if not line.strip():
            continue
        try:
            fields = dict(json.loads(line))
            if (version := fields.pop("format_version", None)) != FORMAT_VERSION:
                raise ValueError(f"its format version is {version!r}, and this handgrad reads {FORMAT_VERSION}")
            records.append(kind(**fields))
        except (ValueError, TypeError) as error:
            raise HandgradError(f"{path}, line {number}, cannot be read: {error}") from None
    return records
