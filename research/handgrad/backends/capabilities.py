"""The oldest GPU on which each back end's own code runs. What the libraries' builds need is in hardware/builds.py."""

from handgrad.errors import BackendUnavailableError
from handgrad.system.hardware.architecture import TENSOR_TYPES, dotted
from handgrad.system.hardware.gpu import Gpu

_LEAST = {
    "triton": 80,  # below that, Triton emits no tensor-core instructions
    "wmma": 70,
    "cublas": 70,  # the kernels between its matmuls take __grid_constant__ arguments
    "torch-compile": 70,  # PyTorch's own limit
}


def least_capability(backend: str, precision: str) -> int:
    """The frameworks make do without a type's tensor cores, and the CUDA back ends do not."""
    for_precision = TENSOR_TYPES.get(precision, 0) if backend in ("wmma", "cublas") else 0
    return max(_LEAST.get(backend, 0), for_precision)


def best_for_old_card(capability: int) -> str:
    return "wmma in fp16" if capability >= least_capability("wmma", "fp16") else "jax in fp32"


def require_capability(backend: str, precision: str, card: Gpu) -> Gpu:
    if card.capability < (least := least_capability(backend, precision)):
        raise BackendUnavailableError(
            f"{backend} in {precision} needs capability {dotted(least)}, and the {card.name} has "
            f"{card.capability_text}; use {best_for_old_card(card.capability)}"
        )
    return card
