"""The `jax` back end's step as XLA's ops, from the recorded derivation. All but its matmuls' operands is fp32."""

import math

from handgrad.model.recorder import ELEMENTWISE, ROW_REDUCTIONS, Recorder, Value, record
from handgrad.vram.footprint import Job
from handgrad.vram.xla_graph import Matmuls, Op, column_sum, loop, row_sum, stored

_COSTLY = frozenset({"exp", "log", "sigmoid", "tanh"})


class _MaskRecorder(Recorder):
    """As in `training_pass`, the slope of a ReLU is read from a stored mask."""

    def relu(self, a: Value) -> Value:
        return self.elementwise("relu", a)

    def if_positive(self, test: Value, then: Value | float, otherwise: Value | float) -> Value:
        if test.op == "relu":
            test = self.call("mask", test.args, test.shape)
        return super().if_positive(test, then, otherwise)


def derived_step(job: Job, inputs: dict[str, Op], matmuls: Matmuls) -> tuple[Op, dict[str, Op]]:
    recording = record(job.net, job.batch, job.precision, _MaskRecorder())
    ops: dict[Value, Op] = {}
    for value in recording.forward + recording.backward:
        is_input = value.op == "input"
        ops[value] = inputs[value.detail] if is_input else _lowered(value, [ops[a] for a in value.args], matmuls)
    return ops[recording.loss], {name: ops[grad] for name, grad in recording.grads.items()}


def _lowered(value: Value, args: list[Op], matmuls: Matmuls) -> Op:
    (rows, columns), elements = value.shape, math.prod(value.shape)
    if value.op in ELEMENTWISE:
        return loop(elements, 4, *args, is_costly=value.op in _COSTLY)
    if value.op == "transpose":
        return args[0]
    if value.op == "mask":
        return stored(loop(elements, 1, *args))
    if value.op == "matmul":
        first = 2 * value.detail
        layout = "".join("T" if operand.op == "transpose" else "N" for operand in value.args[first : first + 2])
        return matmuls(args[first], args[first + 1], (rows, value.args[0].shape[1], columns), 4, layout)
    if value.op in ROW_REDUCTIONS:
        return row_sum(args[0], rows, 4)
    if value.op == "column_sum":
        return column_sum(args[0], *value.args[0].shape, 4)
    if value.op == "group_dot":
        return row_sum(loop(args[0].elements, 4, *args), elements, 4)
    if value.op == "group_outer":
        return column_sum(loop(args[0].elements, 4, *args), *value.args[0].shape, 4)
    return loop(elements, max(arg.itemsize for arg in args), *args)
