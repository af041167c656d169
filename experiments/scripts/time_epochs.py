"""Times epochs of 784-256-10 on Fashion-MNIST: `handgrad.train`, and a plain PyTorch loop with its data on the device.

python experiments/scripts/time_epochs.py IDX_FOLDER OUT_FOLDER [cpu|gpu] [ROUNDS]
"""

import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
from records import json_lines

import handgrad
from handgrad.bench.timing.record import machine_fields
from handgrad.system.folders import require_writable, write_files
from handgrad.system.hardware.host import cpu_count
from handgrad.system.workers import Worker, job_environment
from handgrad.training.data import Dataset, DataSource, read

EPOCHS, BATCH = 10, 256
PLAIN = "plain PyTorch"
CONTENDERS = {
    "cpu": [(PLAIN, "fp32"), ("jax", "fp32"), ("cpp", "fp32")],
    "gpu": [(PLAIN, "fp32"), (PLAIN, "bf16"), ("jax", "fp32"), ("triton", "bf16"), ("wmma", "bf16")],
}

Outcome = tuple[list[float], float | None]  # each epoch's seconds, and the accuracy at the end


def ours(folder: Path, device: str, backend: str, precision: str, seed: int) -> Outcome:
    options: dict[str, Any] = {"backend": backend, "precision": precision, "device": device, "seed": seed}
    with tempfile.TemporaryDirectory() as out:
        result = handgrad.train("784-256-10", folder, out=out, epochs=EPOCHS, batch=BATCH, quiet=True, **options)
    return [epoch["seconds"] for epoch in result.history], result.accuracy


def plain(folder: Path, device: str, _: str, precision: str, seed: int) -> Outcome:
    import torch
    from torch import nn

    place = "cuda" if device == "gpu" else "cpu"

    def tensors(part: Dataset | None) -> list[torch.Tensor]:
        assert part and part.y
        x, y = np.empty((len(part.x), 784), np.float32), np.empty((len(part.x), 1), np.int32)
        for rows, out in ((part.x, x), (part.y, y)):
            rows.take(np.arange(len(rows)), out)
        return [torch.from_numpy(x).to(place), torch.from_numpy(y[:, 0]).long().to(place)]

    data = read(DataSource(folder), "labels", lambda _: None)
    (x, y), (x_test, y_test) = tensors(data), tensors(data.test)
    x, x_test = ((rows - x.mean(0)) / x.std(0) for rows in (x, x_test))
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 10)).to(place)
    optimizer, seconds = torch.optim.Adam(model.parameters()), []
    for _epoch in range(EPOCHS):
        start = time.perf_counter()
        for picks in torch.randperm(len(x), device=place).split(BATCH):
            optimizer.zero_grad()
            with torch.autocast(place, torch.bfloat16, enabled=precision == "bf16"):
                loss = nn.functional.cross_entropy(model(x[picks]), y[picks])
            loss.backward()
            optimizer.step()
        loss.item()  # waits for the GPU
        seconds.append(time.perf_counter() - start)
    return seconds, (model(x_test).argmax(1) == y_test).float().mean().item()


def main(folder: str, out: str, device: str = "cpu", rounds: str = "3") -> None:
    import time_epochs  # by name, so that a worker can find these functions

    require_writable(Path(out))
    records: list[dict[str, Any]] = []
    for seed in range(int(rounds)):
        for backend, precision in CONTENDERS[device]:
            with Worker(job_environment(cpu_count(), device)) as worker:
                job = time_epochs.plain if backend == PLAIN else time_epochs.ours
                seconds, accuracy = worker.call(job, Path(folder), device, backend, precision, seed)
            way = {"backend": backend, "device": device, "precision": precision, "batch": BATCH, "seed": seed}
            records.append({"format_version": 1, **way, "seconds": seconds, "accuracy": accuracy, **machine_fields()})
    for contender in CONTENDERS[device]:
        runs = [record for record in records if (record["backend"], record["precision"]) == contender]
        median = statistics.median(seconds for run in runs for seconds in run["seconds"][1:])
        accuracies = ", ".join(f"{run['accuracy']:.2%}" for run in runs)
        print(f"{' in '.join(contender)}: {1000 * median:,.1f} ms an epoch after the first; accuracy {accuracies}")
    write_files({f"epochs-{device}.jsonl": json_lines(records)}, Path(out))


if __name__ == "__main__":
    main(*sys.argv[1:])
