"""The NVIDIA GPU that runs use: the first that CUDA_VISIBLE_DEVICES leaves visible."""

import functools
import platform
import sys
from dataclasses import dataclass
from typing import Any

from handgrad.errors import BackendUnavailableError
from handgrad_native.blocks import Limits

_NO_BINDINGS = "the cuda-bindings package cannot be imported"
_NOT_LINUX = "handgrad uses a GPU only under Linux"


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: int  # 86 for compute capability 8.6
    multiprocessors: int
    shared_bytes: int  # the most shared memory that one block may ask for
    memory_bytes: int

    @property
    def limits(self) -> Limits:
        return Limits(self.capability, self.multiprocessors, self.shared_bytes)


def start_cuda() -> str | None:
    """Returns why the driver offers no GPU, or None if it offers one."""
    try:
        from handgrad_native.driver import CudaError, call, cuda
    except ImportError as error:
        return f"{_NO_BINDINGS} ({error})" if sys.platform == "linux" else _NOT_LINUX
    try:
        call(cuda.cuInit, 0)
        call(cuda.cuDeviceGet, 0)
    except CudaError as error:
        return f"the NVIDIA driver offers no GPU ({error})"
    except (RuntimeError, OSError):
        return "no NVIDIA driver is installed"
    return None


def software_remedy(problem: str) -> str | None:
    """The remedy for those problems of `start_cuda` that no GPU or driver would solve."""
    if problem == _NOT_LINUX:
        return "use Linux, or WSL 2 on Windows"
    return "run pip install cuda-bindings" if problem.startswith(_NO_BINDINGS) else None


def cuda_devices() -> list[Any]:
    """The devices that CUDA offers, in its order. CUDA must have started, and no context is made."""
    from handgrad_native.driver import call, cuda

    return [call(cuda.cuDeviceGet, ordinal) for ordinal in range(call(cuda.cuDeviceGetCount))]


def _text(function: str, device: Any) -> str:
    from handgrad_native.driver import call, cuda

    return call(getattr(cuda, function), 128, device).split(b"\0")[0].decode()


def bus_address(device: Any) -> str:
    """The PCI address. CUDA and NVML number GPUs differently, but both know a GPU by its address."""
    return _text("cuDeviceGetPCIBusId", device)


def describe_device(device: Any) -> Gpu:
    from handgrad_native.driver import call, cuda

    def attribute(name: str) -> int:
        return call(cuda.cuDeviceGetAttribute, getattr(cuda.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}"), device)

    return Gpu(
        name=_text("cuDeviceGetName", device),
        capability=10 * attribute("COMPUTE_CAPABILITY_MAJOR") + attribute("COMPUTE_CAPABILITY_MINOR"),
        multiprocessors=attribute("MULTIPROCESSOR_COUNT"),
        shared_bytes=attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
        memory_bytes=call(cuda.cuDeviceTotalMem, device),
    )


@functools.cache
def _look() -> Gpu | str:
    """The GPU, or why there is none."""
    return start_cuda() or describe_device(cuda_devices()[0])


def has_looked_for_gpu() -> bool:
    """After that, CUDA no longer reads CUDA_VISIBLE_DEVICES."""
    return bool(_look.cache_info().currsize)


def find_gpu() -> Gpu | None:
    gpu = _look()
    return gpu if isinstance(gpu, Gpu) else None


def require_gpu() -> Gpu:
    gpu = _look()
    if isinstance(gpu, str):
        remedy = software_remedy(gpu)
        advice = f"For a GPU, {remedy}" if remedy else "Run on a machine with an NVIDIA GPU and its driver"
        raise BackendUnavailableError(f"no GPU: {gpu}. {advice}")
    return gpu


def free_gpu_memory() -> int:
    """The free bytes, as the driver counts them."""
    from handgrad_native.driver import call, cuda, gpu_context

    with gpu_context():
        return int(call(cuda.cuMemGetInfo))


def most_pinned_bytes(wanted: int) -> int:
    """How much of that the system lets CUDA pin. Only WSL has a limit below the free memory, often 0.5 to 1 GB."""
    if "microsoft" not in platform.release().lower():
        return wanted
    from handgrad_native.pinned import probe

    return probe(wanted)


def nvml_handle() -> Any:
    """NVML's handle of the GPU that runs use, whatever NVML's number for it is."""
    import pynvml

    require_gpu()
    pynvml.nvmlInit()
    return pynvml.nvmlDeviceGetHandleByPciBusId(bus_address(cuda_devices()[0]).encode())
