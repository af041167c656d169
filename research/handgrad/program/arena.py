"""Places buffers in one allocation, so that two share bytes only if they are never needed at the same time."""

from collections.abc import Iterable
from typing import Any

from handgrad.program.plan import Buffer, Stage

ALIGNMENT = 256  # bytes; what CUDA's allocator gives, and a whole number of cache lines


def aligned(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


def place_in_order(buffers: Iterable[Buffer]) -> int:
    """Sets the offsets of buffers that all live at once, and returns the bytes used."""
    end = 0
    for buffer in buffers:
        buffer.offset, end = end, end + aligned(buffer.nbytes)
    return end


def lifetimes(stages: list[Stage[Any]], backward_level: int) -> dict[Buffer, tuple[int, int]]:
    """The first and last level at which each buffer of the arena is needed, for stages in order.

    What forward leaves for backward lives to the end, so that backward can run any number of times.
    """
    spans: dict[Buffer, tuple[int, int]] = {}
    for stage in stages:
        for buffer in (tensor.buffer for tensor in stage.tensors() if tensor.buffer.home == "arena"):
            first = spans[buffer][0] if buffer in spans else stage.level
            spans[buffer] = (first, stages[-1].level if first < backward_level <= stage.level else stage.level)
    return spans


def place_by_lifetime(spans: dict[Buffer, tuple[int, int]]) -> int:
    """Sets each buffer's offset, given the first and last level that need it, and returns the bytes used.

    The largest goes first, each into the lowest gap that is free for all of its life.
    """
    placed: list[Buffer] = []
    for buffer in sorted(spans, key=lambda buffer: -buffer.nbytes):
        first, last = spans[buffer]
        rivals = [other for other in placed if spans[other][0] <= last and first <= spans[other][1]]
        buffer.offset = 0
        for rival in sorted(rivals, key=lambda other: other.offset):
            if buffer.offset + buffer.nbytes <= rival.offset:
                break
            buffer.offset = max(buffer.offset, aligned(rival.offset + rival.nbytes))
        placed.append(buffer)
    return max((aligned(buffer.offset + buffer.nbytes) for buffer in placed), default=0)
