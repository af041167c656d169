"""Tile sizes, chosen by rule from a stage's shape and the GPU's limits. Nothing is timed at run time."""

from dataclasses import dataclass, replace

from handgrad_native.blocks import Limits, ceil_div, cover, share

_LEAST_DOT = 16  # tl.dot needs this much of every axis
_EPILOGUE_BYTES = 20 * 1024  # of shared memory, kept for what passes between threads beside the operands
_TILE_ELEMENTS = 4096  # of a row-wise tile: 32 for each thread of four warps
# Without tensor cores, a thread loads its operands for a whole step into registers. Deeper steps spill.
_DEEPEST_IN_FP32 = 32
# Rows that straddle cache lines slow an H100's matmul by about 5% for each such operand.
USES_WORTH_A_COPY = 8192


@dataclass(frozen=True)
class Tiles:
    """A block takes `columns` columns of `block_rows` rows, `rows` at a time, and `block_k` terms of each sum,
    `depth` at a time. A tile's sides are powers of two, and may overhang the matrix."""

    whole: tuple[int, int, int]  # the stage's rows, columns and depth
    rows: int
    columns: int
    size_k: int
    block_rows: int
    block_k: int
    warps: int = 4
    stages: int = 1  # of the pipeline that loads tiles
    descriptors: bool = False  # whether a matmul loads its tiles through TMA
    pieces: int = 1  # that a thin matmul cuts each warp's stretch of a row into
    looks_ahead: bool = False  # whether a left operand that passes through registers is made one step early
    skipped: tuple[int, int] = (0, 0)  # the columns, and blocks of them, that other tiles of the same stage cover
    apart: bool = False  # whether each of several matmuls has blocks of its own

    @property
    def turns(self) -> int:
        """The tiles that a block makes, one after another."""
        return self.block_rows // self.rows

    @property
    def steps(self) -> int:
        return self.block_k // self.size_k

    @property
    def is_small(self) -> bool:
        """A matmul gets tiles this low only when it is so small that launching and waiting cost more than its work."""
        return self.rows < 64

    @property
    def computes_once(self) -> bool:
        """Whether work on a matmul's left tiles is done by one block of columns, or is too little to matter."""
        return (self.column_blocks == 1 and not any(self.skipped)) or self.is_small

    @property
    def side_rows(self) -> int:
        """The blocks of one row of tiles divide a side sum among them, and each takes this many rows."""
        sharers = 1 << max(0, (self.whole[1] // self.columns).bit_length() - 1)
        return max(_LEAST_DOT, self.rows // sharers)

    def with_narrow_edge(self) -> "list[Tiles]":
        """A matmul's tiles, and if its last few columns would waste most of a tile, narrow ones for those."""
        (rows, columns, size_k), full = self.whole, self.whole[1] // self.columns
        rest = columns % self.columns
        width = cover(rest, _LEAST_DOT, self.columns)
        if full < 2 or not rest or 4 * width > self.columns or self.is_small or self.turns > 1:
            return [self]
        stages = min(self.steps, self.stages * (2 * self.rows + self.columns) // (2 * self.rows + width), 8)
        edge = replace(self, whole=(rows, rest, size_k), columns=width, stages=stages, skipped=(columns - rest, full))
        return [replace(self, whole=(rows, columns - rest, size_k)), edge]

    def holding(self, count: int) -> "Tiles":
        """For a matmul whose epilogue loads, or sums over the rows, `count` tiles. In a block that walks, each takes a
        register for every two elements, and past 64 for a thread they spill. The blocks stay as they are.
        """
        if self.turns == 1 or self.rows <= 64 or count * self.rows * self.columns // 2 <= 64 * 32 * self.warps:
            return self
        size_k = 2 * self.size_k if self.steps % 2 == 0 else self.size_k
        return replace(self, rows=self.rows // 2, size_k=size_k, stages=min(self.stages, 4))

    def one_each(self) -> "Tiles":
        """For row-wise work with no sums over rows. A large pass is then up to a tenth faster than in a few blocks."""
        return replace(self, block_rows=self.rows, stages=1)

    @property
    def sums_late(self) -> bool:
        """Whether a tile's rows lie in different threads, so that summing them at every step would cost shuffles."""
        return self.columns * self.size_k < 8 * 32 * self.warps

    @property
    def row_blocks(self) -> int:
        return ceil_div(self.whole[0], self.block_rows)

    @property
    def column_blocks(self) -> int:
        return ceil_div(self.whole[1], self.columns)

    @property
    def split_k(self) -> int:
        return ceil_div(self.whole[2], self.block_k)

    @property
    def blocks(self) -> int:
        return self.row_blocks * self.column_blocks * self.split_k


def rowwise_tiles(rows: int, columns: int, parts: int, limits: Limits) -> Tiles:
    """Small stages get small tiles, to spread over the GPU: most of their time is spent waiting for loads."""
    least = 8 if parts >= 256 else 32 if rows == 1 or parts >= 16 else 256
    elements = cover(ceil_div(rows * columns, 2 * limits.multiprocessors), least, _TILE_ELEMENTS)
    width = cover(columns, 1, min(elements, 1024) if rows == 1 or parts >= 16 else 1024)
    if columns <= 512 and rows >= 16 * columns and elements == _TILE_ELEMENTS:  # tall blocks leave fewer parts
        width = min(width, 64)
    while width > 128 and rows > 1 and 8 * (-columns % width) > columns:  # blocks past the edge would have no work
        width //= 2
    height = cover(
        rows,
        1,
        max(1, elements // width // (2 if elements == _TILE_ELEMENTS and (parts > 1 or width == 64 < columns) else 1)),
    )
    # Work that starts from parts usually ends in sums over rows, and each block adds a part to those.
    blocks = (2 if parts > 1 else 4) * limits.multiprocessors // ceil_div(columns, width)
    block_rows = share(rows, blocks, height)
    return Tiles((rows, columns, 1), height, width, 1, block_rows, 1, stages=3 if block_rows >= 4 * height else 1)


def group_dot_tiles(rows: int, groups: int, size: int, limits: Limits) -> Tiles:
    """A tile holds whole rows of x if it can, so that the weight gradient can follow without a second read."""
    most = 2 * _TILE_ELEMENTS
    size_k = cover(size, 1, most)
    width = cover(groups, 1, most // size_k)
    warps = 8 if size_k * width > 2048 else 4
    height = cover(ceil_div(rows, limits.multiprocessors), 1, max(1, 2048 * warps // (width * size_k)))
    blocks = 8 // warps * limits.multiprocessors // ceil_div(groups, width)
    block_rows, block_k = share(rows, blocks, height), share(size, 1, size_k)
    stages = min(3, block_rows // height, limits.shared_bytes // 50_000 + 1) if block_k == size_k else 1
    return Tiles((rows, groups, size), height, width, size_k, block_rows, block_k, warps, stages)


def thin_matmul_tiles(rows: int, columns: int, size_k: int, limits: Limits) -> Tiles | None:
    """For 16-bit operands. None if the weight gradient does not fit in registers, or two tiles in shared memory.

    Each block stores a whole gradient, which for a small batch costs more than reading x again.
    """
    length = cover(size_k, 64, 2**31)
    pieces = 4 if length > 2048 else 1
    height, width = _LEAST_DOT // pieces, cover(columns, _LEAST_DOT // pieces, 2**31)
    warps = 4 if length * width <= 16_384 and length <= 1024 else 8
    fills_card = rows >= 32 * limits.multiprocessors
    if warps == 4 and fills_card and length == 1024 and limits.shared_bytes > 200_000:
        height, warps = 32, 8  # half as many blocks, and so half as many parts to add up
    stages = min(3, (limits.shared_bytes - 24 * 1024) // (2 * height * length))
    if length * width > 32_768 or width > (32 if fills_card else 16) or stages < 2:
        return None
    block_rows = share(rows, 8 // warps * limits.multiprocessors, height)
    stages = min(stages, block_rows // height)
    return Tiles((rows, columns, size_k), height, width, length, block_rows, length, warps, stages, pieces=pieces)


def group_outer_tiles(groups: int, size: int, rows: int, limits: Limits) -> Tiles:
    width = cover(size, 1, 1024)
    height = cover(groups, 1, 1024 // width)
    size_k = cover(rows, 1, _TILE_ELEMENTS // (height * width))
    blocks = 4 * limits.multiprocessors // (ceil_div(groups, height) * ceil_div(size, width))
    return Tiles((groups, size, rows), height, width, size_k, height, share(rows, blocks, size_k))


def _walking_tiles(rows: int, columns: int, size_k: int, limits: Limits, count: int) -> Tiles | None:
    """For 16-bit matmuls that wait for memory, and have several tiles for each block that the GPU can hold.

    A block then makes one tile after another, and loads the next during the epilogue of the last.
    """
    width = cover(columns, _LEAST_DOT, 2**31)
    if size_k > 256 and count * width == 64:
        height, step, warps, stages = 64, 128, 4, 3
    elif size_k > 256 and count * width == 128:
        height, step, warps, stages = 128, 64, 8, 6 - count
    elif size_k <= 64 and count == 1 and columns > 64:
        height, width, step, warps, stages = 128, 128, cover(size_k, _LEAST_DOT, 64), 8, 3
    else:
        return None
    places, across = 8 // warps * limits.multiprocessors, ceil_div(columns, width)
    block_rows = share(rows, places // across, height) if across <= ceil_div(places, 8) else 8 * height
    tiles = Tiles((rows, columns, size_k), height, width, step, block_rows, share(size_k, 1, step), warps, stages, True)
    busy_share = ceil_div(rows, height) * across / (ceil_div(tiles.blocks, places) * places * tiles.turns)
    return tiles if tiles.turns >= 3 and busy_share >= 0.9 else None


def matmul_tiles(
    rows: int,
    columns: int,
    size_k: int,
    precision: str,
    limits: Limits,
    count: int,
    rights: int,
    left_is_computed: bool,
) -> Tiles:
    """Tiles for `count` matmuls that one kernel makes side by side, with `rights` different right operands."""
    operand_bytes, cores = 2 if precision in ("fp16", "bf16") else 4, limits.multiprocessors
    may_walk = operand_bytes == 2 and limits.has_tma and limits.shared_bytes > 200_000
    if may_walk and (walking := _walking_tiles(rows, columns, size_k, limits, count)):
        return walking
    widest = 64 if precision == "fp32" else 256 if operand_bytes == 2 and limits.shared_bytes > 200_000 else 128
    # Two half tiles load a third more than one whole tile. After long sums, it costs less to meet in memory.
    apart = count > 1 and columns >= widest and size_k >= 6144 and not left_is_computed
    copies, count, rights = (count, 1, 1) if apart else (1, count, rights)
    width = cover(columns, _LEAST_DOT, max(32, widest // cover(count, 1, 8)))
    height = cover(rows, _LEAST_DOT, 64 if precision == "fp32" else 128)
    step, split, warps, stages = 128 // operand_bytes, 1, 0, 4

    def tile_count(width: int) -> int:
        return copies * ceil_div(rows, height) * ceil_div(columns, width)

    def stage_bytes() -> int:
        return (count * height + rights * width) * step * operand_bytes

    if 2 * tile_count(width) > cores:
        # A last wave of few tiles costs as much as a full one. Half tiles waste less of it, and run up to 40% slower.
        if width == 256 and 0.7 * ceil_div(tile_count(128), cores) < ceil_div(tile_count(256), cores):
            width = 128
        # Where the epilogue takes as long as the loop, several blocks share a multiprocessor and cover for each other.
        if count == 1 and size_k <= 512:
            height, width, warps, stages = min(height, 64 if size_k <= 64 else 128), min(width, 128), 4, 3
        elif 64 < count * columns <= 128 and tile_count(width) > cores:
            height, warps, stages = (64, 8, 4) if count == 1 else (64, 4, 3)
    elif size_k >= 2048:  # too few tiles to fill the GPU, and long sums: blocks share them, each leaving a part
        if width == 256 and size_k * tile_count(width) < 2048 * cores:  # large parts would cost more than short sums
            width = 128 if rows > 64 else 64
        split = min(cores // tile_count(width), size_k // 512)
        if count * width < 256:
            height, step = min(height, 64), 2 * step
            split = min(cores // tile_count(width), size_k // 512)
    else:  # or short sums: waiting costs most, so tiles are small and each step loads much
        if 4 * tile_count(width) <= cores:
            width, step = min(width, 64) if columns > 128 else width, 4 * step
        while height > _LEAST_DOT and 2 * tile_count(width) <= cores:
            height //= 2
    if left_is_computed and height == 128 and columns <= width == 256 and step == 64:
        height, step, warps, stages = 64, 32, 4, 5  # one block computes its operand while another multiplies
    if left_is_computed and count > 1:  # mirroring a tile takes step × step values of shared memory
        step = min(step, 128)
    if precision == "fp32":
        step = min(step, _DEEPEST_IN_FP32)
    step, room = cover(size_k, _LEAST_DOT, step), limits.shared_bytes - _EPILOGUE_BYTES
    while min(3 if step <= 64 else 4, ceil_div(size_k, step)) * stage_bytes() > room and step > _LEAST_DOT:
        step //= 2
    block_k, descriptors = share(size_k, split, step), limits.has_tma and operand_bytes == 2
    return Tiles(
        (rows, columns, size_k),
        height,
        width,
        step,
        height,
        block_k,
        warps=warps or (8 if count * height * width >= 128 * 128 else 4),
        stages=max(1, min(stages, block_k // step, room // stage_bytes())),
        descriptors=descriptors,
        looks_ahead=descriptors and count * height * width == 128 * 256 and columns > width,
        apart=apart,
    )
