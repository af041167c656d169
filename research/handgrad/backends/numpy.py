"""`numpy`: the derivation, run as it is written."""

from typing import Any

import numpy as np

from handgrad.backends import arrays
from handgrad.backends.array_step import ArrayStep
from handgrad.backends.base import Backend, Inputs, Phases, Result
from handgrad.model.arrays import Array, ArrayOps
from handgrad.model.precision import DTYPES

_QUIET = np.errstate(over="ignore", under="ignore")  # σ(−1000) = 1 / (1 + ∞) is right


class NumpyOps(ArrayOps):
    """NumPy fuses nothing, so it takes these sums without storing their terms."""

    def group_dot(self, x: Array, w: Array) -> Array:
        return np.einsum("rkj,kj->rk", x.reshape(x.shape[0], -1, w.shape[1]), w)

    def group_outer(self, x: Array, dz: Array) -> Array:
        return np.einsum("rkj,rk->kj", x.reshape(*dz.shape, -1), dz)


class NumpyBackend(Backend):
    def convert(self, array: Any, dtype: str, x: Any) -> np.ndarray:
        return arrays.to_numpy(array, dtype)

    def step(self, inputs: Inputs, seed: int) -> Result:
        return self.phases(inputs, seed).step()

    def phases(self, inputs: Inputs, seed: int | None) -> Phases:
        ops = ArrayStep(self.net, self.precision, NumpyOps(self.dropout_keys(seed), DTYPES[self.precision.sums]))
        arguments, saved = (inputs.params, inputs.x, inputs.y), list[Array]()

        def forward() -> np.ndarray:
            nonlocal saved
            loss, saved = ops.forward(*arguments)
            return loss

        return Phases(
            step=_QUIET(lambda: ops.step(*arguments)),
            forward=_QUIET(forward),
            backward=_QUIET(lambda: ops.backward(*arguments, saved)),
        )
