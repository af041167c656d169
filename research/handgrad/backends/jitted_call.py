"""The fast path from JAX or NumPy arrays to a step: one jitted function checks their shapes, casts them and runs it."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax.sharding import SingleDeviceSharding

from handgrad.backends.arguments import check_arguments, check_labels
from handgrad.backends.base import Backend, Result
from handgrad.backends.compiled import CompiledBackend
from handgrad.backends.inside_jax import passes
from handgrad.backends.jax import JittedBackend, gpu_device
from handgrad.model import DTYPES

_HOST_TYPES = frozenset(map(np.dtype, (np.float32, np.int32, np.int64)))


class JittedCall:
    def __init__(self, engine: Backend) -> None:
        net, step, operand = engine.net, passes(engine)[1], DTYPES[engine.precision.operand]
        device = engine.jax_device if isinstance(engine, JittedBackend) else gpu_device()

        def checked(params: dict[str, Any], x: Any, y: Any, keys: Any) -> Result:
            check_arguments(net, params, x, y, traced=True)
            if isinstance(engine, JittedBackend) and operand.itemsize < 4:  # or XLA could skip the rounding
                params, x = jax.lax.optimization_barrier(jax.tree.map(lambda a: a.astype(operand), (params, x)))
            return step(params, x, y, keys)

        self._engine, self._net, self._devices = engine, net, {device}
        self._step = jax.jit(checked, out_shardings=SingleDeviceSharding(device))
        self._reads_loss = engine.precision.name == "fp16" and isinstance(engine, CompiledBackend)

    def __call__(self, params: Mapping[str, Any], x: Any, y: Any, seed: Any) -> Result | None:
        """Returns None unless each argument can be used as it is. The general path then converts or refuses it."""
        net = self._net
        if type(params) is not dict or params.keys() != net.shapes.keys() or type(seed) is not int:
            return None
        if (y is None) != (net.target == "input"):
            return None
        for array in (x, *params.values()) if y is None else (x, y, *params.values()):
            if not self._takes(array):
                return None
        loss, grads = self._step(params, x, y, self._engine.dropout_keys(seed) if net.dropout_sites else None)
        if net.target == "labels":
            check_labels(net, y, x.shape[0])  # beside the step, which any label is safe in
        if self._reads_loss and math.isnan(loss):
            return None  # the general path may try more than twice
        if type(x) is np.ndarray:
            return np.array(loss), {name: np.array(grads[name]) for name in params}
        return loss, {name: grads[name] for name in params}

    def _takes(self, array: Any) -> bool:
        if type(array) is np.ndarray:
            return array.dtype in _HOST_TYPES and "numpy" in self._engine.jitted_kinds
        is_concrete = isinstance(array, jax.Array) and not isinstance(array, jax.core.Tracer)
        return is_concrete and array.devices() == self._devices
