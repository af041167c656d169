"""Settles the gradients for which autodiff gives NaN, only because of a side that `if_positive` did not take."""

from collections.abc import Iterable, Mapping

import numpy as np
import torch

from handgrad.bench.check.gradcheck.evaluation import norm
from handgrad.bench.check.gradcheck.tape import Point, Tape
from handgrad.model import Network

_STEPS = (1e-6, 1e-8)  # the first may cross a jump in the formula
_TOLERANCE = 1e-4


def settled_gradients(
    net: Network, inputs: Mapping[str, np.ndarray], seed: int, names: Iterable[str]
) -> dict[str, np.ndarray]:
    """Differentiates the sides that were taken, and returns each gradient that a central difference confirms."""
    formula = net.traced.loss
    assert formula is not None
    matrices = {name: torch.atleast_2d(torch.tensor(array.astype(float))) for name, array in inputs.items()}
    if net.target == "labels":
        matrices["y"] = matrices["y"].T.long()
    point = Point(matrices, seed)
    grads, random, settled = Tape(formula, point).by_autograd, torch.Generator().manual_seed(0), {}
    for name in names:
        direction = {name: torch.randn(grads[name].shape, generator=random, dtype=torch.float64)}
        for step in _STEPS:
            with torch.no_grad():
                above, below = (Tape(formula, point.moved(direction, at)).outputs["loss"] for at in (step, -step))
            if abs((above - below) / (2 * step) - (grads[name] * direction[name]).sum()) <= _TOLERANCE * norm(
                grads[name]
            ):
                settled[name] = grads[name].numpy().reshape(inputs[name].shape) / point.batch
                break
    return settled
