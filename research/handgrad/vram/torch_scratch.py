"""What the CUDA kernels of PyTorch 2.11 take from its allocator besides their results, in bytes."""

import math
from collections.abc import Callable
from typing import Any

from handgrad.vram import cudnn
from handgrad.vram.amounts import MIB
from handgrad_native.blocks import Limits, ceil_div

Launches = list[tuple[int, ...]]  # the buffers of each launch, which are freed before the next
# A function of the GPU's limits and of some numbers, and those numbers. Each is a polynomial in the batch.
Scratch = tuple[Callable[..., Launches], tuple[int, ...]]

CUBLAS_LT_WORKSPACE = MIB
MATMULS = ("mm", "addmm", "bmm", "baddbmm", "mv", "addmv", "dot")
_LARGEST_OFFSET = 2**31 - 1  # a reduction indexes bytes with 32 bits
_BLOCK_THREADS, _WARP = 512, 32
_LEAST_ROWS, _MOST_ROWS = 16, 256  # that one thread sums, once the rows are shared among blocks


def scratch_of(name: str, args: Any, result: Any) -> Scratch | None:
    """Of the ATen operation of this name."""
    if name in MATMULS:  # cuBLAS needs a matrix to have a stride of 1
        factors = [a for a in args if hasattr(a, "stride")][-2:]
        return _as_given, tuple(_bytes(a) for a in factors if 1 not in a.stride()[-2:] or 0 in a.stride()[-2:])
    if name == "convolution":
        return _convolution(args[0], args[1], result, args[8], is_forward=True)
    if name == "convolution_backward":
        return _convolution(args[1], args[2], args[0], args[9], is_forward=False)
    if name == "sum" and len(args) > 1 and args[1] and args[0].is_contiguous():
        a, axes = args[0], sorted(axis % max(1, args[0].dim()) for axis in args[1])
        if axes == list(range(len(axes))) and len(axes) < a.dim():
            return _column_sums, (math.prod(a.shape[: len(axes)]), math.prod(a.shape[len(axes) :]), a.itemsize)
    if name == "embedding_dense_backward":
        return _embedding_sums, (args[1].numel(), args[2], args[0].shape[-1])
    if name == "_embedding_bag_backward":
        return _embedding_sums, (args[1].numel(), args[6], args[0].shape[-1])
    if name.startswith("_scaled_dot_product") and name.endswith("_backward"):
        return _attention_sums(args[1], args[2])
    return None


def _bytes(tensor: Any) -> int:
    return tensor.numel() * tensor.itemsize


def _as_given(_: Limits, *sizes: int) -> Launches:
    return [sizes]


def _convolution(x: Any, w: Any, out: Any, groups: int, is_forward: bool) -> Scratch:
    """Tensor cores take the channels last, in multiples of 16 bytes, so cuDNN keeps such copies in its workspace.

    A depthwise convolution needs none, and neither does the forward pass of a 1×1 one, or of one on an image's colours.
    With less memory free, PyTorch asks cuDNN for a smaller workspace.
    """

    def is_channels_last(a: Any) -> bool:
        return a.dim() > 3 and a.shape[1] > 1 and a.stride(1) == 1 and a.movedim(1, -1).is_contiguous()

    copies = [_bytes(a) for a in (x, out) if not a.is_contiguous() and not is_channels_last(a)]
    is_direct = groups == x.shape[1] > 1 or (is_forward and (x.shape[1] < 4 or math.prod(w.shape[2:]) == 1))
    if is_direct or is_channels_last(x) or is_channels_last(w):
        return _as_given, tuple(copies)
    padded = (a.numel() // a.shape[1] * 16 * ceil_div(a.shape[1] * a.itemsize, 16) for a in (x, w, out))
    return _as_given, (*copies, sum(padded))


def _attention_sums(q: Any, k: Any) -> Scratch:
    """The gradients of shared keys and values are first made for each head."""
    heads = q.shape[1]
    spread = [_bytes(k) * heads // k.shape[1]] * 2 * (heads != k.shape[1])
    return _as_given, (*cudnn.attention_sums(*q.shape), *spread)


def _embedding_sums(_: Limits, indices: int, entries: int, width: int) -> Launches:
    """Many indices are sorted, and their rows are first summed ten at a time."""
    return [(8 * indices, 8 * indices, 4 * width * (indices // 10 + min(indices, entries)))] * (indices > 3072)


def _column_sums(limits: Limits, rows: int, columns: int, itemsize: int) -> Launches:
    launches = column_sum_launches(rows, columns, itemsize) if rows and columns else []
    return [column_sum_scratch(own, columns, itemsize, limits) for own in launches]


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
