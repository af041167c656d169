"""Times what handgrad itself costs: the commands that should answer at once, and a sweep's cell besides its samples.

python experiments/scripts/time_overheads.py OUT_FOLDER
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from records import json_lines

from handgrad.bench.sweep.results import timed_results
from handgrad.bench.timing.record import PHASES, machine_fields
from handgrad.system.folders import require_writable, write_files

ROUNDS = 10
QUICK_COMMANDS = ("--help", "memory mnist", "memory 10000-30000-10", "memory 784-4096-4096-4096-4096-10")
# 500 cells on one back end, so that no two share a reference.
GRID = """
network: [1, 2, 4, 7, 9, 11, 13, 16, 17, 18]
n: [32, 48, 64, 96, 128]
batch: [1, 2, 3, 4, 8, 12, 16, 24, 32, 64]
backend: numpy
"""


def seconds_of(*arguments: str | Path) -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, "-m", "handgrad", *arguments], check=True, stdout=subprocess.DEVNULL, timeout=3600)
    return time.perf_counter() - start


def sweep_overhead() -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        (config := Path(folder, "sweep.yaml")).write_text(GRID)
        seconds, records = seconds_of("sweep", config, "--out", folder), timed_results(Path(folder))
    sampling = sum(sum(r.samples(phase)) * r.calls_per_sample[phase] for r in records for phase in PHASES) / 1000
    return {"job": "a sweep's cell", "cells": len(records), "seconds": [(seconds - sampling) / len(records)]}


def main(out: str) -> None:
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has its bytecode
    require_writable(Path(out))
    records: list[dict[str, Any]] = [
        {"job": command, "seconds": [seconds_of(*command.split()) for _ in range(ROUNDS)]} for command in QUICK_COMMANDS
    ]
    records.append(sweep_overhead())
    for record in records:
        print(f"{record['job']}: {statistics.median(record['seconds']):.3f} s")
    lines = json_lines([{"format_version": 1} | record | machine_fields() for record in records])
    write_files({"overheads.jsonl": lines}, Path(out))


if __name__ == "__main__":
    main(*sys.argv[1:])
