"""A lower bound of the bytes that a training step reads and writes. It holds however well the kernels are fused."""

import math

from handgrad.compiler.lowering import scoring_program, step_program
from handgrad.model import ITEMSIZES, Program, computed_from
from handgrad.vram.footprint import MOMENTS, Job

_WIDEST_ON_CHIP = 256  # columns; a narrower result can pass from one matmul to the next in registers


def least_traffic(job: Job, row_bytes: int, fuses_update: bool) -> int:
    """`row_bytes` is a sample's size as the data set stores it. An update that is fused stores no gradient."""
    net, operand = job.net, ITEMSIZES[job.precision.operand]
    program = step_program(net, job.batch, job.precision) if net.traced.derivation else scoring_program(net, job.batch)
    passes = 4  # read a weight in fp32, or else its 16-bit copy, which was written before
    update = 8 * (1 + MOMENTS[job.optimizer]) + 8 * (not fuses_update)
    rows = job.batch * (row_bytes + 2 * operand * net.n)  # gathered into x, which is then read
    return net.parameter_count * (passes + update) + rows + 2 * operand * _largest_between_matmuls(program)


def _largest_between_matmuls(program: Program) -> int:
    """The elements of the largest operand that comes from another matmul, and is too wide to stay on the chip."""
    matmuls = [value for value in program.values if value.op == "matmul"]
    operands = {arg for matmul in matmuls for arg in matmul.args}.intersection(computed_from(program.values, matmuls))
    return max((math.prod(arg.shape) for arg in operands if min(arg.shape) > _WIDEST_ON_CHIP), default=0)
