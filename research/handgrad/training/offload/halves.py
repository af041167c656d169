"""How a block of fp32 weights is held beside the copy that matmuls read.

A bf16 copy is the upper half of each word, rounded. So only the lower half is kept with it, and the two give back every
bit. That spares two bytes a weight on the GPU, or on the bus at every step. The one difference from a cast is that a
weight exactly between two bf16 values goes to the larger in size, and not to the even one.
"""

from typing import Any

import numpy as np

from handgrad.model.precision import DTYPES, Precision
from handgrad.vram.plan import COPIES, WEIGHTS

_HALF_UNIT = np.uint32(2**15)


def parted(weights: Any, precision: Precision) -> dict[str, Any]:
    """Splits a NumPy or JAX array of fp32 weights into what is stored, by the kind of state."""
    if precision.operand == "fp32":
        return {WEIGHTS: weights}
    if precision.operand == "fp16":
        return {WEIGHTS: weights, COPIES: weights.astype(DTYPES["fp16"])}
    words = weights.view(np.uint32) + _HALF_UNIT
    return {WEIGHTS: words.astype(np.uint16), COPIES: (words >> 16).astype(np.uint16).view(DTYPES["bf16"])}


def needed_kinds(precision: Precision) -> tuple[str, ...]:
    """The arguments of `rejoined`."""
    return (WEIGHTS, COPIES) if precision.operand == "bf16" else (WEIGHTS,)


def rejoined(weights: Any, upper: Any = None) -> Any:
    if upper is None:
        return weights
    return ((upper.view(np.uint16).astype(np.uint32) << 16 | weights) - _HALF_UNIT).view(np.float32)
