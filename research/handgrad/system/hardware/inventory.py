"""Every NVIDIA GPU of this machine, numbered as nvidia-smi numbers them, and which of them CUDA offers.

A broken driver can crash or hang whoever asks it, so `ask_nvml` and `ask_cuda` are meant for a worker process.
"""

import contextlib
import re
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from handgrad.system.hardware.catalogue import capability_of
from handgrad.system.hardware.gpu import cuda_devices, describe_device, start_cuda


@dataclass(frozen=True)
class ListedGpu:
    """None is a reading that the GPU or its driver does not give."""

    index: int | None  # nvidia-smi's
    name: str | None = None
    uuid: str | None = None
    capability: int | None = None
    memory_bytes: int | None = None
    free_bytes: int | None = None
    is_exclusive: bool | None = None  # its compute mode admits one process at most
    cuda_index: int | None = None  # None if CUDA does not offer it; runs use 0
    problem: str | None = None


@dataclass(frozen=True)
class GpuInventory:
    cards: list[ListedGpu] = field(default_factory=list)
    problem: str | None = None  # why the library could not be asked
    driver: str | None = None
    cuda_version: str | None = None  # the newest that the driver supports


def ask_nvml() -> GpuInventory:
    """NVML lists all GPUs, whatever CUDA_VISIBLE_DEVICES says."""
    import pynvml

    def reading(function: Callable[..., Any], *args: object) -> Any:
        with contextlib.suppress(pynvml.NVMLError):
            return function(*args)

    def read_gpu(index: int) -> ListedGpu:
        try:
            handle = pynvml.nvmlDeviceGetHandleByIndex(index)
        except pynvml.NVMLError as error:  # the count includes GPUs that are lost or forbidden
            return ListedGpu(index, problem=f"NVML cannot open it ({error})")
        name = reading(pynvml.nvmlDeviceGetName, handle)
        version = reading(pynvml.nvmlDeviceGetCudaComputeCapability, handle)
        memory = reading(pynvml.nvmlDeviceGetMemoryInfo, handle)
        mode = reading(pynvml.nvmlDeviceGetComputeMode, handle)
        return ListedGpu(
            index=index,
            name=name,
            uuid=reading(pynvml.nvmlDeviceGetUUID, handle),
            capability=10 * version[0] + version[1] if version else capability_of(name or ""),
            memory_bytes=memory and memory.total,
            free_bytes=memory and memory.free,
            is_exclusive=None if mode is None else mode != pynvml.NVML_COMPUTEMODE_DEFAULT,
        )

    try:
        pynvml.nvmlInit()
        count = pynvml.nvmlDeviceGetCount()
    except pynvml.NVMLError as error:
        return GpuInventory(problem=str(error))
    cuda = reading(pynvml.nvmlSystemGetCudaDriverVersion)  # 1000 × major + 10 × minor
    return GpuInventory(
        cards=[read_gpu(index) for index in range(count)],
        driver=reading(pynvml.nvmlSystemGetDriverVersion),
        cuda_version=f"{cuda // 1000}.{cuda % 1000 // 10}" if cuda else None,
    )


def ask_cuda() -> GpuInventory:
    """Lists the GPUs in CUDA's order. The driver itself applies CUDA_VISIBLE_DEVICES and CUDA_DEVICE_ORDER."""
    if problem := start_cuda():
        return GpuInventory(problem=problem)
    from handgrad_native.driver import call, cuda

    def read_gpu(ordinal: int, device: Any) -> ListedGpu:
        gpu, identity = describe_device(device), uuid.UUID(bytes=call(cuda.cuDeviceGetUuid, device).bytes)
        return ListedGpu(None, gpu.name, f"GPU-{identity}", gpu.capability, gpu.memory_bytes, cuda_index=ordinal)

    return GpuInventory([read_gpu(ordinal, device) for ordinal, device in enumerate(cuda_devices())])


def join_inventories(nvml: GpuInventory, cuda: GpuInventory) -> list[ListedGpu]:
    """NVML's GPUs, and then those that only CUDA knows: all of them if NVML is broken, or a slice made by MIG."""
    offered = {gpu.uuid: gpu for gpu in cuda.cards}

    def joined(gpu: ListedGpu) -> ListedGpu:
        if (twin := offered.pop(gpu.uuid, None)) is None:
            return gpu
        name, memory = gpu.name or twin.name, gpu.memory_bytes or twin.memory_bytes
        return replace(gpu, name=name, capability=twin.capability, memory_bytes=memory, cuda_index=twin.cuda_index)

    numbered = [joined(gpu) for gpu in nvml.cards]
    return [*numbered, *offered.values()]


def fault_in(setting: str, gpus: Sequence[ListedGpu]) -> str | None:
    """A fault in CUDA_VISIBLE_DEVICES, which CUDA does not report. An entry is a number or a UUID's unique prefix."""
    if not setting.strip():
        return "it is empty, which hides every GPU"
    for entry in map(str.strip, setting.split(",")):
        if number := re.match(r"\+?([0-9]{1,9})", entry):
            names_one = int(number[1]) < len(gpus)
        else:
            owners = sum((gpu.uuid or "").startswith(entry) for gpu in gpus)
            names_one = entry.startswith("MIG-") or (entry.startswith("GPU-") and owners == 1)
        if not names_one:
            return f"{entry!r} does not name one GPU, so CUDA ignores it and all that follows"
    return None
