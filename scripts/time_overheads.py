"""Sweeps 500 small cells into a new folder, and prints what a cell costs besides its thirty samples."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

from handgrad.sweeping.results import timed_results
from handgrad.timing.record import PHASES

# One back end, so that no two cells share a reference.
GRID = """
network: [1, 2, 4, 7, 9, 11, 13, 16, 17, 18]
n: [32, 48, 64, 96, 128]
batch: [1, 2, 3, 4, 8, 12, 16, 24, 32, 64]
backend: numpy
"""


def main(*overrides: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        (config := Path(folder, "sweep.yaml")).write_text(GRID)
        start = time.perf_counter()
        subprocess.run([sys.executable, "-m", "handgrad", "sweep", config, *overrides, "--out", folder], check=True)
        seconds, records = time.perf_counter() - start, timed_results(Path(folder))
    sampling = sum(sum(r.samples(phase)) * r.calls_per_sample[phase] for r in records for phase in PHASES) / 1000
    cells = len(records)
    print(f"{cells} cells in {seconds:.0f} s: {(seconds - sampling) / cells:.3f} s a cell besides its samples")


if __name__ == "__main__":
    main(*sys.argv[1:])
