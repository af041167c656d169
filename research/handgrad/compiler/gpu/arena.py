"""Places buffers in one allocation, so that two share bytes only if they are never needed at the same time."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

from handgrad.compiler.gpu.plan import Buffer, Stage

ALIGNMENT = 256  # bytes; what CUDA's allocator gives, and a whole number of cache lines


def aligned(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


def place_in_order(buffers: Iterable[Buffer]) -> int:
    """Sets the offsets of buffers that all live at once, and returns the bytes used."""
    end = 0
    for buffer in buffers:
        buffer.offset, end = end, end + aligned(buffer.nbytes)
    return end


def lifetimes(
    stages: list[Stage[Any]],
    backward_level: int,
    output_homes: Collection[str] = ("results",),
    donated: Collection[Buffer] = (),
) -> dict[Buffer, tuple[int, int]]:
    """Returns the first and last level that needs each result, donated input and buffer of the arena.

    Where the passes run apart, the results and what forward leaves for backward always are, so that either pass can
    run any number of times.
    """
    spans: dict[Buffer, tuple[int, int]] = {}
    end = stages[-1].level
    for stage in stages:
        for buffer in (tensor.buffer.over or tensor.buffer for tensor in stage.tensors()):
            first = spans[buffer][0] if buffer in spans else stage.level
            if buffer in donated:
                spans[buffer] = (stages[0].level, stage.level)
            elif buffer.home in output_homes:
                spans[buffer] = (0 if backward_level else first, end)
            elif buffer.home == "arena":
                spans[buffer] = (first, end if first < backward_level <= stage.level else stage.level)
    return spans


def place_by_lifetime(spans: dict[Buffer, tuple[int, int]], output_bytes: Mapping[str, int]) -> int:
    """Sets each buffer's place, given the first and last level that need it, and returns the bytes of the arena.

    The largest goes first, each into the lowest gap that is free for all of its life. That is in one of the outputs'
    allocations if it can be, since a gradient's memory is idle until the gradient is written.
    """
    placed = [buffer for buffer in spans if buffer.home in output_bytes]
    for buffer in sorted((buffer for buffer in spans if buffer.home == "arena"), key=lambda buffer: -buffer.nbytes):
        first, last = spans[buffer]
        rivals = [other for other in placed if spans[other][0] <= last and first <= spans[other][1]]
        ends = {home: _lowest_gap(buffer.nbytes, rivals, home) + buffer.nbytes for home in output_bytes}
        buffer.home = next((home for home, end in ends.items() if end <= output_bytes[home]), "arena")
        buffer.offset = _lowest_gap(buffer.nbytes, rivals, buffer.home)
        placed.append(buffer)
    return max((aligned(buffer.offset + buffer.nbytes) for buffer in placed if buffer.home == "arena"), default=0)


def _lowest_gap(nbytes: int, rivals: list[Buffer], home: str) -> int:
    offset = 0
    for rival in sorted((rival for rival in rivals if rival.home == home), key=lambda rival: rival.offset):
        if offset + nbytes <= rival.offset:
            break
        offset = max(offset, aligned(rival.offset + rival.nbytes))
    return offset
