"""Trains 784-256-10 on Fashion-MNIST at several batch sizes, and plots the accuracy and the speed of each.

python experiments/scripts/compare_batches.py IDX_FOLDER OUT_FOLDER [cpu|gpu] [SEEDS]
"""

import itertools
import math
import statistics
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from records import json_lines

import handgrad
from handgrad.bench.check.schedule import Runner
from handgrad.bench.timing.record import machine_fields
from handgrad.report.style import backend_label
from handgrad.system.figures import png_of, tidy
from handgrad.system.folders import require_writable, write_files

EPOCHS, BATCHES = 10, (32, 128, 512, 2048, 8192, 30000)
RUNNERS = {"cpu": Runner("jax", "cpu", "fp32"), "gpu": Runner("triton", "gpu", "bf16")}
RATES: dict[str, Callable[[int], float]] = {  # Adam's
    "0.001": lambda _: 1e-3,
    "0.001 × √(batch ÷ 256)": lambda batch: 1e-3 * math.sqrt(batch / 256),
}

Record = dict[str, Any]


def run(folder: Path, runner: Runner, batch: int, rule: str, seed: int) -> Record:
    options = {**vars(runner), "batch": batch, "lr": RATES[rule](batch), "seed": seed}
    with tempfile.TemporaryDirectory() as out:
        result = handgrad.train("784-256-10", folder, out=out, epochs=EPOCHS, quiet=True, **options)
    by_epoch = {name: [epoch[name] for epoch in result.history] for name in ("accuracy", "samples_per_second")}
    return {"format_version": 1, **options, "rule": rule, **by_epoch, **machine_fields()}


def accuracies(records: list[Record], batch: int, rule: str) -> list[float]:
    return [100 * record["accuracy"][-1] for record in records if (record["batch"], record["rule"]) == (batch, rule)]


def speeds(records: list[Record], batch: int) -> list[float]:
    """One for each run, in thousands of samples a second. The first epoch has the compiling."""
    return [statistics.median(r["samples_per_second"][1:]) / 1000 for r in records if r["batch"] == batch]


def picture(records: list[Record]) -> bytes:
    canvas = Figure(figsize=(9, 3.8), layout="constrained")
    left, right = canvas.subplots(1, 2, sharex=True)
    curves = [
        (left, [accuracies(records, batch, rule) for batch in BATCHES], colour, marker, f"rate {rule}")
        for rule, colour, marker in zip(RATES, ("#0072B2", "#D55E00"), "os", strict=True)
    ]
    curves.append((right, [speeds(records, batch) for batch in BATCHES], "#009E73", "o", "both rates"))
    for panel, runs, colour, marker, label in curves:
        panel.plot(BATCHES, [statistics.median(values) for values in runs], color=colour, marker=marker, label=label)
        panel.fill_between(BATCHES, list(map(min, runs)), list(map(max, runs)), color=colour, alpha=0.2, linewidth=0)
    left.set_ylabel(f"test accuracy after {EPOCHS} epochs, %")
    right.set(ylabel="thousands of samples a second", ylim=(0, None))
    for panel in (left, right):
        panel.set(xlabel="batch", xscale="log")
        panel.set_xticks(BATCHES, [f"{batch:,}" for batch in BATCHES])
        panel.minorticks_off()
        tidy(panel)
        panel.legend(frameon=False)
    way = f"{backend_label(records[0]['backend'])} in {records[0]['precision']} on the {records[0]['device'].upper()}"
    canvas.suptitle(f"Fashion-MNIST, 784-256-10, Adam, {way}: the median and range of the runs", fontsize=11)
    return png_of(canvas)


def main(folder: str, out: str, device: str = "cpu", seeds: str = "5") -> None:
    require_writable(Path(out))
    records = []
    for seed, rule, batch in itertools.product(range(int(seeds)), RATES, BATCHES):  # so a slow spell hits every batch
        records.append(run(Path(folder), RUNNERS[device], batch, rule, seed))
        print(f"seed {seed}, rate {rule}, batch {batch}: {records[-1]['accuracy'][-1]:.2%}", file=sys.stderr)
    write_files({f"batches-{device}.jsonl": json_lines(records), f"batches-{device}.png": picture(records)}, Path(out))
    for batch in BATCHES:
        runs = [accuracies(records, batch, rule) for rule in RATES]
        scores = ", ".join(f"{statistics.median(run):.1f}% ({min(run):.1f} to {max(run):.1f})" for run in runs)
        print(f"batch {batch:,}: {scores}; {1000 * statistics.median(speeds(records, batch)):,.0f} samples/s")


if __name__ == "__main__":
    main(*sys.argv[1:])
