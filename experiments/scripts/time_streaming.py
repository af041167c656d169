"""Times training from a large npy file: streamed and resident, by `handgrad.train` and, on a GPU, by PyTorch.

python experiments/scripts/time_streaming.py DATA_FOLDER OUT_FOLDER [ROWS] [LAYER_SIZES] [BATCH]

The file is made in DATA_FOLDER if it is not there: 20 GB by default. Each contender has a process of its own, and its
figure is its median epoch after the first. What has been timed is saved after Ctrl-C too.
"""

import ctypes
import itertools
import mmap
import statistics
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from large_file import LEFT_OUT, Files, make_data, train_unsaved
from records import json_lines

from handgrad.bench.check.schedule import Runner
from handgrad.bench.timing.record import machine_fields
from handgrad.system.folders import require_writable, write_files
from handgrad.system.hardware.gpu import find_gpu
from handgrad.system.hardware.host import cpu_count, own_memory
from handgrad.system.workers import Worker, job_environment

EPOCHS = 4
LONGEST_STRETCH = 4.0  # seconds after which PyTorch's epoch is cut short


def cached_share(path: Path) -> float:
    """Of the file's pages that are in the page cache."""
    mapped = np.memmap(path, mode="r")
    flags = np.zeros(-(-len(mapped) // mmap.PAGESIZE), np.uint8)
    if ctypes.CDLL(None).mincore(*map(ctypes.c_void_p, (mapped.ctypes.data, len(mapped), flags.ctypes.data))):
        raise OSError("mincore failed")
    return float((flags & 1).mean())


def with_peak_ram(job: Callable[..., dict[str, Any]], *arguments: Any) -> dict[str, Any]:
    peak, done = 0, threading.Event()

    def watch() -> None:
        nonlocal peak
        while not done.wait(0.05):
            peak = max(peak, own_memory())

    threading.Thread(target=watch, daemon=True).start()
    outcome = job(*arguments)
    done.set()
    return outcome | {"peak_ram_bytes": peak}


def ours(files: Files, sizes: list[int], batch: int, runner: Runner, stream: bool) -> dict[str, Any]:
    result = train_unsaved(files, sizes, **vars(runner), stream=stream, epochs=EPOCHS, batch=batch, lr=1e-4, quiet=True)
    columns = {name: [epoch[name] for epoch in result.history] for name in ("samples_per_second", "wait_share")}
    return columns | {"accuracy": result.accuracy}


class Batches:
    """A whole batch is one item. A worker gathers it straight into the shared memory that it is sent back in.

    With no workers, all of PyTorch's threads gather it straight into pinned memory.
    """

    def __init__(self, files: Files) -> None:
        self.x, self.y = np.load(files[0], mmap_mode="c"), np.load(files[1])

    def __getitem__(self, rows: list[int]) -> Any:
        import torch

        if torch.utils.data.get_worker_info():
            x = torch.empty(0).set_(torch.UntypedStorage._new_shared(len(rows) * self.x[0].nbytes)).view(len(rows), -1)
            np.take(self.x, rows, axis=0, out=x.numpy(), mode="clip")
        else:
            x = torch.empty((len(rows), self.x.shape[1]), pin_memory=True)
            torch.index_select(torch.from_numpy(self.x), 0, torch.tensor(rows), out=x)
        return x, torch.from_numpy(self.y[rows])


def pytorch(files: Files, sizes: list[int], batch: int, workers: int | None) -> dict[str, Any]:
    """bf16 autocast and fused Adam. The loader runs on across epochs, and copies have a stream of their own.

    With `workers` None, the data is resident. A stretch that is cut short still takes more batches than the workers
    can have made ahead.
    """
    import torch
    from torch import nn

    data = Batches(files)
    rows, copies = len(data.y) - LEFT_OUT, torch.cuda.Stream()
    orders = [picks for _ in range(EPOCHS) for picks in torch.randperm(rows).split(batch)]
    if workers is not None:
        lists, dataset = [picks.tolist() for picks in orders], data
        batches: Any = iter(
            torch.utils.data.DataLoader(dataset, None, sampler=lists, num_workers=workers, pin_memory=True)  # type: ignore[arg-type]
        )
    else:
        x, y = torch.empty(data.x.shape, device="cuda"), torch.from_numpy(data.y).cuda()
        with ThreadPoolExecutor(cpu_count()) as pool:
            pieces = zip(x.split(1000), np.split(data.x, range(1000, len(x), 1000)), strict=True)
            list(pool.map(lambda pair: pair[0].copy_(torch.from_numpy(np.array(pair[1]))), pieces))
        batches = ((x[picks], y[picks]) for picks in [picks.cuda() for picks in orders])
    layers = [part for pair in itertools.pairwise(sizes) for part in (nn.Linear(*pair, device="cuda"), nn.ReLU())]
    model, rates = nn.Sequential(*layers[:-1]), []
    optimizer = torch.optim.Adam(model.parameters(), 1e-4, fused=True)
    for _ in range(EPOCHS):
        began, done = time.perf_counter(), 0
        for steps, pair in enumerate(itertools.islice(batches, len(orders) // EPOCHS)):
            with torch.cuda.stream(copies):
                inputs, labels = (tensor.cuda(non_blocking=True) for tensor in pair)
            torch.cuda.current_stream().wait_stream(copies)
            for tensor in (inputs, labels):
                tensor.record_stream(torch.cuda.current_stream())
            optimizer.zero_grad()
            with torch.autocast("cuda", torch.bfloat16):
                loss = nn.functional.cross_entropy(model(inputs), labels)
            loss.backward()
            optimizer.step()
            done += len(inputs)
            if steps >= 2 * (workers or 0) and time.perf_counter() - began > LONGEST_STRETCH:
                break
        torch.cuda.synchronize()
        rates.append(done / (time.perf_counter() - began))
    return {"samples_per_second": rates}


def main(folder: str, out: str, rows: str = "500000", layers: str = "10000-30000-10", batch: str = "8192") -> None:
    import time_streaming as here  # by name, so that a worker can find these functions

    for path in (folder, out):
        require_writable(Path(path))
    sizes, records = [int(size) for size in layers.split("-")], []
    whole, tenth = (make_data(Path(folder), count, sizes) for count in (int(rows), int(rows) // 10))
    counts = sorted({0, max(1, cpu_count() // 4), max(1, cpu_count() // 2), max(1, cpu_count() - 2)})
    runner = Runner("triton", "gpu", "bf16") if find_gpu() else Runner("cpp", "cpu", "fp32")
    contenders: dict[str, tuple[Any, ...]] = {
        f"{runner.backend}, streamed": (here.ours, whole, runner, True),
        f"{runner.backend}, resident": (here.ours, whole, runner, False),
        f"{runner.backend}, streamed, a tenth of the rows": (here.ours, tenth, runner, True),
    }
    if runner.device == "gpu":
        contenders["PyTorch, resident"] = (here.pytorch, whole, None)
        contenders |= {f"PyTorch, DataLoader with {count} workers": (here.pytorch, whole, count) for count in counts}
    try:
        for name, (job, files, *options) in contenders.items():
            record: dict[str, Any] = {"format_version": 1, "contender": name, "network": layers, "batch": int(batch)}
            record |= {"file_bytes": files[0].stat().st_size, "cached_share": cached_share(files[0])}
            with Worker(job_environment(cpu_count())) as worker:
                record |= worker.call(here.with_peak_ram, job, files, sizes, int(batch), *options)
            records.append(record | machine_fields())
            print(
                f"{name}: {statistics.median(record['samples_per_second'][1:]):,.0f} samples/s, "
                f"{record['peak_ram_bytes'] / 2**30:.2f} GiB of RAM, {record['cached_share']:.0%} in the page cache",
                flush=True,
            )
    finally:
        write_files({f"streaming-{runner.device}.jsonl": json_lines(records)}, Path(out))


if __name__ == "__main__":
    main(*sys.argv[1:])
