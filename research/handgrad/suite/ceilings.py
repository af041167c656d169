"""The most that the device does for the frameworks, measured in the run that it is used in."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from handgrad.backends import open_backend
from handgrad.networks import mlp
from handgrad.networks.base import Network
from handgrad.precision import DTYPES, PRECISIONS
from handgrad.program.cost import step_cost
from handgrad.program.recorder import record
from handgrad.timing.clock import take_samples


@dataclass(frozen=True)
class Ceilings:
    bytes_per_second: float  # of a copy, counting what it reads and what it writes
    flops_per_second: float  # of a large square product

    def floor_ms(self, net: Network, batch: int, precision: str) -> float:
        """The longer of the derivation's products and one read of x."""
        chosen = PRECISIONS[precision]
        flops = step_cost(record(net, batch, chosen), chosen).product_flops
        x_bytes = batch * net.n * DTYPES[chosen.operand].itemsize
        return 1000 * max(flops / self.flops_per_second, x_bytes / self.bytes_per_second)


def measure_ceilings(device: str, precision: str) -> Ceilings:
    """By PyTorch, and for products on a CPU also by JAX and NumPy, which are often faster there."""
    import torch

    from handgrad.backends.torch import TorchBackend

    def seconds(call: Callable[[], Any], wait: Callable[[Any], object]) -> float:
        wait(call())
        return statistics.median(take_samples(call, wait)[0]) / 1000

    side, operand = 8192 if device == "gpu" else 2048, PRECISIONS[precision].operand
    values = np.random.default_rng(0).standard_normal((side, side), np.float32)
    backend = open_backend("torch", mlp([1, 1]), precision, device)
    assert isinstance(backend, TorchBackend)
    square = backend.convert(values, operand, None)
    source = square.repeat(2**28 // square.nbytes + 1, 1)
    target = torch.empty_like(source)
    with backend.settings():
        copying = seconds(lambda: target.copy_(source), backend.wait)
        multiplying = [seconds(lambda: square @ square, backend.wait)]
    if device == "cpu":
        import jax

        same = open_backend("jax", backend.net, precision, device).convert(values, operand, None)
        multiplying.append(seconds(lambda: same @ same, jax.block_until_ready))
        if operand == "fp32":
            multiplying.append(seconds(lambda: values @ values, lambda _: None))
    return Ceilings(2 * source.nbytes / copying, 2 * side**3 / min(multiplying))
