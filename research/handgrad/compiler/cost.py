"""The arithmetic and the memory traffic of a training step."""

import math
from dataclasses import dataclass

from handgrad.compiler.lowering import scoring_program, step_program
from handgrad.model import ARITHMETIC, ITEMSIZES, SUMS, Network, Precision, Value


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


def step_cost(net: Network, batch: int, precision: Precision) -> Cost:
    """Counts the derivation. With none, the step counts as three times the plain formula, by the usual rule."""
    passes = 1 if net.traced.derivation else 3
    program = step_program(net, batch, precision, as_written=True) if passes == 1 else scoring_program(net, batch)
    operand, sums = ITEMSIZES[precision.operand], ITEMSIZES[precision.sums]
    read = sum(math.prod(value.shape) * (sums if name == "y" else operand) for name, value in program.inputs.items())
    moved = read + sums * (1 + net.parameter_count)
    largest = sums * max(math.prod(value.shape) for value in program.values if value.op in ARITHMETIC)
    matmuls = sum(_flops(value) for value in program.values if value.op == "matmul")
    return Cost(passes * sum(map(_flops, program.values)), passes * matmuls, moved, moved + largest)
