"""`numpy`: the derivation, run as it is written."""

from typing import Any

import numpy as np

from handgrad.backends import arrays
from handgrad.backends.array_ops import ArrayOps
from handgrad.backends.base import Backend, Inputs, Phases, Result
from handgrad.model.ops import Matrices

_QUIET = np.errstate(over="ignore", under="ignore")  # σ(−1000) = 1 / (1 + ∞) is right


class NumpyBackend(Backend):
    def convert(self, array: Any, dtype: str, x: Any) -> np.ndarray:
        return arrays.to_numpy(array, dtype)

    def step(self, inputs: Inputs, seed: int) -> Result:
        return self.phases(inputs, seed).step()

    def phases(self, inputs: Inputs, seed: int | None) -> Phases:
        ops = ArrayOps(self.net, self.precision, self.dropout_keys(seed))
        saved: Matrices = {}

        def forward() -> np.ndarray:
            nonlocal saved
            loss, saved = ops.forward(inputs.params, inputs.x, inputs.y)
            return loss

        return Phases(
            step=_QUIET(lambda: ops.step(inputs.params, inputs.x, inputs.y)),
            forward=_QUIET(forward),
            backward=_QUIET(lambda: ops.backward(inputs.params, inputs.x, saved)),
        )
