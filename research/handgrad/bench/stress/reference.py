"""Checks a step against float64 on the CPU. Repeats cannot see a fault that gives the same wrong bits every time."""

from dataclasses import replace

import jax
import numpy as np

from handgrad.backends import open_backend
from handgrad.backends.step import step_on
from handgrad.bench.check.agreement import compute_reference, require_room_for_reference
from handgrad.bench.check.cases import draw_case
from handgrad.errors import WrongResultError
from handgrad.model.networks.base import Network
from handgrad.model.networks.own.source import Source
from handgrad.model.networks.perceptron import Perceptron
from handgrad.model.networks.variant import Variant
from handgrad.training.start import Start

# The widths and the rows. On a GPU that is a tile for each multiprocessor, and still two seconds or so in float64.
_MOST = {"gpu": (1024, 4096), "cpu": (256, 256)}
_MOST_LAYERS = 3  # enough for every kind of matmul; rounding errors grow with the depth, and the bounds do not


def narrowed(net: Network, width: int) -> Network:
    """The same layers, none much wider than that."""
    if isinstance(net.name, Source):
        return net.name.near(width, net) if width < net.n else net
    if isinstance(net, Variant):
        unit = 2 * net.m if net.uses_m else 2 * net.least_n()
        return net.resized({"n": min(net.n, -(-width // unit) * unit)})
    return net.resized({name: min(size, width) for name, size in net.free_sizes.items()})


class ReferenceCheck:
    def __init__(self, start: Start, batch: int) -> None:
        (width, rows), precision = _MOST[start.mesh.device], start.engine.precision
        net = narrowed(start.problem.net, width)
        if isinstance(net, Perceptron):
            net = Perceptron((*net.sizes[:-1][:_MOST_LAYERS], net.outputs), net.target == "labels")
        require_room_for_reference(net, min(batch, rows))
        self.net, self.bound, self._device = net, precision.bound, start.mesh.local[0]
        self._case = draw_case(net, min(batch, rows), precision)
        if net.target == "labels":  # the case repeats its rows, and unlike labels on them would cancel the gradient
            self._case = replace(self._case, y=np.unique(self._case.x[:, 0], return_inverse=True)[1] % net.outputs)
        self._reference = compute_reference(net, self._case)
        self._step = step_on(open_backend(start.description.backend, net, precision.name, start.mesh.device))

    def error(self) -> float:
        """The worst tensor's, which is within the bound."""
        case = self._case
        inputs = jax.device_put((case.params, case.x, case.y), self._device)  # so that the step's memory is XLA's too
        tensor, error = self._reference.worst(*self._step(*inputs, case.seed))
        if not error <= self.bound:
            subject = "the loss" if tensor == "loss" else f"the gradient of {tensor}"
            raise WrongResultError(
                f"wrong numbers: {subject} is {error:.1e} from float64, and the bound is {self.bound:.0e}"
            )
        return error
