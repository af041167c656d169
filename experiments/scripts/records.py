"""The records of these scripts, which are plain dicts. This file is no script."""

import json
from collections.abc import Iterable, Mapping
from typing import Any


def json_lines(records: Iterable[Mapping[str, Any]]) -> bytes:
    return "".join(f"{json.dumps(record)}\n" for record in records).encode()
