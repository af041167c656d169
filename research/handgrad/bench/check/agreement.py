"""The error of a result against float64: ‖got − reference‖ / ‖reference‖ for the loss and for each gradient.

A sum whose terms cancel cannot be known to a small fraction of itself. So where the root of the sum of its terms'
squares exceeds ‖reference‖, that is the denominator. Terms of random sign sum to about that much anyway, so this
changes the measure only where they cancel more than chance would have it.
"""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from handgrad.backends import arrays
from handgrad.backends.layers.steps import open_step, results_of
from handgrad.backends.numpy import NumpyOps
from handgrad.bench.check.cases import Case
from handgrad.bench.check.programs import rebuilt, run_step
from handgrad.compiler.cost import step_cost
from handgrad.compiler.lowering import step_for_any_batch
from handgrad.model import MATMULS, PRECISIONS, SUMS, Layer, Network, Program, Value
from handgrad.system.hardware.host import require_memory

_FP64 = PRECISIONS["fp64"]
_CANCELLED = 1e-12  # a sum that is this much smaller than its terms is nothing but their rounding
_MOST_REFERENCE_FLOPS, _DISTINCT_ROWS = 2**38, range(512, 127, -1)
REFERENCES = {"numpy": "NumPy", "jax-autodiff": "jax.grad", "torch": "torch autograd"}  # by the back end that gives it


@dataclass(frozen=True)
class Reference:
    values: dict[str, np.ndarray]  # "loss" and each parameter's gradient. A layer's has "x", and "out" or "loss"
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
        distance = norm(arrays.to_numpy(got, "fp64") - self.values[name])
        if distance == 0:
            return 0.0
        return distance / self.scales[name] if self.scales[name] > 0 and math.isfinite(distance) else math.inf


def compute_reference(net: Network, case: Case, source: str = "numpy") -> Reference:
    """In float64 on the CPU, by one of REFERENCES. Autograd stands in for a derivation that is not there yet."""
    source = "torch" if source == "numpy" and not net.traced.derivation else source
    values = _results(net, case, source)
    if source != "numpy":
        values |= _settled(net, case, values)
    scales = {name: norm(value) for name, value in values.items()}
    if net.traced.derivation:
        scales = {name: max(scales[name], size) for name, size in _term_sizes(net, case, every_sum=False).items()}
        if min(scales.values()) < _CANCELLED * max(scales.values()):
            whole = _term_sizes(net, case, every_sum=True)
            scales |= {name: size for name, size in whole.items() if scales[name] < _CANCELLED * size}
    return Reference(values, scales)


def _results(net: Network, case: Case, source: str) -> dict[str, np.ndarray]:
    backend = open_step(source, net, "fp64", "cpu")
    loss, grads = results_of(backend, case.params, case.x, case.y, case.seed)
    return {
        name: arrays.to_numpy(value, "fp64") for name, value in {"loss": loss, **grads}.items() if value is not None
    }


def _settled(net: Network, case: Case, by_autodiff: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    if not (
        spoilt := [name for name in (*net.shapes, "x") if not math.isfinite(norm(by_autodiff.get(name, np.zeros(1))))]
    ):
        return {}
    from handgrad.bench.check.gradcheck.differences import settled_gradients

    inputs = case.params | {"x": case.x} | ({} if case.y is None else {"y": case.y})
    return settled_gradients(net, inputs, case.seed, spoilt)


def defeats_autodiff(net: Network, case: Case) -> bool:
    """Whether autodiff gives NaN for a gradient that exists, because of a side that `if_positive` did not take."""
    return bool(_settled(net, case, _results(net, case, "torch")))


def norm(array: np.ndarray) -> float:
    """Not NumPy's: that wakes BLAS's threads, which would spin through the first 0.1 s of the timing that follows."""
    flat = np.ravel(array)
    return math.sqrt(np.einsum("i,i", flat, flat, dtype=np.float64))


def _term_sizes(net: Network, case: Case, every_sum: bool) -> dict[str, float]:
    sizes = run_step(net, _with_term_sizes(net, every_sum), case, NumpyOps, np.float64)
    return {name: norm(size) for name, size in sizes.items()}


@functools.lru_cache(16)
def _with_term_sizes(net: Network, every_sum: bool) -> Program:
    """The step, with each sum over the batch replaced by the root of the sum of its terms' squares.

    `every_sum` takes the other sums of the backward pass so too. That finds a gradient which is 0 in every row, such
    as that of a shift of all the logits, but it overrates the gradients of a deep network.
    """
    program = step_for_any_batch(net, False, as_written=True)
    batch, backward = program.inputs["x"].shape[0], set(program.backward)
    new: dict[Value, Value] = {}
    for value in program.values:
        args = tuple(new[arg] for arg in value.args)
        new[value] = replace(value, args=args)
        is_sum = value.op in MATMULS | SUMS and any(batch in arg.shape for arg in args)
        if is_sum and (batch not in value.shape or (every_sum and value in backward)):
            squares = tuple(Value("*", (arg, arg), arg.shape) for arg in args)
            new[value] = Value("sqrt", (replace(value, args=squares),), value.shape)
    return rebuilt(program, new)


def distinct_rows(net: Network, batch: int) -> int:
    """Returns how many rows the reference of a timing takes. A large layer's batch is repeats of a few."""
    if not isinstance(net, Layer) or step_cost(net, batch, _FP64).matmul_flops <= _MOST_REFERENCE_FLOPS:
        return batch
    return next((rows for rows in _DISTINCT_ROWS if batch % rows == 0), batch)


def reference_bytes(net: Network, batch: int) -> int:
    """Roughly: the float64 inputs, results and largest intermediate, a second copy, and the float32 case."""
    return int(2.5 * step_cost(net, batch, _FP64).value_bytes)


def require_room_for_reference(net: Network, batch: int) -> None:
    require_memory(reference_bytes(net, batch), f"checking {net} at batch {batch:,} in float64")
