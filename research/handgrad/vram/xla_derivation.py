"""The `jax` back end's step as XLA's ops, from the recorded derivation. All but its matmuls' operands is fp32."""

import math

from handgrad.compiler.lowering import step_program
from handgrad.model import Value
from handgrad.model.primitives import ELEMENTWISE, FUNCTIONS, ROW_REDUCTIONS
from handgrad.vram.footprint import Job
from handgrad.vram.xla_graph import Matmuls, Op, column_sum, loop, row_sum, stored

_COSTLY = {name for name, row in FUNCTIONS.items() if not row.is_piecewise_linear}


def derived_step(job: Job, inputs: dict[str, Op], matmuls: Matmuls) -> tuple[Op, dict[str, Op]]:
    program = step_program(job.net, job.batch, job.precision)
    ops: dict[Value, Op] = {}
    masks: dict[Value, Op] = {}  # as in `training_pass`, the slope of a ReLU is read from a stored mask
    for value in program.values:
        args = [ops[arg] for arg in value.args]
        if value.op == "if_positive" and (relu := value.args[0]).op == "relu":
            args[0] = masks.setdefault(relu, stored(loop(math.prod(relu.shape), 1, ops[relu.args[0]])))
        ops[value] = inputs[value.detail] if value.op == "input" else _lowered(value, args, matmuls)
    return ops[program.outputs["loss"]], {name: ops[program.outputs[name]] for name in job.net.shapes}


def _lowered(value: Value, args: list[Op], matmuls: Matmuls) -> Op:
    (rows, columns), elements = value.shape, math.prod(value.shape)
    if value.op in ELEMENTWISE:
        return loop(elements, 4, *args, is_costly=value.op in _COSTLY)
    if value.op == "transpose":
        return args[0]
    if value.op == "matmul":
        layout = "".join("T" if operand.op == "transpose" else "N" for operand in value.args)
        return matmuls(args[0], args[1], (rows, value.args[0].shape[1], columns), 4, layout)
    if value.op in ROW_REDUCTIONS:
        return row_sum(args[0], rows, 4)
    if value.op == "column_sum":
        return column_sum(args[0], value.args[0].shape[0], columns, 4)
    if value.op == "group_dot":
        return row_sum(loop(args[0].elements, 4, *args), elements, 4)
    if value.op == "group_outer":
        return column_sum(loop(args[0].elements, 4, *args), value.args[0].shape[0], elements, 4)
    return loop(elements, max(arg.itemsize for arg in args), *args)
