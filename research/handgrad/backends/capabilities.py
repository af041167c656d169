"""The oldest GPU on which each back end's own code runs. What the libraries' builds need is in system/hardware."""

from handgrad.errors import BackendUnavailableError
from handgrad.system.hardware.architecture import TENSOR_TYPES, dotted, tensor_types
from handgrad.system.hardware.gpu import Gpu

_LEAST = {
    "triton": 80,  # below that, Triton emits no tensor-core instructions
    "wmma": 70,
    "cublas": 70,  # the kernels between its matmuls take __grid_constant__ arguments
    "torch-compile": 70,  # PyTorch's own limit
}


def least_capability(backend: str, precision: str) -> int:
    """The CUDA back ends need tensor cores for the precision. The frameworks can do without them."""
    for_precision = TENSOR_TYPES.get(precision, 0) if backend in ("wmma", "cublas") else 0
    return max(_LEAST.get(backend, 0), for_precision)


def best_for_old_gpu(name: str, capability: int) -> str:
    return "wmma in fp16" if tensor_types(name, capability) else "jax in fp32"


def require_capability(backend: str, precision: str, gpu: Gpu) -> Gpu:
    if gpu.capability < (least := least_capability(backend, precision)):
        raise BackendUnavailableError(
            f"{backend} in {precision} needs capability {dotted(least)}, and the {gpu.name} has "
            f"{dotted(gpu.capability)}; use {best_for_old_gpu(gpu.name, gpu.capability)}"
        )
    return gpu
