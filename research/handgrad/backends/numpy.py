"""`numpy`: the derivation on arrays, one operation at a time, as it is written. `jax` jits the same step."""

import functools
from typing import Any

import numpy as np

from handgrad.backends import arrays
from handgrad.backends.base import Backend, Inputs, Phases, Result
from handgrad.compiler.loss_scaling import CHECKED_LOSS, SCALES, scaled_step
from handgrad.compiler.lowering import step_program
from handgrad.model import DTYPES, Network, Precision, Routine
from handgrad.model.arrays import Array, ArrayOps, Arrays

_QUIET = np.errstate(over="ignore", under="ignore")  # σ(−1000) = 1 / (1 + ∞) is right


@functools.lru_cache(256)
def _routines(net: Network, batch: int, precision: Precision, as_written: bool, tries: str) -> dict[str, Routine]:
    if is_scaled := bool(tries):
        program = scaled_step(net, batch, is_first=tries == "first")
    else:
        program = step_program(net, batch, precision, as_written=as_written)
    outputs = program.outputs
    loss, grads = outputs["loss"], [outputs[name] for name in net.differentiable]
    return {
        "step": Routine(program, [outputs[CHECKED_LOSS], *grads, outputs[SCALES]] if is_scaled else [loss, *grads]),
        "forward": Routine(program, [loss, *program.saved]),
        "backward": Routine(program, grads, program.saved),
    }


class ArrayStep:
    """A network's step, which takes and gives arrays in the shapes that users give.

    With SCALES among the parameters, it is one of the tries of `retries.py`.
    """

    def __init__(self, net: Network, precision: Precision, ops: ArrayOps) -> None:
        self._net, self._precision, self._ops = net, precision, ops

    def step(self, params: Arrays, x: Array, y: Array) -> Result:
        loss, *grads = self._run("step", params, x, y)
        scales = {SCALES: grads.pop()} if SCALES in params else {}
        return loss.reshape(()), self._shaped(grads) | scales

    def forward(self, params: Arrays, x: Array, y: Array) -> tuple[Array, list[Array]]:
        loss, *saved = self._run("forward", params, x, y)
        return loss.reshape(()), saved

    def backward(self, params: Arrays, x: Array, y: Array, saved: list[Array]) -> Arrays:
        return self._shaped(self._run("backward", params, x, y, saved))

    def _run(self, phase: str, params: Arrays, x: Array, y: Array, saved: list[Array] | None = None) -> list[Array]:
        inputs = {name: params[name].reshape(shape) for name, shape in self._net.matrix_shapes.items()} | {"x": x}
        inputs |= {} if y is None else {"y": y.reshape(x.shape[0], -1)}
        tries = "" if SCALES not in params else "first" if params[SCALES] is None else "later"
        inputs |= {SCALES: params[SCALES]} if tries == "later" else {}
        wide = {name: array.astype(self._ops.dtype, copy=False) for name, array in inputs.items()}
        routines = _routines(self._net, x.shape[0], self._precision, isinstance(self._ops, NumpyOps), tries)
        return routines[phase].run(self._ops, wide, saved or ())

    def _shaped(self, grads: list[Array]) -> Arrays:
        shapes = self._net.gradient_shapes()
        return {name: grad.reshape(shape) for (name, shape), grad in zip(shapes.items(), grads, strict=True)}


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
