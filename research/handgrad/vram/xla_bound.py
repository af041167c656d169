"""An upper bound on the temporaries of a program of ours that XLA compiles: nothing that it may store is ever freed."""

import math
from collections import Counter

from handgrad.compiler.gpu.arena import aligned
from handgrad.model import ARITHMETIC, MATMULS, SUMS, Program, Value
from handgrad.model.ir import untransposed
from handgrad_native.blocks import Limits

_MOST_JOINED = 2**26  # bytes


def stored_bytes(program: Program, operand_size: int, limits: Limits, is_differentiated: bool = False) -> int:
    """XLA stores the operands and results of matmuls, sums with their terms, and values with several readers.

    Autodiff's backward pass makes a gradient for each of those, and for each parameter.
    """
    readers = Counter(untransposed(arg) for value in program.values for arg in set(value.args))
    stored: dict[tuple[Value, int], int] = {}  # elements, by the value and its item size

    def store(value: Value, size: int = 4, is_padded: bool = False) -> None:
        elements = math.prod(side + -side % 8 * is_padded for side in value.shape)
        if value.op != "input" or size != 4 or is_padded:
            stored[value, size + is_padded * (elements > math.prod(value.shape))] = size * elements

    for value in program.values:
        if value.op in MATMULS:
            is_padded = operand_size == 2
            for operand in map(untransposed, value.args):
                store(operand, operand_size, is_padded)
                if is_padded and 1 in value.shape:
                    store(operand)
            store(value, is_padded=is_padded)
        if value.op in SUMS and value.args[0].op in ARITHMETIC and (value.op == "column_sum" or is_differentiated):
            store(value.args[0])
        if value.op in MATMULS | SUMS or (value.op in ARITHMETIC and readers[value] > 1):
            store(value)
    total = sum(map(aligned, stored.values()))
    matmuls = [value for value in program.values if value.op == "matmul"]
    for side in (0, 1):  # XLA makes one of the matmuls that share an operand, from a copy of the others joined
        uses = Counter(value.args[side] for value in matmuls)
        joined = (value.args[1 - side] for value in matmuls if uses[value.args[side]] > 1)
        total += sum(min(_MOST_JOINED, operand_size * math.prod(other.shape)) for other in joined)
    if is_differentiated:
        total = 2 * total + sum(aligned(4 * math.prod(value.shape)) for value in program.inputs.values())
    return total + limits.cublas_workspace
