"""Sets `handgrad memory` against the GPU, on PyTorch modules, Keras models and JAX steps.

python experiments/scripts/measure_models.py OUT_FOLDER [DEVICE [NAME ...]]

It needs torchvision, timm, transformers, flax, keras and flatbuffers. Each job runs twice: once freely, for its
tensors, and once with its allocator capped at the predicted reserve, which is the least budget that it is said to
fit. Jobs share the GPU, so the driver's count is kept only if the driver tells each process's own. With `cpu` as the
device, each job takes steps on two rows there, and nothing is measured. Names choose the jobs whose models' names
contain them.
"""

import statistics
import sys
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import replace
from pathlib import Path
from typing import Any

from measure_memory import Room, driver_tells_processes
from records import json_lines

from handgrad.bench.estimate.job import loop_of
from handgrad.bench.estimate.measuring import measure_on_gpu, run_model
from handgrad.bench.estimate.models import CONVNETS, Request
from handgrad.bench.timing.record import machine_fields
from handgrad.errors import HandgradError
from handgrad.system.folders import require_writable, write_files
from handgrad.system.hardware.gpu import free_gpu_memory, require_gpu
from handgrad.system.hardware.host import cpu_count
from handgrad.system.workers import Worker
from handgrad.vram.footprint import H100, Footprint
from handgrad.vram.loop import Loop
from handgrad_native.blocks import Limits

PATIENCE = 300  # seconds, for one run
IMAGE, BOTH, OWN = "3x224x224", ("fp32", "bf16"), (None,)
# A model, the shape of its input, the batch, and its precisions. The slowest to compile come first.
MODELS: list[tuple[str, str | None, int, tuple[str | None, ...]]] = [
    ("keras_convnet", None, 1024, BOTH),
    ("keras_attention", None, 128, BOTH),
    ("keras_lstm", None, 256, BOTH),
    ("jax_convnet", None, 256, OWN),
    ("jax_convnet_bf16", None, 256, OWN),
    ("jax_attention", None, 64, OWN),
    ("jax_attention_bf16", None, 64, OWN),
    ("jax_gru", None, 256, OWN),
    ("mnist-cnn", None, 4096, BOTH),
    ("cifar10-cnn", None, 2048, ("fp32", "fp16")),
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


def predicted(request: Request, precision: str | None, limits: Limits) -> tuple[Loop, Footprint, str]:
    model = request.open()
    loop = replace(loop_of(model, request.rows, None, precision), limits=limits)
    return loop, model.footprint(loop), model.method


def rehearsed(request: Request, loop: Loop) -> None:
    run_model(replace(request, batch=2).open(with_values=True), replace(loop, batch=2), None, "cpu", None)


def compared(name: str, shape: str | None, batch: int, precision: str | None, room: Room | None) -> dict[str, Any]:
    """With no room, it runs on the CPU."""
    model = name if name in CONVNETS else f"{Path(__file__).with_name('memory_models.py')}:{name}"
    request = Request(model, batch, input_shape=shape)
    record: dict[str, Any] = {"format_version": 1, "model": name, "batch": batch, "precision": precision}
    try:
        with Worker({"JAX_PLATFORMS": "cpu"}, timeout=PATIENCE) as worker:
            loop, footprint, method = worker.call(predicted, request, precision, require_gpu().limits if room else H100)
            record |= {"method": method, "predicted": footprint.sums()}
            if room is None:
                worker.call(rehearsed, request, loop)
                return record
        with room.taken(2 * footprint.total_bytes):
            record["measured"] = measure_on_gpu(request, loop, None, PATIENCE)
            record["capped"] = measure_on_gpu(request, loop, None, PATIENCE, cap=footprint.reserved_bytes)
    except HandgradError as error:
        record["reason"] = str(error)
    return record


def table(records: list[dict[str, Any]]) -> str:
    lines = [
        "| method | jobs | measured | ran under the cap | tensors, median error | within 7% |",
        "|---|" + "---:|" * 5,
    ]
    for method in (*dict.fromkeys(record.get("method", "not traced") for record in records), "all"):
        own = [record for record in records if method in ("all", record.get("method", "not traced"))]
        errors = [
            abs(r["predicted"]["tensor_bytes"] / r["measured"]["tensor_bytes"] - 1) for r in own if "measured" in r
        ]
        median, close = f"{statistics.median(errors):.1%}" if errors else "", sum(error <= 0.07 for error in errors)
        lines.append(
            f"| {method} | {len(own)} | {len(errors)} | {sum('capped' in r for r in own)} | {median} | {close} |"
        )
    return "\n".join(lines)


def main(out: str, device: str = "gpu", *names: str) -> int:
    require_writable(Path(out))
    room = Room(free_gpu_memory()) if device == "gpu" and require_gpu() else None
    has_totals, machine, records = room and driver_tells_processes(), machine_fields(), []
    chosen = [model for model in MODELS if any(name in model[0] for name in names or [""])]
    with ThreadPoolExecutor(cpu_count()) as pool:
        runs = [pool.submit(compared, *model[:3], precision, room) for model in chosen for precision in model[3]]
        for run in as_completed(runs):
            record = run.result()
            for figures in (record.get(key, {}) for key in ("measured", "capped") if not has_totals):
                figures.pop("total_bytes", None)
            print(record, flush=True)
            records.append(record | machine)
    write_files({"models.jsonl": json_lines(records)}, Path(out))
    print(table(records))
    return int(any("reason" in record for record in records))


if __name__ == "__main__":
    import measure_models  # under this name, a worker finds the functions that it is sent

    sys.exit(measure_models.main(*sys.argv[1:]))
