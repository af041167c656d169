"""Times the first reading of a numeric CSV file, cache and all, against `pyarrow.csv.read_csv` alone.

python experiments/scripts/time_csv.py OUT_FOLDER
"""

import os
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import csv
from records import json_lines

from handgrad.bench.timing.record import machine_fields
from handgrad.system.folders import require_writable, write_files
from handgrad.training.data import DataSource, read

ROUNDS = 5
SHAPES = [(2_000_000, 10, "floats"), (200_000, 100, "floats"), (60_000, 784, "bytes"), (2_000, 10_000, "floats")]


def write_table(path: Path, rows: int, width: int, kind: str) -> None:
    random = np.random.default_rng(0)
    x = random.integers(0, 256, (width, rows)) if kind == "bytes" else random.standard_normal((width, rows), np.float32)
    csv.write_csv(pa.table({f"x{k}": x[k] for k in range(width)} | {"label": random.integers(0, 10, rows)}), path)


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def main(out: str) -> None:
    require_writable(Path(out))
    records: list[dict[str, Any]] = []
    print(f"PyArrow {pa.__version__}, {pa.cpu_count()} threads, medians of {ROUNDS} turns, the file in the page cache")
    with tempfile.TemporaryDirectory() as folder:
        path, cache = Path(folder, "table.csv"), Path(folder, "cache")
        os.environ["HANDGRAD_CACHE"] = str(cache)
        for rows, width, kind in SHAPES:
            write_table(path, rows, width, kind)
            turns = []
            for _ in range(ROUNDS):
                alone = seconds(lambda: csv.read_csv(path))
                turns.append((alone, seconds(lambda: read(DataSource(path), "labels", lambda _: None))))
                shutil.rmtree(cache)
            samples = dict(zip(("read_csv_seconds", "handgrad_seconds"), zip(*turns, strict=True), strict=True))
            table = {"rows": rows, "columns": width, "values": kind, "file_bytes": path.stat().st_size}
            records.append({"format_version": 1, **table, **samples, "pyarrow": pa.__version__, **machine_fields()})
            alone, ours = map(statistics.median, samples.values())
            print(
                f"{rows:>9,} × {width:<6,} {kind:<6} {path.stat().st_size / 1e6:4.0f} MB: "
                f"read_csv {alone:.2f} s, handgrad {ours:.2f} s, ratio {ours / alone:.2f}"
            )
    write_files({"csv.jsonl": json_lines(records)}, Path(out))


if __name__ == "__main__":
    main(*sys.argv[1:])
