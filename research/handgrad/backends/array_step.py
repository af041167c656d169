"""A network's step on arrays, one operation at a time. It serves NumPy as it stands, and JAX under `jax.jit`."""

import functools

from handgrad.backends.base import Result
from handgrad.compiler.lowering import step_program
from handgrad.model.arrays import Array, ArrayOps, Arrays
from handgrad.model.network import Network
from handgrad.model.precision import Precision
from handgrad.model.routine import Routine


@functools.lru_cache(256)
def _routines(net: Network, batch: int, precision: Precision) -> dict[str, Routine]:
    program = step_program(net, batch, precision, as_written=True)
    loss, *grads = program.outputs.values()
    return {
        "step": Routine(program, [loss, *grads]),
        "forward": Routine(program, [loss, *program.saved]),
        "backward": Routine(program, grads, program.saved),
    }


class ArrayStep:
    """It takes and gives arrays in the shapes that users give."""

    def __init__(self, net: Network, precision: Precision, ops: ArrayOps) -> None:
        self._net, self._precision, self._ops = net, precision, ops

    def step(self, params: Arrays, x: Array, y: Array) -> Result:
        loss, *grads = self._run("step", params, x, y)
        return loss.reshape(()), self._shaped(grads)

    def forward(self, params: Arrays, x: Array, y: Array) -> tuple[Array, list[Array]]:
        loss, *saved = self._run("forward", params, x, y)
        return loss.reshape(()), saved

    def backward(self, params: Arrays, x: Array, y: Array, saved: list[Array]) -> Arrays:
        return self._shaped(self._run("backward", params, x, y, saved))

    def _run(self, phase: str, params: Arrays, x: Array, y: Array, saved: list[Array] | None = None) -> list[Array]:
        inputs = {name: params[name].reshape(shape) for name, shape in self._net.matrix_shapes.items()} | {"x": x}
        inputs |= {} if y is None else {"y": y.reshape(x.shape[0], -1)}
        wide = {name: array.astype(self._ops.dtype, copy=False) for name, array in inputs.items()}
        return _routines(self._net, x.shape[0], self._precision)[phase].run(self._ops, wide, saved or ())

    def _shaped(self, grads: list[Array]) -> Arrays:
        return {name: grad.reshape(shape) for (name, shape), grad in zip(self._net.shapes.items(), grads, strict=True)}
