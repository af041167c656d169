"""PyTorch's CUDA caching allocator with its default settings, on one stream.

It takes segments from the driver and keeps them. A request gets the smallest free block of its pool that holds it, the
rest of that block is split off, and a freed block merges with its free neighbours in the same segment. When the GPU is
full, it gives back the segments that are wholly free, and tries again.
"""

import bisect
import math
from dataclasses import dataclass

from handgrad.vram.amounts import MIB

GRAIN = 512
LARGEST_SMALL_REQUEST = MIB


@dataclass(slots=True, eq=False)
class Block:
    address: int
    size: int
    pool: list["Block"]  # the free blocks of its kind, best fit first
    before: "Block | None" = None
    after: "Block | None" = None
    free: bool = False


class CachingAllocator:
    def __init__(self, room: float = math.inf) -> None:
        """The `room` grows to whatever is reserved after the free segments have been given back."""
        self.room, self.most_reserved, self._lowest = room, 0, 0
        self.allocated = 0  # torch.cuda.memory_allocated: whole blocks, with any rest too small to split off
        self.reserved = 0  # torch.cuda.memory_reserved
        self._small_pool: list[Block] = []
        self._large_pool: list[Block] = []

    def allocate(self, requested: int) -> Block:
        size = _round_up(requested, GRAIN)
        small = size <= LARGEST_SMALL_REQUEST
        pool = self._small_pool if small else self._large_pool
        best = bisect.bisect_left(pool, size, key=lambda block: block.size)
        block = pool.pop(best) if best < len(pool) else self._new_segment(_segment_size(size), pool)
        if block.size - size > (0 if small else LARGEST_SMALL_REQUEST):
            _split(block, size)
        block.free = False
        self.allocated += block.size
        return block

    def free(self, block: Block) -> None:
        self.allocated -= block.size
        if block.after and block.after.free:
            block.pool.remove(block.after)
            _merge(block, block.after)
        if (before := block.before) and before.free:
            block.pool.remove(before)
            _merge(before, block)
            block = before
        _add_to_pool(block)

    def _new_segment(self, size: int, pool: list[Block]) -> Block:
        """Addresses only break ties between equal blocks. The driver's usually fall from one segment to the next."""
        if self.reserved + size > self.room:
            for own in (self._small_pool, self._large_pool):
                self.reserved -= sum(block.size for block in own if not (block.before or block.after))
                own[:] = [block for block in own if block.before or block.after]
        self.reserved, self._lowest = self.reserved + size, self._lowest - size
        self.room, self.most_reserved = max(self.room, self.reserved), max(self.most_reserved, self.reserved)
        return Block(self._lowest, size, pool)


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def _segment_size(size: int) -> int:
    if size <= LARGEST_SMALL_REQUEST:
        return 2 * MIB
    return 20 * MIB if size < 10 * MIB else _round_up(size, 2 * MIB)


def _add_to_pool(block: Block) -> None:
    block.free = True
    bisect.insort(block.pool, block, key=lambda block: (block.size, block.address))


def _split(block: Block, size: int) -> None:
    rest = Block(block.address + size, block.size - size, block.pool, block, block.after)
    if block.after:
        block.after.before = rest
    block.size, block.after = size, rest
    _add_to_pool(rest)


def _merge(first: Block, second: Block) -> None:
    first.size += second.size
    first.after = second.after
    if second.after:
        second.after.before = first
