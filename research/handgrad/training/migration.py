"""What it takes to resume, and to predict with, a run whose run.json has the sampled fingerprint of handgrad 0.1."""

import glob
import hashlib
import json
import re
from pathlib import Path
from typing import Any

import numpy as np

from handgrad.training.data import Dataset
from handgrad.training.data.arrays import npz_keys
from handgrad.training.data.files import is_npz
from handgrad.training.data.finding import VALIDATION_WORDS, marked
from handgrad.training.data.hashes import PREFIX

_HASHED_WHOLE_BYTES, _SAMPLES, _SAMPLE_BYTES = 2**24, 256, 2**14
_SKIPPED = re.compile(r"(?i)[._~].*|(readme|licen[cs]e)\b.*|.*\.(md|json|html|crc|py|ipynb|yaml|yml|names|pdf|ini)")


def is_sampled(fingerprint: str) -> bool:
    return fingerprint != "synthetic" and not fingerprint.startswith(PREFIX)


def never_read(*inputs: Any) -> str | None:
    """The files and npz keys that such a run left out, as a value of --exclude."""
    names = {name for data in inputs if isinstance(data, Path) for name in _left_out(data)}
    return ",".join(glob.escape(name).replace(",", "?") for name in sorted(names)) or None


def _left_out(data: Path) -> set[str]:
    files = sorted(file for file in data.glob("*") if file.is_file()) if data.is_dir() else [data]
    names = {file.name for file in files if data.is_dir() and _SKIPPED.fullmatch(file.name)}
    names |= marked([file.name for file in files if file.name not in names], VALIDATION_WORDS)
    for archive in [file for file in files if file.name not in names and is_npz(file)]:
        names |= marked(npz_keys(archive), VALIDATION_WORDS)
    return names


def sampled_fingerprint(data: Dataset, stored_schema: dict[str, Any]) -> str:
    """It is of the encoded rows, so a match also shows that they are encoded as they were."""
    digest = hashlib.sha256(json.dumps([stored_schema, [path.stat().st_size for path in data.paths]]).encode())
    for rows in filter(None, (data.x, data.y)):
        row_bytes = rows.width * rows.dtype.itemsize
        run = len(rows) if len(rows) * row_bytes <= _HASHED_WHOLE_BYTES else max(1, _SAMPLE_BYTES // row_bytes)
        digest.update(f"{len(rows)} {rows.dtype}".encode())
        for start in np.unique(np.linspace(0, len(rows) - run, _SAMPLES).astype(np.int64)):
            digest.update(rows.gathered(np.arange(start, start + run)).data)
    return digest.hexdigest()[:32]
