"""The hash by which a resumed run recognises its data: of all the content and the options, and of no file name."""

import hashlib
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from handgrad.training.data.binary import Member
from handgrad.training.data.cache import remembered
from handgrad.training.data.files import naming_faults
from handgrad.training.data.finding import SplitItems, paths_of
from handgrad.training.data.rows import Rows
from handgrad.training.data.source import DataSource

PREFIX = "xxh3:"


def fingerprint(source: DataSource, split: SplitItems, x: Rows, y: Rows | None) -> str:
    options = {name: value for name, value in vars(source).items() if name not in ("data", "labels", "exclude")}
    digest = xxhash.xxh3_128(ascii(sorted(item for item in options.items() if item[1] is not None)).encode())
    for items, rows in ((split.data, x), (split.labels or split.data, y)):
        if paths := paths_of(items):
            digest.update(ascii([item.name for item in items if isinstance(item, Member)]).encode())
            digest.update(" ".join(remembered(paths, "hashes", partial(list, map(_hash, paths)))).encode())
        elif rows:
            digest.update(f"{len(rows)} {rows.dtype}".encode())
            for start in range(0, len(rows), step := 2**20 // rows.width or 1):
                digest.update(rows.gathered(np.arange(start, min(start + step, len(rows)))).data)
    return PREFIX + digest.hexdigest()


def _hash(path: Path) -> str:
    algorithm: Any = xxhash.xxh3_128
    with naming_faults(path), path.open("rb") as file:
        return hashlib.file_digest(file, algorithm).hexdigest()
