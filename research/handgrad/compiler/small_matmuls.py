"""The matmuls and sums that XLA, untimed, runs on a few multiprocessors, and that `train` on `jax` spreads itself."""

from handgrad.model import Precision
from handgrad_native.blocks import ceil_div

SUMMED_ROWS = 64  # of one partial sum


def is_thin(m: int, n: int, k: int) -> bool:
    """Whether it is to be a multiplication and a sum, which XLA fuses with the work around it."""
    return min(m, n, k) <= 16 and m * n * k <= 2**21


def padded(side: int, precision: Precision) -> int:
    """cuBLAS's tensor-core kernels want each side of a 16-bit matmul to be a multiple of 8."""
    return side if precision.operand == precision.sums else side + -side % 8


def split_k(m: int, n: int, k: int, precision: Precision) -> int:
    """Returns how many partial sums it is to be made of. Tensor cores end a small matmul too soon to gain from that."""
    most = min(8, k // 32, 2**19 // (m * n)) if precision.name == "fp32" else 1
    return max((parts for parts in range(1, most + 1) if k % parts == 0), default=1)


def partial_sums(rows: int) -> int:
    """Returns how many partial sums a column sum starts with, or 0 if it is short enough to take at once."""
    return ceil_div(rows, SUMMED_ROWS) if rows >= 16 * SUMMED_ROWS else 0
