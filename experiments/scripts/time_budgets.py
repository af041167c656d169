"""Times a step of `handgrad.train` under each budget: the curve of memory against time.

python experiments/scripts/time_budgets.py DATA_FOLDER OUT_FOLDER [BUDGETS] [BACKEND] [ROWS] [LAYER_SIZES] [BATCH]

The file is that of time_streaming.py. A bare number among the budgets is a micro-batch, with no budget. Each budget
has a process of its own, and is set against the run with none: by the median epoch after the first, and by how far its
weights end from that run's, as a share of how far those moved. What has been timed is saved after Ctrl-C too.
"""

import statistics
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from large_file import Files, make_data, train_unsaved
from matplotlib.figure import Figure as Canvas
from records import json_lines

import handgrad
from handgrad.bench.timing.record import machine_fields
from handgrad.report.style import COLOURS, backend_label
from handgrad.system.figures import png_of, tidy
from handgrad.system.folders import require_writable, write_files
from handgrad.system.hardware.gpu import find_gpu, nvml_handle
from handgrad.system.hardware.host import cpu_count
from handgrad.system.workers import Worker, job_environment
from handgrad.vram.plan import MemoryPlan

EPOCHS, SAMPLED = 3, 97  # every 97th weight is compared


def watching_the_gpu() -> Callable[[], int | None]:
    """Gives the peak rise in what the driver counts. Nothing else may use the GPU meanwhile.

    A pool and a context only grow, so a few readings are enough, and more might hold up the run's calls to the driver.
    """
    if not find_gpu():
        return lambda: None
    import pynvml

    handle, done = nvml_handle(), threading.Event()
    peak = before = pynvml.nvmlDeviceGetMemoryInfo(handle).used

    def read() -> None:
        nonlocal peak
        peak = max(peak, pynvml.nvmlDeviceGetMemoryInfo(handle).used)

    def watch() -> None:
        while not done.wait(1):
            read()

    def stop() -> int:
        done.set()
        read()
        return peak - before

    threading.Thread(target=watch, daemon=True).start()
    return stop


def trained(files: Files, sizes: list[int], options: dict[str, Any]) -> tuple[dict[str, Any], Any]:
    peak = watching_the_gpu()
    result = train_unsaved(files, sizes, **options)
    record = options | {"plan": result.plan, "peak_card_bytes": peak()}
    record["peak_tensor_bytes"] = (sys.modules["jax"].devices()[0].memory_stats() or {}).get("peak_bytes_in_use")
    record["step_seconds"] = [result.batch / epoch["samples_per_second"] for epoch in result.history]
    record |= {name: [epoch[name] for epoch in result.history] for name in ("training_loss", "wait_share")}
    return record, sampled(result.params)


def sampled(params: dict[str, np.ndarray]) -> np.ndarray:
    return np.concatenate([values.ravel()[::SAMPLED] for values in params.values()])


def picture(records: list[dict[str, Any]]) -> bytes:
    """The first record is the run with no budget."""
    canvas = Canvas(figsize=(8, 4), layout="constrained")
    panel, free = canvas.subplots(), step_seconds(records[0])
    budgets = sorted((r for r in records if "micro_batch" not in r), key=lambda r: r["peak_card_bytes"])
    places = [(r["peak_card_bytes"] / 2**30, 1000 * step_seconds(r)) for r in budgets]
    panel.plot(*zip(*places, strict=True), color=COLOURS[records[0]["backend"]], marker="o")
    for record, place in zip(budgets, places, strict=True):
        words = f"{record['vram'] or 'no budget'}\n{step_seconds(record) / free:.2f}×"
        panel.annotate(words, place, (6, 6), textcoords="offset points", fontsize=9)
    panel.set_xscale("log", base=2)
    panel.xaxis.set_major_formatter("{x:g}")
    panel.margins(0.15, 0.25)
    panel.set(xlabel="peak memory as the driver counts it, GiB", ylabel="a step, ms", ylim=(0, None))
    facts: dict[str, Any] = records[0] | {"backend": backend_label(records[0]["backend"])}
    panel.set_title("{network} at batch {batch:,}, {backend} in {precision}: {hardware[gpu]}".format(**facts), size=10)
    tidy(panel)
    return png_of(canvas)


def step_seconds(record: dict[str, Any]) -> float:
    return statistics.median(record["step_seconds"][1:])


def main(
    folder: str,
    out: str,
    budgets: str = "4GB,4096,2GB,8GB,16GB",
    backend: str = "jax",
    rows: str = "500000",
    layers: str = "10000-30000-10",
    batch: str = "65536",
) -> None:
    import time_budgets as here  # by name, so that a worker can find these functions

    for path in (folder, out):
        require_writable(Path(path))
    sizes, records = [int(size) for size in layers.split("-")], list[dict[str, Any]]()
    files = make_data(Path(folder), int(rows), sizes)
    options: dict[str, Any] = {"backend": backend, "precision": "bf16" if find_gpu() else "fp32", "batch": int(batch)}
    options |= {"epochs": EPOCHS, "lr": 1e-4}
    first = sampled(handgrad.mlp(sizes).init())
    try:
        for budget in ("", *budgets.split(",")):
            limit = {"micro_batch": int(budget)} if budget.isdigit() else {"vram": budget or None}
            with Worker(job_environment(cpu_count())) as worker:
                record, last = worker.call(here.trained, files, sizes, options | limit)
            seconds = step_seconds(record)
            if not budget:
                free_seconds, free_last = seconds, last
            record["distance"] = float(np.linalg.norm(last - free_last) / np.linalg.norm(free_last - first))
            records.append({"format_version": 1, "network": layers, "rows": int(rows)} | record | machine_fields())
            peak = f", {record['peak_card_bytes'] / 2**30:.2f} GiB" if record["peak_card_bytes"] else ""
            print(
                f"{budget or 'no budget'}: {1000 * seconds:,.1f} ms a step, {seconds / free_seconds:.2f}×{peak}, "
                f"weights {record['distance']:.1e} away; {MemoryPlan(**record['plan'])}",
                flush=True,
            )
    finally:
        figures = {"budgets.png": picture(records)} if records and records[0]["peak_card_bytes"] else {}
        write_files({"budgets.jsonl": json_lines(records), **figures}, Path(out))


if __name__ == "__main__":
    main(*sys.argv[1:])
