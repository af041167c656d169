"""The error of a result against float64: ‖got − reference‖ / ‖reference‖ for the loss and for each gradient.

A sum whose terms cancel cannot be known to a small fraction of itself. So where the root of the sum of its terms'
squares exceeds ‖reference‖, that is the denominator. Terms of random sign sum to about that much anyway, so this
changes the measure only where they cancel more than chance would have it.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from handgrad.backends import BackendInfo, arrays, open_backend
from handgrad.backends.numpy import ArrayStep, NumpyOps
from handgrad.bench.check.cases import Case
from handgrad.compiler.cost import step_cost
from handgrad.model import PRECISIONS, Array, Network, Precision, dropout
from handgrad.system.hardware.host import require_memory

_FP64 = PRECISIONS["fp64"]
REFERENCES = {"numpy": "NumPy", "jax-autodiff": "jax.grad", "torch": "torch autograd"}  # by the back end that gives it


class _TermSizes(NumpyOps):
    """Every sum becomes the root of the sum of its terms' squares."""

    def matmul(self, a: Array, w: Array) -> Array:
        return np.sqrt((a * a) @ (w * w))

    def group_outer(self, x: Array, dz: Array) -> Array:
        return np.sqrt(super().group_outer(x * x, dz * dz))

    def row_sum(self, a: Array) -> Array:
        return np.linalg.norm(a, axis=1, keepdims=True)

    def column_sum(self, a: Array) -> Array:
        return np.linalg.norm(a, axis=0, keepdims=True)


@dataclass(frozen=True)
class Reference:
    values: dict[str, np.ndarray]  # "loss", and each parameter's gradient
    scales: dict[str, float]

    def errors(self, loss: Any, grads: Mapping[str, Any]) -> dict[str, float]:
        """Infinite for a tensor that is missing, has the wrong shape, or holds NaN."""
        got = {"loss": loss, **grads}
        return {name: self._error(name, got.get(name)) for name in self.values}

    def worst(self, loss: Any, grads: Mapping[str, Any]) -> tuple[str, float]:
        return max(self.errors(loss, grads).items(), key=lambda item: item[1])

    def _error(self, name: str, got: Any) -> float:
        if got is None or tuple(got.shape) != self.values[name].shape:
            return math.inf
        # Not `norm`: it wakes BLAS's threads, which would spin through the first 0.1 s of the timing that follows.
        off = np.ravel(arrays.to_numpy(got, "fp64") - self.values[name])
        distance = math.sqrt(np.einsum("i,i", off, off))
        if distance == 0:
            return 0.0
        return distance / self.scales[name] if self.scales[name] > 0 and math.isfinite(distance) else math.inf


def compute_reference(net: Network, case: Case, source: str = "numpy") -> Reference:
    """In float64 on the CPU, by one of REFERENCES. Autograd stands in for a derivation that is not there yet."""
    source = "torch" if source == "numpy" and not net.traced.derivation else source
    backend = open_backend(source, net, "fp64", "cpu")
    return reference_with(net, case, *backend.step(backend.place(case.params, case.x, case.y), case.seed))


def reference_with(net: Network, case: Case, loss: Any, grads: Mapping[str, Any]) -> Reference:
    """These results of the case, with the sizes that errors in them are measured by."""
    values = {name: arrays.to_numpy(value, "fp64") for name, value in {"loss": loss, **grads}.items()}
    terms = {}
    if net.traced.derivation:
        keys, inputs = dropout.key_array(case.seed, net.dropout_sites), (case.params, case.x, case.y)
        _, saved = ArrayStep(net, _FP64, NumpyOps(keys, np.float64)).forward(*inputs)
        terms = ArrayStep(net, _FP64, _TermSizes(keys, np.float64)).backward(*inputs, saved)
    scales = {name: float(max(np.linalg.norm(values[name]), np.linalg.norm(terms.get(name, 0)))) for name in values}
    return Reference(values, scales)


def reference_bytes(net: Network, batch: int) -> int:
    """Roughly: the float64 inputs, results and largest intermediate, a second copy, and the float32 case."""
    return int(2.5 * step_cost(net, batch, _FP64).value_bytes)


def require_room_for_reference(net: Network, batch: int) -> None:
    require_memory(reference_bytes(net, batch), f"checking {net} at batch {batch:,} in float64")


def bound_for(backend: BackendInfo, precision: Precision) -> float:
    return precision.bound if backend.by_hand else precision.autodiff_bound
