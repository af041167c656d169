"""How the CUDA kernels divide a stage among blocks."""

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
    """`struct Grid` of cuda/stage.cuh: the (rows, columns, depth) of a stage, and of each of its blocks."""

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


def cuda_grid(kind: str, whole: tuple[int, int, int], multiprocessors: int) -> Grid:
    """The constants restate those of cuda/rowwise.cuh and cuda/product.cuh."""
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
