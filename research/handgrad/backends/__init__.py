"""The table of back ends. Each one's module, and the library behind it, is imported only when it is opened."""

import os
import sys
from dataclasses import dataclass
from importlib import import_module

from handgrad.backends.base import Backend, out_of_memory_as_error
from handgrad.backends.capabilities import require_capability
from handgrad.errors import BackendUnavailableError, HandgradError, one_of, whole_number
from handgrad.model import PRECISIONS, Network, precision_named
from handgrad.system.hardware.gpu import find_gpu, require_gpu


@dataclass(frozen=True)
class BackendInfo:
    name: str
    home: str  # module:class
    devices: tuple[str, ...]
    precisions: tuple[str, ...]  # the default first
    summary: str
    interpreted_on_cpu: bool = False  # then the CPU serves checks only, and is never the default

    @property
    def by_hand(self) -> bool:
        """Whether it runs the derivation. The baselines differentiate the plain formula."""
        return not self.home.startswith("baselines.")


_ALL = ("fp32", *(name for name in PRECISIONS if name != "fp32"))
_NO_FP64 = ("fp32", "tf32", "fp16", "bf16")
_CPU, _GPU, _BOTH = ("cpu",), ("gpu",), ("cpu", "gpu")
_TABLE = (
    BackendInfo("numpy", "numpy:NumpyBackend", _CPU, ("fp32", "fp64"), "low-level Python"),
    BackendInfo("jax", "jax:JaxBackend", _BOTH, _ALL, "the derivation under jax.jit"),
    BackendInfo("cpp", "cpp:CppBackend", _CPU, ("fp32",), "C++ with no libraries"),
    BackendInfo("triton", "triton:TritonBackend", _BOTH, _NO_FP64, "our tl.dot kernels", interpreted_on_cpu=True),
    BackendInfo("wmma", "cuda:CudaBackend", _GPU, ("fp16", "bf16"), "our CUDA WMMA kernels"),
    BackendInfo("cublas", "cublas:CublasBackend", _GPU, _NO_FP64, "CUDA, with cuBLAS's matmuls"),
    BackendInfo("jax-autodiff", "baselines.jax_autodiff:JaxAutodiffBackend", _BOTH, _ALL, "jax.grad under jax.jit"),
    BackendInfo("torch", "baselines.torch:TorchBackend", _BOTH, _ALL, "PyTorch autograd, eager"),
    BackendInfo("torch-compile", "baselines.torch_compile:CompiledTorchBackend", _BOTH, _ALL, "torch.compile"),
)
BACKENDS = {info.name: info for info in _TABLE}


def backend_named(name: object) -> BackendInfo:
    return BACKENDS[one_of("back end", name, BACKENDS)]


def device_named(name: object) -> str:
    return "gpu" if str(name) in ("cuda", "cuda:0") else one_of("device", str(name), _BOTH)


def check_support(info: BackendInfo, precision: str | None, device: str | None) -> None:
    """Refuses what this back end cannot do on any machine."""
    if precision is not None and precision_named(precision).name not in info.precisions:
        raise HandgradError(f"{info.name} does not run in {precision}, only in {', '.join(info.precisions)}")
    if device is not None and device not in info.devices:
        raise HandgradError(f"{info.name} does not run on the {device.upper()}, only on the {info.devices[0].upper()}")


def disable_preallocation() -> None:
    if "jax" not in sys.modules:  # then we are the ones to start it, and its default is to take most of the GPU
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def open_backend(
    name: str, net: Network, precision: str | None = None, device: str | None = None, threads: int | None = None
) -> Backend:
    info = backend_named(name)
    if threads is not None and name != "cpp":
        raise HandgradError(f"only cpp takes threads; {name} uses those of its library, which follow the CPU affinity")
    options = {} if threads is None else {"threads": whole_number("threads", threads, most=1024)}
    device = None if device is None else device_named(device)
    check_support(info, precision, device)
    if device is None and (len(info.devices) == 1 or info.interpreted_on_cpu):
        device = info.devices[-1]
    if info.by_hand and not net.traced.derivation:
        others = ", ".join(other.name for other in BACKENDS.values() if not other.by_hand)
        raise BackendUnavailableError(f"{name} cannot run {net.name}, which has no forward and backward; use {others}")
    chosen = precision_named(precision or info.precisions[0])
    disable_preallocation()
    try:
        if device == "gpu":
            require_gpu()
        module, _, class_name = info.home.partition(":")
        backend: type[Backend] = getattr(import_module(f"handgrad.backends.{module}"), class_name)
        device = device or ("gpu" if find_gpu() and backend.can_use_gpu() else "cpu")
        if device == "gpu":
            require_capability(name, chosen.name, require_gpu())
        return backend(net, chosen, device, **options)
    except ImportError as error:
        package = (error.name or "it").partition(".")[0]
        raise BackendUnavailableError(f"{name} cannot run: {error}; install {package} with pip") from error
    except BackendUnavailableError as error:
        place = f" on the {device.upper()}" if device and len(info.devices) > 1 else ""
        raise BackendUnavailableError(f"{name} cannot run{place}: {error}") from None
