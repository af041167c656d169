"""The ready workloads, and the back end for a device. A preset's name says what it aims at, and no verdict reads it."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from handgrad.backends import BACKENDS
from handgrad.model import ITEMSIZES, PRECISIONS
from handgrad.system.hardware.architecture import tensor_types
from handgrad.system.hardware.gpu import Gpu

_CLASSES = 16
_WIDE_FROM = 5 * 2**30  # bytes of a GPU that holds the wide layers five times over


@dataclass(frozen=True)
class Preset:
    widths: tuple[int, ...]  # without the classes
    batch: int
    batches: int  # in the data set
    dtype: type = np.uint8
    streams: bool = False


# At 8192 columns a matmul's loop dwarfs its epilogue. At the largest batch, the optimizer, the head and the scaling of
# x move about 11 GB a step beside 62 TFLOP of matmuls: a twentieth of the time on an H100.
_WIDE = (4096, 8192, 8192, 8192)
_TINY = Preset((32, 32, 32, 32), 16, 1024)
_ON_GPU = {
    "compute": Preset(_WIDE, 65_536, 1),
    "memory": Preset(_WIDE, 16, 256),  # every weight goes through the optimizer, for the sake of 16 rows
    "launch": _TINY,
    "input": Preset((8192, 64), 4096, 4, np.float32, streams=True),  # 128 MiB a step, for little arithmetic
}
_ON_CPU = {
    "compute": Preset((512, 1024, 1024), 2048, 1),
    "memory": Preset((2048, 2048, 2048, 2048), 4, 64),
    "launch": replace(_TINY, widths=(16, 16, 16, 16), batch=4),
    "input": Preset((4096,), 1024, 8, np.float32, streams=True),
}
PRESETS = tuple(_ON_GPU)


def preset_for(name: str, gpu: Gpu | None, precision: str) -> Preset:
    """GPUs of 5 GiB or more get the same networks, so that their samples can be compared."""
    if gpu is None:
        return _ON_CPU[name]
    preset = _ON_GPU[name]
    if preset.widths != _WIDE:
        return preset
    row_bytes = 2**16 * ITEMSIZES[PRECISIONS[precision].operand]  # more than a row's activations take
    most_rows = 1 << max(0, (gpu.memory_bytes // 8 // row_bytes).bit_length() - 1)
    widths = _WIDE if gpu.memory_bytes >= _WIDE_FROM else tuple(width // 2 for width in _WIDE)
    return replace(preset, widths=widths, batch=min(preset.batch, most_rows))


def preset_options(preset: Preset) -> dict[str, Any]:
    """Returns options of `train`. It uses momentum, whose state keeps the last bits of the gradients for the checks."""
    shape, random = (preset.batch * preset.batches, preset.widths[0]), np.random.default_rng(0)
    x: np.ndarray = random.integers(256, size=shape, dtype=np.uint8).astype(preset.dtype, copy=False)
    return {
        "network": "-".join(map(str, (*preset.widths, _CLASSES))),
        "data": x,
        "labels": x[:, :_CLASSES].argmax(1),
        "batch": preset.batch,
        "stream": preset.streams,
        "optimizer": "momentum",
        "lr": 1e-4,
    }


def back_end_for(gpu: Gpu | None, backend: str | None, precision: str | None, has_triton: bool) -> tuple[str, str]:
    """Returns a back end and a precision, by default those that load the device most. Triton needs capability 8.0."""
    if gpu is None or not tensor_types(gpu.name, gpu.capability):
        heaviest = "fp32"
    else:
        heaviest = "bf16" if gpu.capability >= 80 else "fp16"
    if backend is None:
        backend = "triton" if has_triton and heaviest == "bf16" and precision in (None, "bf16", "fp16") else "jax"
    offered = BACKENDS[backend].precisions
    return backend, precision or (heaviest if heaviest in offered else offered[0])
