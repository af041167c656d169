"""Neural networks with hand-derived gradients, on NumPy, JAX, C++, Triton and CUDA tensor cores.

The names in `__all__` are the public interface. Every module under this package is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from handgrad.errors import BackendUnavailableError, DivergedError, DoesNotFitError, HandgradError

if TYPE_CHECKING:
    from handgrad.backends.layers.in_jax import layer_fn
    from handgrad.backends.layers.in_torch import torch_module
    from handgrad.backends.loss import loss_fn
    from handgrad.backends.step import value_and_grad
    from handgrad.bench.estimate.job import memory
    from handgrad.bench.sweep.results import load_results
    from handgrad.model import Layer, Matrices, Matrix, Network, Ops, Saved, Shapes
    from handgrad.model.networks import layer, mlp, network
    from handgrad.training.job import train
    from handgrad.training.prediction import predict

__version__ = "0.2.0"
__all__ = [
    "BackendUnavailableError",
    "DivergedError",
    "DoesNotFitError",
    "HandgradError",
    "Layer",
    "Matrices",
    "Matrix",
    "Network",
    "Ops",
    "Saved",
    "Shapes",
    "layer",
    "layer_fn",
    "load_results",
    "loss_fn",
    "memory",
    "mlp",
    "network",
    "predict",
    "torch_module",
    "train",
    "value_and_grad",
]

# Imported on first use, so that the command line starts without NumPy.
_HOMES = {
    **dict.fromkeys(("Layer", "Matrices", "Matrix", "Network", "Ops", "Saved", "Shapes"), "model"),
    **dict.fromkeys(("layer", "mlp", "network"), "model.networks"),
    "layer_fn": "backends.layers.in_jax",
    "load_results": "bench.sweep.results",
    "loss_fn": "backends.loss",
    "memory": "bench.estimate.job",
    "predict": "training.prediction",
    "torch_module": "backends.layers.in_torch",
    "train": "training.job",
    "value_and_grad": "backends.step",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'handgrad' has no attribute {name!r}")
    return getattr(import_module(f"handgrad.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
