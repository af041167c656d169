"""Sets `handgrad memory` against the GPU, on random configurations.

python experiments/scripts/measure_memory.py OUT_FOLDER SEED [COUNT] [BACKENDS]

Use a seed that no model has been adjusted to. Our back ends run with their predicted total as --vram, so one that runs
out there is a "fits" that failed. A back end without fp32 takes fp16 in its place.

Runs share the GPU if the driver tells each process's memory. If it does not, as in a container, they go one at a time,
and nothing else may use the GPU meanwhile. A run that hangs is a failure, whose record has its stacks. Ctrl-C saves
the runs that have ended, and names those under way.
"""

import contextlib
import itertools
import os
import random
import statistics
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any

import psutil
from records import json_lines

from handgrad.backends import BACKENDS
from handgrad.bench.estimate.measuring import measure_on_gpu
from handgrad.bench.estimate.models import Request
from handgrad.bench.timing.record import machine_fields
from handgrad.errors import HandgradError
from handgrad.model import PRECISIONS
from handgrad.system.folders import require_writable, write_files
from handgrad.system.hardware.gpu import free_gpu_memory, nvml_handle, require_gpu
from handgrad.system.hardware.host import cpu_count
from handgrad.vram.loop import Loop
from handgrad.vram.run import MODELLED
from handgrad_native.driver import gpu_context

PATIENCE = 120  # seconds, for one run
TRACING = threading.Lock()  # PyTorch's fake tensors share their caches among threads


def drawn(chance: random.Random) -> dict[str, Any]:
    """Every size is uniform in its logarithm."""
    widths = [round(2 ** chance.uniform(5, 13.5)) for _ in range(chance.randint(1, 5))]
    return {
        "net": "-".join(map(str, [*widths, round(2 ** chance.uniform(0, 10))])),
        "batch": round(2 ** chance.uniform(0, 16)),
        "optimizer": chance.choice(["sgd", "adam"]),
        "precision": chance.choice(["fp32", "bf16"]),
    }


def driver_tells_processes() -> bool:
    import pynvml

    with gpu_context():
        running = pynvml.nvmlDeviceGetComputeRunningProcesses(nvml_handle())
    return any(process.pid == os.getpid() and process.usedGpuMemory for process in running)


class Room:
    """The GPU's memory, shared among threads. A job that needs more than there is gets all of it."""

    def __init__(self, nbytes: int) -> None:
        self._whole, self._free, self._changed = nbytes, nbytes, threading.Condition()

    @contextlib.contextmanager
    def taken(self, nbytes: int) -> Iterator[None]:
        nbytes = min(nbytes, self._whole)
        with self._changed:
            self._changed.wait_for(lambda: self._free >= nbytes)
            self._free -= nbytes
        try:
            yield
        finally:
            with self._changed:
                self._free += nbytes
                self._changed.notify_all()


def compared(configuration: dict[str, Any], backend: str, room: Room) -> dict[str, Any]:
    if configuration["precision"] not in BACKENDS[backend].precisions:
        configuration = configuration | {"precision": "fp16"}
    request, precision = Request(configuration["net"], configuration["batch"], backend), configuration["precision"]
    loop = Loop(configuration["batch"], configuration["optimizer"], PRECISIONS[precision], require_gpu().limits)
    with TRACING:
        predicted = request.open().footprint(loop)
    record = {"format_version": 1, **configuration, "backend": backend, "predicted": predicted.sums()}
    try:
        with room.taken(2 * predicted.total_bytes):
            return record | {"measured": measure_on_gpu(request, loop, None, PATIENCE)}
    except HandgradError as error:
        return record | {"measured": None, "reason": str(error), "details": getattr(error, "__notes__", [])}


def table(records: list[dict[str, Any]]) -> str:
    lines = ["| back end | runs | failed | tensors, median | worst | total, median | worst |", "|---|" + "---:|" * 6]
    for backend in dict.fromkeys(record["backend"] for record in records):
        own = [record for record in records if record["backend"] == backend]
        done, cells = [record for record in own if record["measured"]], []
        for name in ("tensor_bytes", "total_bytes"):
            errors = [abs(record["predicted"][name] / record["measured"][name] - 1) for record in done]
            cells += [f"{statistics.median(errors):.1%}", f"{max(errors):.1%}"] if errors else ["", ""]
        lines.append(f"| {' | '.join([f'`{backend}`', str(len(own)), str(len(own) - len(done)), *cells])} |")
    return "\n".join(lines)


def main(out: str, seed: str, count: str = "40", backends: str = ",".join((*MODELLED, "torch"))) -> None:
    require_gpu()
    require_writable(Path(out))
    chance, machine, records = random.Random(int(seed)), machine_fields(), []
    cases = list(itertools.product([drawn(chance) for _ in range(int(count))], backends.split(",")))
    pool, room = ThreadPoolExecutor(cpu_count() if driver_tells_processes() else 1), Room(free_gpu_memory())
    runs = {pool.submit(compared, case[0], case[1], room): case for case in cases}
    try:
        for run in as_completed(runs):
            print(run.result(), flush=True)
            records.append(run.result() | {"seed": int(seed)} | machine)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        write_files({"accuracy.jsonl": json_lines(records)}, Path(out))
        print(table(records), *(f"Not finished: {case}" for run, case in runs.items() if run.running()), sep="\n")
        for worker in psutil.Process().children():  # they ignore Ctrl-C, and the pool's threads wait for them
            with contextlib.suppress(psutil.NoSuchProcess):
                worker.kill()


if __name__ == "__main__":
    main(*sys.argv[1:])
