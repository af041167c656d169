"""How the CUDA kernels divide a stage among blocks, by rule from its shape and the GPU's limits."""

from dataclasses import dataclass, replace

from handgrad_native.blocks import Limits, Tiling, ceil_div, cover, share

_THREADS, _WARP = 256, 32
VECTOR = 8  # the 16-bit values in the widest load
REDUCTION_BYTES = 4 * VECTOR * _THREADS  # of shared memory, through which sums over rows pass


@dataclass(frozen=True)
class TileConfig:
    """`struct TileConfig` of cuda/tiles.cuh."""

    rows: int
    columns: int
    size_k: int
    warp_rows: int
    warp_columns: int
    stages: int

    @property
    def threads(self) -> int:
        return _WARP * (self.rows // self.warp_rows) * (self.columns // self.warp_columns)

    @property
    def shared_bytes(self) -> int:
        operands = self.stages * (self.rows + self.columns + 2 * VECTOR) * (self.size_k + VECTOR) * 2
        return max(operands, 4 * self.rows * self.columns)

    def holds(self, matmuls: int) -> bool:
        """Whether the results of that many fit in half the registers, and then in shared memory."""
        in_registers = matmuls * self.warp_rows * self.warp_columns <= 64 * 64
        return matmuls == 1 or (in_registers and matmuls * 4 * self.rows * (self.columns + 4) <= self.shared_bytes)


_PAIRED = TileConfig(256, 128, 64, 64, 64, 4)  # for cuda/tma.cuh, which needs an even number of blocks across


@dataclass(frozen=True)
class Grid(Tiling):
    """`struct Grid` of cuda/stage.cuh, with how a block's threads iterate over it (cuda/tile_iterator.cuh)."""

    whole: tuple[int, int, int]
    rows_per_cta: int
    block_n: int
    k_per_cta: int
    patch: tuple[int, int]  # a thread's register tile
    team: int = 1  # the threads that share one patch
    tiling: TileConfig | None = None  # of a matmul on tensor cores
    block_k: int = 0  # the members of a group that a team keeps in registers

    @property
    def held(self) -> int:
        """The columns of each row of x that a thread keeps in registers."""
        return self.block_k // self.team

    @property
    def is_paired(self) -> bool:
        """Whether its matmul is to use TMA, if the operands are aligned."""
        return self.tiling is _PAIRED

    @property
    def threads(self) -> int:
        return self.tiling.threads if self.tiling else _THREADS

    @property
    def shared_bytes(self) -> int:
        return self.tiling.shared_bytes if self.tiling else REDUCTION_BYTES


def _iterated(
    whole: tuple[int, int, int], columns: int, width: int, team: int, limits: Limits, tallest: int, blocks: int = 4
) -> Grid:
    """A grid of `blocks` blocks for each SM. Where there are rows enough, tall patches keep several loads in flight."""
    down, across = _THREADS * width // (team * columns), ceil_div(whole[1], columns)
    height = cover(1 + whole[0] * across // (4 * down * limits.multiprocessors), 1, tallest)
    block_rows = share(whole[0], blocks * limits.multiprocessors // across, height * down)
    return Grid(whole, block_rows, columns, whole[2], (height, width), team)


def rowwise_grid(rows: int, columns: int, partials: int, limits: Limits) -> Grid:
    """With many partial sums, or too few elements to fill the GPU, a team of threads adds up those of each patch."""
    width = VECTOR if columns > VECTOR else 1
    idle = _THREADS * limits.multiprocessors * width // (rows * columns)
    team = cover(min(partials // 4, idle), 1, _WARP) if partials > 8 else 1
    return _iterated((rows, columns, 1), cover(columns, width, _WARP // team * width), width, team, limits, 4)


def group_dot_grid(rows: int, groups: int, size: int, limits: Limits) -> Grid:
    """If a block can hold whole rows, it also makes a partial sum of the weight gradient, with no second read of x."""
    team, across = cover(ceil_div(size, 2 * VECTOR), 1, _WARP), cover(groups, 1, _THREADS)
    holders = min(team, _THREADS // across)
    if groups <= across and (held := VECTOR * ceil_div(size, VECTOR * holders)) <= 4 * VECTOR:
        tallest = 4 if held <= 2 * VECTOR else 2
        return replace(_iterated((rows, groups, size), across, 1, holders, limits, tallest, 2), block_k=held * holders)
    return _iterated((rows, groups, size), cover(groups, 1, _WARP // team), 1, team, limits, 4)


def group_outer_over_x(rows: int, columns: int, limits: Limits) -> Grid:
    """The grid that group_outer is launched with, which covers x. Its patches may be narrowed to one column."""
    return _iterated((rows, columns, 1), cover(columns, VECTOR, _THREADS), VECTOR, 1, limits, 8)


def group_outer_grid(groups: int, size: int, rows: int, limits: Limits) -> Grid:
    """The same launch as the planner sees it: a split-K matmul in which each block of rows writes a partial sum."""
    launched = group_outer_over_x(rows, groups * size, limits)
    return Grid((groups, size, rows), groups, size, launched.rows_per_cta, launched.patch)


def _tiling(rows: int, columns: int, size_k: int, is_small: bool, limits: Limits) -> TileConfig:
    """A warp takes 64 × 64 results where it can: with fewer, shared memory cannot feed the tensor cores."""
    if limits.capability < 80:  # copies wait in registers, so K tiles are short and there are only two stages
        if columns <= 32:
            return TileConfig(128, 32, 32, 32, 32, 2)
        if is_small or min(rows, columns) <= 64:
            return TileConfig(64, 64, 32, 32, 32, 2)
        return TileConfig(128, 128, 32, 64, 32, 2)
    if columns <= 32:
        return TileConfig(64, 32, 64, 16, 32, 4) if is_small else TileConfig(128, 32, 64, 32, 32, 4)
    if is_small or size_k <= 128:  # waiting or the epilogue takes most of the time, and many small blocks hide both
        return TileConfig(64, 64, 64, 32, 32, 3 if is_small else 2)
    if min(rows, columns) <= 64:
        return TileConfig(128, 64, 64, 64, 32, 3) if columns <= 64 else TileConfig(64, 128, 64, 32, 64, 3)
    if columns > 256 and rows > 128 and ceil_div(columns, 128) % 2 == 0 and limits.has_tma:
        largest = _PAIRED
    else:
        largest = TileConfig(128, 256, 64, 64, 64, 3) if columns > 128 else TileConfig(256, 128, 64, 64, 64, 3)
    fits = largest.shared_bytes <= limits.shared_bytes and size_k > 256 and rows > largest.rows // 2
    return largest if fits else TileConfig(128, 128, 32, 64, 64, 4)


def matmul_grid(rows: int, columns: int, size_k: int, count: int, limits: Limits) -> Grid:
    """For `count` matmuls in one launch. If their tiles are too few to fill the GPU, it uses split-K."""
    is_small = count * rows * max(columns, 32) * size_k < 2**21 * limits.multiprocessors
    tiling = _tiling(rows, columns, size_k, is_small, limits)
    room = limits.multiprocessors * min(2, limits.shared_bytes // tiling.shared_bytes)
    tiles = count * ceil_div(rows, tiling.rows) * ceil_div(columns, tiling.columns)
    block_k = share(size_k, min(room // tiles, size_k // 128), tiling.size_k)
    block = (tiling.rows, cover(columns, 1, tiling.columns), block_k)
    patch = (4 if size_k <= 128 and not is_small else 2, VECTOR if columns > VECTOR else 1)
    return Grid((rows, columns, size_k), *block, patch, tiling=tiling)
