"""Sets `handgrad memory` against the GPU, on PyTorch modules, Keras models and JAX steps.

python experiments/scripts/measure_models.py predict OUT_FOLDER SEED [NAME ...]
python experiments/scripts/measure_models.py measure OUT_FOLDER

`predict` needs no GPU, and writes models.jsonl. The seed draws the batches, so use one that no prediction has been
adjusted to. Names choose the jobs whose models' names contain them.

`measure` adds two runs to each job there that lacks them: a free one for its tensors, and one whose allocator is capped
at the predicted reserve. Jobs share the GPU, so the driver's count is kept only if the driver tells each process's own.
Both need torchvision, timm, transformers, flax and keras, and `predict` needs JAX's CUDA plug-in.
"""

import json
import random
import statistics
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any

from measure_memory import Room, driver_tells_processes
from records import json_lines

from handgrad.bench.estimate.job import loop_of
from handgrad.bench.estimate.measuring import measure_on_gpu
from handgrad.bench.estimate.models import CONVNETS, Request
from handgrad.bench.timing.record import machine_fields
from handgrad.errors import HandgradError
from handgrad.model import PRECISIONS
from handgrad.system.hardware.gpu import free_gpu_memory, require_gpu
from handgrad.system.hardware.host import cpu_count
from handgrad.system.workers import Worker, job_environment
from handgrad.vram.loop import BY_XLA, UPPER_BOUND, Loop

Record = dict[str, Any]
PATIENCE = 300  # seconds, for one run
IMAGE, BOTH, OWN = "3x224x224", ("fp32", "bf16"), (None,)
# A model, the shape of its input, a usual batch, and its precisions. The slowest to compile come first.
MODELS: list[tuple[str, str | None, int, tuple[str | None, ...]]] = [
    ("keras_convnet", None, 1024, BOTH),
    ("keras_attention", None, 128, BOTH),
    ("keras_lstm", None, 256, ("fp32",)),
    ("keras_bidirectional", None, 128, ("fp32",)),
    ("keras_gru", None, 256, ("bf16",)),
    ("jax_convnet", None, 256, OWN),
    ("jax_convnet_bf16", None, 256, OWN),
    ("jax_attention", None, 64, OWN),
    ("jax_attention_bf16", None, 64, OWN),
    ("jax_gru", None, 256, OWN),
    ("mnist-cnn", None, 4096, BOTH),
    ("cifar10-cnn", None, 2048, ("fp32", "fp16")),
    ("lenet", "1x32x32", 8192, ("fp32",)),
    ("small_unet", "3x128x128", 32, BOTH),
    ("resnet18", None, 64, BOTH),
    ("resnet50", None, 32, (*BOTH, "fp16")),
    ("mobilenet", IMAGE, 32, BOTH),
    ("vgg", IMAGE, 16, BOTH),
    ("convnext", IMAGE, 32, BOTH),
    ("vit", IMAGE, 48, BOTH),
    ("gpt2", "512", 4, BOTH),
    ("bert", "256", 16, BOTH),
    ("encoder", "256", 16, ("fp32", "fp16")),
    ("lstm", "200x256", 128, ("fp32", "fp16")),
    ("gru", "300x128", 64, ("fp32", "fp16")),
    ("embeddings", "26", 8192, BOTH),
]


def request_of(record: Record) -> Request:
    name = record["model"]
    model = name if name in CONVNETS or ":" in name else f"{Path(__file__).with_name('memory_models.py')}:{name}"
    return Request(model, record["batch"], input_shape=record["input"])


def prediction(record: Record) -> Record:
    model = request_of(record).open()
    footprint = model.footprint(loop_of(model, record["batch"], None, record["precision"]))
    return {"loop": model.way, "method": model.method, "predicted": footprint.sums()}


def predict(record: Record) -> None:
    with Worker(job_environment(1, "cpu"), timeout=PATIENCE) as worker:
        record |= worker.call(prediction, record)


def measurer() -> Callable[[Record], None]:
    require_gpu()
    room, has_totals, machine = Room(free_gpu_memory()), driver_tells_processes(), machine_fields()

    def measure(record: Record) -> None:
        loop, predicted = Loop(record["batch"], "adam", PRECISIONS[record["precision"] or "fp32"]), record["predicted"]
        is_xla, reserve = record["method"] in (BY_XLA, UPPER_BOUND), predicted["reserved_bytes"]
        # XLA takes its pool at the start, so its free run gets one that is three times too large.
        for run, cap in (("measured", 3 * reserve if is_xla else None), ("capped", reserve)):
            if run not in record:
                with room.taken(predicted["total_bytes"] - reserve + (cap or 2 * reserve)):
                    is_autotuned = is_xla and run == "measured"
                    figures = measure_on_gpu(request_of(record), loop, None, PATIENCE, cap, is_autotuned)
                record |= machine | {run: {k: v for k, v in figures.items() if has_totals or k != "total_bytes"}}

    return measure


def run_all(records: list[Record], run: Callable[[Record], None], file: Path) -> None:
    """The file is written after each job, so a run that is cut short can be continued."""

    def told(record: Record) -> Record:
        record.pop("reason", None)
        try:
            run(record)
        except HandgradError as error:
            record["reason"] = str(error)
        return record

    with ThreadPoolExecutor(cpu_count()) as pool:
        for job in as_completed([pool.submit(told, record) for record in records]):
            file.write_bytes(json_lines([record.copy() for record in records]))
            if reason := job.result().get("reason"):
                print(f"{job.result()['model']} in {job.result()['precision']}: {reason}", flush=True)


def table(records: list[Record]) -> str:
    """A job fits if it ran under the cap, and the driver then counted no more than the predicted total."""
    lines = ["| loop | jobs | measured | fit | tensors, median error | within 7% | worst |", "|---|" + "---:|" * 6]
    for loop in (*dict.fromkeys(record["loop"] for record in records), "all"):
        own = [record for record in records if loop in ("all", record["loop"])]
        pairs = [(r["predicted"]["tensor_bytes"], r["measured"]["tensor_bytes"]) for r in own if "measured" in r]
        errors = [abs(predicted / measured - 1) for predicted, measured in pairs]
        fit = sum(r["capped"].get("total_bytes", 0) <= r["predicted"]["total_bytes"] for r in own if "capped" in r)
        median, worst = (f"{pick(errors):.1%}" if errors else "" for pick in (statistics.median, max))
        cells = loop, len(own), len(errors), fit, median, sum(error <= 0.07 for error in errors), worst
        lines.append(f"| {' | '.join(map(str, cells))} |")
    return "\n".join(lines)


def drawn(seed: str) -> list[Record]:
    """Each batch is between half and twice the usual one."""
    chance = random.Random(seed)
    return [
        {"format_version": 1, "model": name, "input": shape, "batch": rows, "precision": precision}
        for name, shape, batch, precisions in MODELS
        for precision in precisions
        for rows in [round(batch * 2 ** chance.uniform(-1, 1))]
    ]


def main(phase: str, out: str, seed: str = "0", *names: str) -> int:
    file = Path(out) / "models.jsonl"
    if phase == "predict":
        file.parent.mkdir(parents=True, exist_ok=True)
        records = [job for job in drawn(seed) if any(part in job["model"] for part in names or [""])]
        run_all(records, predict, file)
    else:
        records = [json.loads(line) for line in file.read_text().splitlines()]
        run_all(records, measurer(), file)
        print(table(records))
    return int(any("reason" in record for record in records))


if __name__ == "__main__":
    import measure_models  # under this name, a worker finds the functions that it is sent

    if sys.argv[1:2] not in (["predict"], ["measure"]) or not sys.argv[2:]:
        raise SystemExit(__doc__)
    sys.exit(measure_models.main(*sys.argv[1:]))
