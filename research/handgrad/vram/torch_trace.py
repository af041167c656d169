"""A record of allocations and frees, and what it costs on a GPU.

PyTorch frees a tensor's memory when the last reference to it goes, and so does CPython with a `Storage`. So code that
holds its references as PyTorch does records PyTorch's frees, with no bookkeeping of lifetimes.
"""

from collections import Counter
from dataclasses import dataclass
from typing import Literal

from handgrad.vram.caching_allocator import Block, CachingAllocator
from handgrad.vram.footprint import Footprint

Kind = Literal["weights", "gradients", "optimizer", "activations", "batch", "workspace"]


@dataclass(slots=True, eq=False)
class TracedBuffer:
    size: int
    kind: Kind


Trace = list[TracedBuffer]  # a buffer's first entry is its allocation, and its second is its free


class Storage:
    def __init__(self, trace: Trace, size: int, kind: Kind) -> None:
        self._trace, self.buffer = trace, TracedBuffer(size, kind)
        trace.append(self.buffer)

    def __del__(self) -> None:
        self._trace.append(self.buffer)


def replay(trace: Trace) -> Footprint:
    allocator = CachingAllocator()
    blocks: dict[TracedBuffer, Block] = {}
    peak, alive_at_peak = 0, []
    for buffer in trace:
        if buffer in blocks:
            allocator.free(blocks.pop(buffer))
            continue
        blocks[buffer] = allocator.allocate(buffer.size)
        if allocator.allocated > peak:
            peak, alive_at_peak = allocator.allocated, list(blocks)
    sizes: Counter[str] = Counter()
    for buffer in alive_at_peak:
        sizes[buffer.kind] += buffer.size
    sizes["workspace"] += peak - sizes.total()
    return Footprint(**sizes, reserve=allocator.reserved - peak)
