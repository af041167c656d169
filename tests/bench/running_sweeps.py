"""Starts a sweep in a process of its own, and watches its records."""

import itertools
import subprocess
import sys
import time

# Measuring a CPU's ceilings takes longer than the whole sweep.
WITHOUT_CEILINGS = """
from handgrad.bench.timing.timer import Timer
from handgrad.cli.app import main
Timer._measure_ceilings = lambda *_: None
main()
"""


def start(folder, *arguments):
    (folder / "sweep.yaml").write_text("network: 7\nn: 16\nbackend: numpy\nthreads: 1\nbatch: [1, 2, 3, 4, 5, 6]")
    command = [sys.executable, "-c", WITHOUT_CEILINGS, "sweep", "sweep.yaml", *arguments]
    return subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def await_records(process, folder, count):
    path = folder / "results.jsonl"
    while not path.exists() or path.read_bytes().count(b"\n") < count:
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.02)


def assert_took_turns(records):
    spans = sorted((record.started, record.finished) for record in records)
    assert all(earlier[1] <= later[0] for earlier, later in itertools.pairwise(spans))
