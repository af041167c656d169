"""Recognises data by hashes: that a resumed run has the same data, and that a file is a copy of another."""

import hashlib
import math
from collections import Counter, defaultdict
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from handgrad.errors import HandgradError
from handgrad.training.data.arrays import Member
from handgrad.training.data.cache import remembered
from handgrad.training.data.dataset import Dataset
from handgrad.training.data.files import naming_faults
from handgrad.training.data.finding import SplitItems, paths_of
from handgrad.training.data.rows import Rows
from handgrad.training.data.source import DataSource

PREFIX = "xxh3:"
# A sampled row matches if another file has it exactly as often as its own file. For a row that occurs n times, the
# chance of that is under 1 / (2√n). A few rows may differ in a copy, by the rounding of another format.
_SAMPLED_ROWS, _LEAST_BITS, _MATCHING_SHARE = 64, 16, 0.9
# Or the other file has repeats, and far too many of the sampled rows are in it exactly once. If sₖ of them are in an
# independent file k times, then s₁² ≤ 2 s₀ s₂ on average, as for any mixture of Poisson counts.
_LEAST_SINGLES, _LEAST_EXCESS = 24, 50


def fingerprint(source: DataSource, split: SplitItems, x: Rows, y: Rows | None) -> str:
    """Of all the content and the options, and of no file name."""
    options = {name: value for name, value in vars(source).items() if name not in ("data", "labels", "exclude")}
    digest = xxhash.xxh3_128(ascii(sorted(item for item in options.items() if item[1] is not None)).encode())
    for items, rows in ((split.data, x), (split.labels or split.data, y)):
        if paths := paths_of(items):
            digest.update(ascii([item.name for item in items if isinstance(item, Member)]).encode())
            digest.update(" ".join(remembered(paths, "hashes", partial(list, map(_file_hash, paths)))).encode())
        elif rows:
            digest.update(f"{len(rows)} {rows.dtype}".encode())
            for _, block in rows.blocks():
                digest.update(block.data)
    return PREFIX + digest.hexdigest()


def _file_hash(path: Path) -> str:
    algorithm: Any = xxhash.xxh3_128
    with naming_faults(path), path.open("rb") as file:
        return hashlib.file_digest(file, algorithm).hexdigest()


def require_no_copies(data: Dataset) -> None:
    """A copy would score the run on rows that it has learnt. Neither the rows' order nor the files' formats matter."""
    kinds = {"training": data, "validation": data.validation, "test": data.test}
    names = [f"{name} ({kind} data)" for kind, part in kinds.items() if part for name, _ in part.origin.files]
    key = ["copy", *(part.fingerprint for part in data.parts)]
    if len(names) > 1 and (pair := remembered(data.paths[:1], key, lambda: _copy_and_original(data))):
        raise HandgradError(
            f"the rows of {names[pair[0]]} are in {names[pair[1]]} too, which would make the score too good; "
            "give only one of them, or leave a folder's file out with --exclude NAME"
        )


def _copy_and_original(data: Dataset) -> tuple[int, int] | None:
    files = []
    for part in data.parts:
        ends = part.origin.starts if part.x.kept is None else part.x.kept.searchsorted(part.origin.starts).tolist()
        files += [(part, range(start, stop)) for start, stop in pairwise(ends)]
    samples = [np.unique(_hashes(part, rows[:: len(rows) // _SAMPLED_ROWS or 1])) for part, rows in files]
    sought, counts, holders = np.unique(np.concatenate(samples)), [], defaultdict(list)
    for number, (part, rows) in enumerate(files):
        counts.append(found := Counter[int]())
        for start in range(0, len(rows), step := 2**20 // part.x.width or 1):
            hashes = _hashes(part, rows[start : start + step])
            found.update(hashes[sought[sought.searchsorted(hashes) % len(sought)] == hashes].tolist())
        for row_and_count in found.items():
            holders[row_and_count].append(number)
    for number, sample in reversed(list(enumerate(samples))):
        matches = Counter(other for row in sample.tolist() for other in holders[row, counts[number][row]])
        bits = sum(1 + math.log2(counts[number][row]) / 2 for row in sample.tolist())
        for other, rows_matched in matches.items():
            is_alike = rows_matched >= _MATCHING_SHARE * len(sample) and bits >= _LEAST_BITS
            there = Counter(counts[other][row] for row in sample.tolist())
            excess = there[1] ** 2 / (2 * (there[0] + 1) * (there[2] + 1))
            is_within = there[0] <= 1 and there[1] >= _LEAST_SINGLES and excess >= _LEAST_EXCESS
            if other != number and (is_alike or is_within):
                return number, other
    return None


def _hashes(part: Dataset, rows: range) -> np.ndarray:
    """uint64 [rows]: the bits of the features and targets as float32, times random factors."""
    values = np.hstack([m.gathered(np.arange(rows.start, rows.stop, rows.step)) for m in (part.x, part.y) if m])
    bits = np.nan_to_num(values.astype(np.float32) + 0, nan=np.inf).view(np.uint32)  # −0 + 0 is 0
    return np.einsum("rc,c->r", bits, np.random.default_rng(0).integers(2**64, size=bits.shape[1], dtype=np.uint64))
