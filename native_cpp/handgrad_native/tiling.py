"""How the C++ and CUDA kernels divide a stage among blocks."""

import math
from dataclasses import dataclass


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def share(total: int, blocks: int, multiple: int = 1) -> int:
    """The size of a block, when `total` is cut into at most `blocks` blocks whose size is a multiple of `multiple`."""
    return ceil_div(ceil_div(total, max(1, blocks)), multiple) * multiple


def power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()


@dataclass(frozen=True)
class Grid:
    """`struct Grid` of stage.hpp: the (rows, columns, depth) of a stage, and of each of its blocks."""

    whole: tuple[int, int, int]
    block: tuple[int, int, int]

    @property
    def row_blocks(self) -> int:
        return ceil_div(self.whole[0], self.block[0])

    @property
    def column_blocks(self) -> int:
        return ceil_div(self.whole[1], self.block[1])

    @property
    def depth_blocks(self) -> int:
        return ceil_div(self.whole[2], self.block[2])

    @property
    def depth(self) -> int:
        return self.block[2]

    @property
    def blocks(self) -> int:
        return self.row_blocks * self.column_blocks * self.depth_blocks


def cpu_grid(kind: str, whole: tuple[int, int, int], threads: int) -> Grid:
    """A few blocks a thread, unless that would make a block shorter than the 20 µs or so that a wake-up costs."""
    rows, columns, depth = whole
    work = math.prod(whole) // 32 if kind == "product" else math.prod(whole)  # in elementwise operations
    blocks = 1 if threads == 1 else max(1, min(4 * threads, work // 2**16))
    if kind == "rowwise":
        width = min(columns, 1024)  # kMostBlockColumns in cpu/rowwise.hpp
        return Grid((rows, columns, 1), (share(rows, blocks // ceil_div(columns, width)), width, 1))
    if kind == "group_dot":
        return Grid(whole, (share(rows, blocks), columns, depth))
    if kind == "group_outer":
        return Grid(whole, (rows, columns, share(depth, blocks)))
    # At most kBlockRows × kBlockColumns of cpu/product.hpp, in whole micro-tiles.
    height, width = share(rows, ceil_div(rows, 240), 12), share(columns, ceil_div(columns, 256), 32)
    spare = blocks // (ceil_div(rows, height) * ceil_div(columns, width))
    if depth > 4 * max(rows, columns):
        return Grid(whole, (height, width, share(depth, spare, 16)))
    return Grid(whole, (share(height, min(spare, ceil_div(height, 48)), 12), width, depth))


def cuda_grid(kind: str, whole: tuple[int, int, int], multiprocessors: int) -> Grid:
    """The constants restate those of cuda/rowwise.cuh and cuda/products.cu."""
    rows, columns, depth = whole
    if kind == "rowwise":
        width = min(max(power_of_two(columns), 4), 128)
        blocks = 4 * multiprocessors // ceil_div(columns, width)
        return Grid((rows, columns, 1), (share(rows, blocks, 1024 // width), width, 1))
    if kind == "group_dot":
        return Grid(whole, (share(rows, 16 * multiprocessors), columns, depth))
    if kind == "group_outer":
        height, width = max(1, 256 // columns), min(columns, 256)
        blocks = 8 * multiprocessors // (ceil_div(rows, height) * ceil_div(columns, width))
        return Grid(whole, (height, width, share(depth, blocks, 32)))
    width = 128 if columns > 64 else 32
    blocks = 2 * multiprocessors // (ceil_div(rows, 128) * ceil_div(columns, width))
    return Grid(whole, (128, width, share(depth, min(blocks, depth // 256), 32)))
