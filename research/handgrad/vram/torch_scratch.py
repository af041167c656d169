"""What the CUDA kernels of PyTorch 2.11 take from its allocator besides their results, in bytes."""

from handgrad.vram.amounts import MIB
from handgrad_native.blocks import Limits, ceil_div

CUBLAS_LT_WORKSPACE = MIB
_LARGEST_OFFSET = 2**31 - 1  # a reduction indexes bytes with 32 bits
_BLOCK_THREADS, _WARP = 512, 32
_LEAST_ROWS, _MOST_ROWS = 16, 256  # that one thread sums, once the rows are shared among blocks


def cublas_workspace(limits: Limits) -> int:
    """Each thread that multiplies keeps one. Later releases give Blackwell the size of Hopper."""
    return 32 * MIB if limits.capability // 10 == 9 else 8 * MIB + 128 * 1024


def column_sum_launches(rows: int, columns: int, itemsize: int) -> list[int]:
    """The rows of each launch: a matrix is halved until 32 bits index it."""
    if rows == 1 or rows * columns * itemsize <= _LARGEST_OFFSET:
        return [rows]
    return column_sum_launches(rows // 2, columns, itemsize) + column_sum_launches(rows - rows // 2, columns, itemsize)


def column_sum_scratch(rows: int, columns: int, itemsize: int, limits: Limits) -> tuple[int, ...]:
    """The partial sums and the semaphores of one launch, if several blocks share a column.

    PyTorch sizes the partial sums as if each block wrote every column, so they can pass 100 MiB. A sum along the
    contiguous axis, which a single column is, takes a few KiB and is left out.
    """
    if columns == 1:
        return ()
    vector = next(size for size in (4, 2, 1) if columns % size == 0)
    threads = _BLOCK_THREADS // vector
    widest = min(_power_of_two_below(columns // vector), threads)
    height = min(_power_of_two_below(rows), threads // min(widest, _WARP))
    width = min(widest, threads // height)
    rows_a_thread = ceil_div(rows, height)
    blocks_across = ceil_div(columns // vector, width)
    resident_blocks = limits.multiprocessors * (_resident_threads(limits) // (width * height))
    if rows_a_thread < _MOST_ROWS or blocks_across > resident_blocks:
        return ()
    to_fill_card = min(ceil_div(resident_blocks, blocks_across), ceil_div(rows_a_thread, _LEAST_ROWS))
    blocks_down = max(to_fill_card, ceil_div(rows_a_thread, _MOST_ROWS))
    if blocks_down == 1:
        return ()
    return max(itemsize, 4) * columns * blocks_down * width * vector, 4 * blocks_across


def _resident_threads(limits: Limits) -> int:
    """On one multiprocessor."""
    return {75: 1024, 86: 1536, 87: 1536, 89: 1536}.get(limits.capability, 1536 if limits.capability >= 110 else 2048)


def _power_of_two_below(count: int) -> int:
    return 1 << (count.bit_length() - 1)
