"""A short way from float32 NumPy arrays to the C++ step, since the general one costs more than a small step does."""

import ctypes
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from handgrad.backends.base import Result
from handgrad.backends.compiled import CompiledBackend, cached_by_batch
from handgrad.backends.memory import HOST
from handgrad.model import dropout

_FLOAT32 = np.dtype(np.float32)


def _address(array: Any, shape: tuple[int, ...]) -> int:
    """0 unless the kernels can read the array as it lies."""
    if type(array) is not np.ndarray or array.dtype != _FLOAT32 or array.shape != shape:
        return 0
    if array.flags.carray:  # the quicker way, which takes only writable arrays
        return ctypes.addressof(ctypes.c_char.from_buffer(array.data))
    return array.ctypes.data if array.flags.c_contiguous and array.flags.aligned else 0


class DirectHostCall:
    def __init__(self, backend: CompiledBackend[Any]) -> None:
        self._backend, self._net, self._shapes = backend, backend.net, backend.net.shapes
        self._layout = cached_by_batch(self._lay_out)

    def _lay_out(self, batch: int) -> tuple[Any, ...]:
        """The program, the floats of the results, and each result's slice and shape."""
        plan, program = self._backend.step_executable(batch)
        views = [
            (slice(start := plan.results[name].offset // 4, start + math.prod(shape)), shape)
            for name, shape in {"loss": (), **self._shapes}.items()
        ]
        return program, plan.results_bytes // 4, views

    def __call__(self, params: Mapping[str, Any], x: np.ndarray, y: Any, seed: int) -> Result | None:
        """None unless every argument is in order. The general way then converts it, or names its fault."""
        net, shapes = self._net, self._shapes
        if x.ndim != 2 or not (batch := len(x)) or type(params) is not dict or params.keys() != shapes.keys():
            return None
        addresses = [_address(x, (batch, net.n))]
        if net.target == "values":
            addresses.append(_address(y, (batch, net.outputs)))
        elif net.target == "labels" and self._are_labels(y, batch):
            addresses.append(_address(y := y.astype(_FLOAT32), (batch,)))
        elif net.target == "labels" or y is not None:
            return None
        addresses += [_address(params[name], shape) for name, shape in shapes.items()]
        if not all(addresses):
            return None
        program, floats, views = self._layout(batch)
        results = HOST.empty(floats)
        keys = dropout.site_words(seed, net.dropout_sites) if net.dropout_sites else ()
        with self._backend.lock:
            program.bind([0, _address(results, (floats,)), *addresses, *keys])
            program.run(0)
        loss, *grads = [results[part].reshape(shape) for part, shape in views]
        return loss, dict(zip(shapes, grads, strict=True))

    def _are_labels(self, y: Any, batch: int) -> bool:
        is_whole = type(y) is np.ndarray and y.dtype.kind in "iu" and y.shape == (batch,)
        return is_whole and y.min() >= 0 and y.max() < self._net.outputs
