"""The arithmetic and the memory traffic of a recorded program."""

import math
from dataclasses import dataclass

from handgrad.model.precision import ITEMSIZES, Precision
from handgrad.model.recorder import ARITHMETIC, SUMS, Recording, Value


@dataclass(frozen=True)
class Cost:
    flops: int  # two for each term of a matmul; one for each element of anything else, exp and tanh included
    matmul_flops: int  # those of the matmuls alone
    least_bytes: int  # every input read once and every result written once
    value_bytes: int  # the inputs, the results, and the largest value between them, all at once


def _flops(value: Value) -> int:
    if value.op == "matmul":
        return 2 * math.prod(value.shape) * value.args[0].shape[1]
    if value.op in ("group_dot", "group_outer"):
        return 2 * math.prod(value.args[0].shape)
    if value.op in SUMS:
        return math.prod(value.args[0].shape)
    return math.prod(value.shape) if value.op in ARITHMETIC else 0


def step_cost(recording: Recording, precision: Precision) -> Cost:
    operand, sums = ITEMSIZES[precision.operand], ITEMSIZES[precision.sums]
    read = sum(math.prod(value.shape) * (sums if name == "y" else operand) for name, value in recording.inputs.items())
    written = sums * (1 + sum(math.prod(grad.shape) for grad in recording.grads.values()))
    calls = recording.forward + recording.backward
    largest = sums * max(math.prod(value.shape) for value in calls if value.op in ARITHMETIC)
    matmuls = sum(_flops(value) for value in calls if value.op == "matmul")
    return Cost(sum(map(_flops, calls)), matmuls, read + written, read + written + largest)
