"""The most that the device does for the frameworks, measured in the run that it is used in."""

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from handgrad.backends import Backend, open_backend
from handgrad.bench.timing.clock import median_seconds, time_calls
from handgrad.compiler.cost import step_cost
from handgrad.model import ITEMSIZES, PRECISIONS, Network, mlp

_SIDES = {"cpu": (256, 512, 1024, 2048), "gpu": (2048, 4096, 8192)}
_LONG_ENOUGH_SECONDS = 0.03


@dataclass(frozen=True)
class Ceilings:
    bytes_per_second: float  # of a copy, counting what it reads and what it writes
    flops_per_second: float  # of a large square matmul

    def floor_ms(self, net: Network, batch: int, precision: str) -> float:
        """Returns the time of the derivation's matmuls or of one read of x, whichever is longer."""
        chosen = PRECISIONS[precision]
        flops = step_cost(net, batch, chosen).matmul_flops
        x_bytes = batch * net.n * ITEMSIZES[chosen.operand]
        return 1000 * max(flops / self.flops_per_second, x_bytes / self.bytes_per_second)


def measure_ceilings(device: str, precision: str) -> Ceilings:
    """Measures PyTorch, and for matmuls on a CPU also JAX and NumPy, which are often faster there."""
    import torch

    from handgrad.backends.baselines.torch import TorchBackend

    def matmul_rate(backend: Backend, wait: Callable[[Any], object]) -> float:
        """It uses smaller matrices where the largest would take minutes, as in 16 bits on many CPUs."""
        for side in _SIDES[device]:
            square = backend.convert(random.standard_normal((side, side), np.float32), operand, None)
            multiply = functools.partial(operator.matmul, square, square)
            wait(multiply())
            if time_calls(multiply, wait, 1) > _LONG_ENOUGH_SECONDS:
                break
        return 2 * side**3 / median_seconds(multiply, wait)

    net, operand, random = mlp([1, 1]), PRECISIONS[precision].operand, np.random.default_rng(0)
    backend = open_backend("torch", net, precision, device)
    assert isinstance(backend, TorchBackend)
    piece = backend.convert(random.standard_normal(2**20, np.float32), operand, None)
    source = piece.repeat(3 * 2**27 // piece.nbytes)
    target = torch.empty_like(source)
    with backend.settings():
        copying = median_seconds(lambda: target.copy_(source), backend.wait)
        rates = [matmul_rate(backend, backend.wait)]
    if device == "cpu":
        import jax

        with jax.enable_x64(operand == "fp64"):
            rates.append(matmul_rate(open_backend("jax", net, precision, device), jax.block_until_ready))
        if operand in ("fp32", "fp64"):
            rates.append(matmul_rate(open_backend("numpy", net, operand), lambda _: None))
    return Ceilings(2 * source.nbytes / copying, max(rates))
