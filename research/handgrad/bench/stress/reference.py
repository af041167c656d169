"""Checks a step against float64 on the CPU. Repeats cannot see a fault that gives the same wrong bits every time."""

from dataclasses import replace

import jax
import numpy as np

from handgrad.backends import open_backend
from handgrad.backends.step import step_on
from handgrad.bench.check.agreement import compute_reference, require_room_for_reference
from handgrad.bench.check.cases import draw_case
from handgrad.errors import WrongResultError
from handgrad.model.network import Network
from handgrad.model.networks import mlp
from handgrad.training.start import Start

# The widths and the rows. On a GPU that is a tile for each multiprocessor, and still two seconds or so in float64.
_MOST = {"gpu": (1024, 4096), "cpu": (256, 256)}
_MOST_LAYERS = 3  # enough for every kind of matmul; rounding errors grow with the depth, and the bounds do not


def narrowed(net: Network, width: int) -> Network:
    """The same layers, none much wider than that."""
    if net.family == "mlp":
        *layers, outputs = (min(size, width) for size in net.sizes.values())
        return mlp([*layers[:_MOST_LAYERS], outputs], "cross_entropy" if net.target == "labels" else "squared")
    return net.source.near(width, net) if net.source and width < net.n else net


class ReferenceCheck:
    def __init__(self, start: Start, batch: int) -> None:
        (width, rows), precision = _MOST[start.mesh.device], start.engine.precision
        net = narrowed(start.problem.net, width)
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
