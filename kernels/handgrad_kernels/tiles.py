"""Chooses tile sizes by rule, from a stage's shape and the GPU's limits. Nothing is timed at run time."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from handgrad_native.blocks import Limits, Tiling, ceil_div, cover, share

_LEAST_DOT = 16  # tl.dot needs this much of every axis
_EPILOGUE_BYTES = 20 * 1024  # of shared memory, kept for what passes between threads beside the operands
_TILE_ELEMENTS = 4096  # of a row-wise tile: 32 for each thread of four warps
_LARGE = 2**24  # elements of a row-wise stage, beside which more partial sums over its rows cost little
_MOST_K_IN_FP32 = 32  # without tensor cores, a thread holds a whole step's operands in registers, and more would spill
# Rows that straddle cache lines slow an H100's matmul by about 5% for each such operand.
USES_WORTH_A_COPY = 8192


@dataclass(frozen=True)
class Tiles(Tiling):
    """A CTA takes `block_n` columns of `rows_per_cta` rows, `block_m` rows at a time. It adds `k_per_cta` terms of each
    sum, `block_k` at a time. A tile's sides are powers of two, and may overhang the matrix."""

    whole: tuple[int, int, int]
    block_m: int
    block_n: int
    block_k: int
    rows_per_cta: int
    k_per_cta: int
    warps: int = 4
    stages: int = 1  # of the pipeline that loads tiles
    uses_tma: bool = False
    pieces: int = 1  # that a thin matmul cuts each warp's stretch of a row into
    looks_ahead: bool = False  # whether a left operand that passes through registers is made one step early
    skipped: tuple[int, int] = (0, 0)  # the columns, and the tiles across, that other CTAs of the same stage cover
    apart: bool = False  # whether each of several matmuls has CTAs of its own
    subtiles: int = 1  # that a matmul's epilogue cuts a tile's columns into, and takes in turn
    is_stationary: bool = False  # whether a CTA keeps its columns of B, and TMA moves the epilogue's fp32 tiles

    @property
    def tiles_per_cta(self) -> int:
        return self.rows_per_cta // self.block_m

    @property
    def k_steps(self) -> int:
        return self.k_per_cta // self.block_k

    @property
    def is_small(self) -> bool:
        """A matmul gets tiles this low only when it is so small that launching and waiting cost more than its work."""
        return self.block_m < 64

    @property
    def computes_once(self) -> bool:
        """Tells whether only one CTA in a row of tiles would run a prologue, or its work is too little to matter."""
        return (self.column_blocks == 1 and not any(self.skipped)) or self.is_small

    @property
    def side_rows(self) -> int:
        """The CTAs of one row of tiles divide a sum along K among them, and each takes this many rows."""
        sharers = 1 << max(0, (self.whole[1] // self.block_n).bit_length() - 1)
        return self.block_m if self.computes_once else max(_LEAST_DOT, self.block_m // sharers)

    def with_narrow_edge(self) -> "list[Tiles]":
        """Returns a matmul's tiles, and narrow ones for its last few columns if those would waste half a tile.

        TMA takes longer to fill a box past the edge with zeros than to load one.
        """
        (m, n, k), full = self.whole, self.whole[1] // self.block_n
        rest = n % self.block_n
        width = cover(rest, _LEAST_DOT, self.block_n)
        if not full or not rest or 2 * width > self.block_n or self.is_small or self.tiles_per_cta > 1:
            return [self]
        stages = min(self.k_steps, self.stages * (2 * self.block_m + self.block_n) // (2 * self.block_m + width), 8)
        edge = replace(self, whole=(m, rest, k), block_n=width, stages=stages, skipped=(n - rest, full))
        edge = replace(edge, subtiles=max(1, self.subtiles * width // self.block_n))
        return [replace(self, whole=(m, n - rest, k)), edge]

    def holding(self, count: int) -> "Tiles":
        """Refits a matmul whose epilogue loads, or sums over the rows, `count` tiles. In a persistent kernel each takes
        a register for every two elements, and past 64 registers a thread they spill. The CTAs stay as they are.
        """
        registers = count * self.block_m * self.block_n // 2
        if self.tiles_per_cta == 1 or self.block_m <= 64 or registers <= 64 * 32 * self.warps:
            return self
        block_k = 2 * self.block_k if self.k_steps % 2 == 0 else self.block_k
        return replace(self, block_m=self.block_m // 2, block_k=block_k, stages=min(self.stages, 4))

    def loading_fp32(self, count: int, is_crowded: bool) -> "Tiles":
        """Refits a matmul whose epilogue loads `count` tiles in fp32 and sums nothing, as an optimizer's update does.

        With a short K it waits for memory, so several CTAs share a multiprocessor. With a long K, and more CTAs
        in its level than multiprocessors, taller tiles read less from L2. The loads take 48 registers.
        """
        tiles = self
        if self.whole[2] <= 512 and self.block_m * self.block_n > 64 * 128:
            block_n, stages = min(self.block_n, 128), min(self.k_steps, 2)
            tiles = replace(self, block_m=64, block_n=block_n, rows_per_cta=64, warps=4, stages=stages)
        elif is_crowded and (self.block_m, self.block_n, self.block_k) == (64, 128, 128) and self.tiles_per_cta == 1:
            tiles = replace(self, block_m=128, rows_per_cta=128, block_k=64, warps=8, stages=self.stages + 1)
        width = cover(48 * 32 * tiles.warps // (count * tiles.block_m), 32, 2**31)
        return replace(tiles, subtiles=max(1, tiles.block_n // width))

    def stationary(self, count: int, limits: Limits) -> "Tiles | None":
        """Refits a matmul for `stationary_matmul`, if its epilogue's `count` fp32 matrices are far too large for L2."""
        m, n, k = self.whole
        if not self.uses_tma or k > 256 or count * m * n < 2**17 * limits.multiprocessors:
            return None
        block_m, block_n, block_k = _LEAST_DOT, 128, cover(k, _LEAST_DOT, 256)
        stage_bytes = block_m * (2 * block_k + 4 * count * block_n)
        stages = min(4, (limits.shared_bytes - 2 * block_k * block_n - _EPILOGUE_BYTES) // stage_bytes)
        rows_per_cta = share(m, ceil_div(8 * limits.multiprocessors, ceil_div(n, block_n)), block_m)
        tiles = Tiles(self.whole, block_m, block_n, block_k, rows_per_cta, block_k, 8, stages, True)
        return replace(tiles, is_stationary=True) if stages > 1 else None

    def with_norm(self) -> "Tiles":
        """Refits a matmul that may have a norm in its epilogue. That holds several whole tiles, so they are lower."""
        if self.ctas > self.row_blocks or self.block_m < 128 or self.block_n < 128:
            return self
        warps = self.block_n // 32
        return replace(self, block_m=64, rows_per_cta=64, warps=warps, stages=min(self.stages, 2 + warps // 4))

    def sharing_a(self, limits: Limits) -> "Tiles":
        """Refits a pair of matmuls with one left operand, which leaves room for a longer pipeline."""
        room = (limits.shared_bytes - _EPILOGUE_BYTES) // (2 * self.block_k * (self.block_m + 2 * self.block_n))
        return replace(self, stages=max(self.stages, min(4, self.k_steps, room))) if self.uses_tma else self

    def in_subtiles(self, count: int) -> "Tiles":
        """Refits `count` matmuls whose epilogue moves several tiles. Beside 128 accumulators, a thread has room for 32
        elements of each."""
        elements = self.block_m * self.block_n // (32 * self.warps)
        return replace(self, subtiles=elements // 32) if count * elements >= 128 and self.tiles_per_cta == 1 else self

    def loading_together(self, overwrites: bool) -> "Tiles":
        """Refits a small matmul of one step along K, for which TMA would wait for A before it asks for B.

        Two half steps are pipelined. Plain loads are faster for a short K, and beside an optimizer's state.
        """
        if not (self.is_small and self.uses_tma and self.k_steps == 1):
            return self
        if overwrites or self.block_k <= 64:
            return replace(self, uses_tma=False)
        return replace(self, block_k=self.block_k // 2, stages=3)

    def with_k(self, k: int) -> "Tiles":
        """Returns the tiles of a matmul that is added to this one."""
        block_k = cover(k, _LEAST_DOT, self.block_k)
        return replace(self, whole=(*self.whole[:2], k), block_k=block_k, k_per_cta=share(k, 1, block_k))

    def one_each(self) -> "Tiles":
        """Gives each tile its own CTA. Large row-wise work with no sums over the rows is then up to a tenth faster."""
        return replace(self, rows_per_cta=self.block_m, stages=1)


def rowwise_tiles(m: int, n: int, partials: int, limits: Limits) -> Tiles:
    """Small stages get small tiles, to spread over the GPU: most of their time is spent waiting for loads."""
    least = 8 if partials >= 256 else 32 if m == 1 or partials >= 16 else 256
    elements = cover(ceil_div(m * n, 2 * limits.multiprocessors), least, _TILE_ELEMENTS)
    block_n = cover(n, 1, min(elements, 1024) if m == 1 or partials >= 16 else 1024)
    # Tall tiles leave fewer partial sums. In a large stage it costs more that each of them adds up its rows' own.
    if n <= 512 and m >= 16 * n and elements == _TILE_ELEMENTS and partials * m * n <= _LARGE:
        block_n = min(block_n, 64)
    while block_n > 128 and m > 1 and 8 * (-n % block_n) > n:  # threads past the edge would have no work
        block_n //= 2
    if elements == _TILE_ELEMENTS and (partials > 1 or block_n == 64 < n):
        elements //= 2
    block_m = cover(m, 1, max(1, elements // block_n))
    # Work that starts from partial sums usually ends in sums over the rows, and each CTA adds a partial sum to those.
    resident = 4 if partials == 1 else 2 if m * n <= _LARGE else 6
    rows_per_cta = share(m, resident * limits.multiprocessors // ceil_div(n, block_n), block_m)
    is_pipelined = rows_per_cta >= (4 if m * n < _LARGE // 4 else 2) * block_m
    return Tiles((m, n, 1), block_m, block_n, 1, rows_per_cta, 1, stages=3 if is_pipelined else 1)


def whole_row_tiles(m: int, n: int, limits: Limits) -> Tiles | None:
    """Returns None for rows that would not fit in a CTA's registers."""
    if (block_n := cover(n, 1, 2**31)) > 2 * _TILE_ELEMENTS:
        return None
    block_m = cover(ceil_div(m, 2 * limits.multiprocessors), 1, max(1, _TILE_ELEMENTS // block_n))
    rows_per_cta = share(m, 2 * limits.multiprocessors, block_m)
    stages = min(3, 1 + limits.shared_bytes // (16 * block_m * block_n)) if rows_per_cta >= 4 * block_m else 1
    return Tiles((m, n, 1), block_m, block_n, 1, rows_per_cta, 1, 4 if block_n <= _TILE_ELEMENTS else 8, stages)


def group_dot_tiles(m: int, groups: int, size: int, limits: Limits) -> Tiles:
    """A tile holds whole rows of x if it can, so that the weight gradient can follow without a second read."""
    most = 2 * _TILE_ELEMENTS
    block_k = cover(size, 1, most)
    block_n = cover(groups, 1, most // block_k)
    if size % 8 and block_k * block_n <= 512 and m >= 32 * limits.multiprocessors:
        # Unaligned groups are loaded element by element, and in several warps their sums would pass through memory.
        block_m = 512 // (block_k * block_n)
        rows_per_cta = share(m, 16 * limits.multiprocessors, block_m)
        return Tiles((m, groups, size), block_m, block_n, block_k, rows_per_cta, block_k, warps=1)
    warps = 8 if block_k * block_n > 2048 else 4
    block_m = cover(ceil_div(m, limits.multiprocessors), 1, max(1, 2048 * warps // (block_n * block_k)))
    ctas = 8 // warps * limits.multiprocessors // ceil_div(groups, block_n)
    rows_per_cta, k_per_cta = share(m, ctas, block_m), share(size, 1, block_k)
    stages = min(3, rows_per_cta // block_m, limits.shared_bytes // 50_000 + 1) if k_per_cta == block_k else 1
    return Tiles((m, groups, size), block_m, block_n, block_k, rows_per_cta, k_per_cta, warps, stages)


def thin_matmul_tiles(m: int, n: int, k: int, limits: Limits) -> Tiles | None:
    """Tiles 16-bit operands. Returns None unless the weight gradient fits in registers, and two tiles in shared memory.

    Each CTA stores a whole gradient, which for a small batch costs more than reading x again.
    """
    block_k = cover(k, 64, 2**31)
    pieces = 4 if block_k > 2048 else 1
    block_m, block_n = _LEAST_DOT // pieces, cover(n, _LEAST_DOT // pieces, 2**31)
    warps = 4 if block_k * block_n <= 16_384 and block_k <= 1024 else 8
    fills_gpu = m >= 32 * limits.multiprocessors
    if warps == 4 and fills_gpu and block_k == 1024 and limits.shared_bytes > 200_000:
        block_m, warps = 32, 8  # half as many CTAs, and so half as many partial sums to add up
    stages = min(3, (limits.shared_bytes - 24 * 1024) // (2 * block_m * block_k))
    if block_k * block_n > 32_768 or block_n > (32 if fills_gpu else 16) or stages < 2:
        return None
    rows_per_cta = share(m, 8 // warps * limits.multiprocessors, block_m)
    stages = min(stages, rows_per_cta // block_m)
    return Tiles((m, n, k), block_m, block_n, block_k, rows_per_cta, block_k, warps, stages, pieces=pieces)


def group_outer_tiles(groups: int, size: int, batch: int, limits: Limits) -> Tiles:
    block_n = cover(size, 1, 1024)
    block_m = cover(groups, 1, 1024 // block_n)
    block_k = cover(batch, 1, _TILE_ELEMENTS // (block_m * block_n))
    ctas = 4 * limits.multiprocessors // (ceil_div(groups, block_m) * ceil_div(size, block_n))
    return Tiles((groups, size, batch), block_m, block_n, block_k, block_m, share(batch, ctas, block_k))


@dataclass(frozen=True)
class MatmulProblem:
    """One kernel makes `count` matmuls of [m, k] by [k, n] side by side, with `rights` different right operands."""

    m: int
    n: int
    k: int
    precision: str
    limits: Limits
    count: int
    rights: int
    left_is_computed: bool  # whether a left operand could come from a prologue
    copies: int = 1  # how many such problems share the GPU

    @property
    def operand_bytes(self) -> int:
        return 2 if self.precision in ("fp16", "bf16") else 4

    @property
    def widest(self) -> int:
        roomy = self.operand_bytes == 2 and self.limits.shared_bytes > 200_000
        return 64 if self.precision == "fp32" else 256 if roomy else 128

    def tile_count(self, block_m: int, block_n: int) -> int:
        return self.copies * ceil_div(self.m, block_m) * ceil_div(self.n, block_n)

    def fills_gpu(self, block_m: int, block_n: int) -> bool:
        return 2 * self.tile_count(block_m, block_n) > self.limits.multiprocessors

    def largest_tile(self) -> tuple[int, int, int]:
        """Returns the BLOCK_M, BLOCK_N and BLOCK_K that the regimes start from."""
        block_m = cover(self.m, _LEAST_DOT, 64 if self.precision == "fp32" else 128)
        block_n = cover(self.n, _LEAST_DOT, max(32, self.widest // cover(self.count, 1, 8)))
        # A last wave of few tiles costs as much as a full one. Half tiles waste less of it, and run up to 40% slower.
        half, whole = (ceil_div(self.tile_count(block_m, n), self.limits.multiprocessors) for n in (128, 256))
        if block_n == 256 and self.fills_gpu(block_m, block_n) and 0.7 * half < whole:
            block_n = 128
        return block_m, block_n, 128 // self.operand_bytes

    def fitted(
        self, block_m: int, block_n: int, block_k: int, split_k: int = 1, warps: int = 0, stages: int = 4
    ) -> Tiles:
        """Cuts a regime's BLOCK_K and pipeline down to what the registers and the shared memory hold."""
        if self.left_is_computed and (block_m, block_n, block_k) == (128, 256, 64) and self.n <= block_n:
            block_m, block_k, warps, stages = 64, 32, 4, 5  # one CTA runs its prologue while another multiplies
        if self.left_is_computed and self.count > 1:  # mirroring a tile takes BLOCK_K² values of shared memory
            block_k = min(block_k, 128)
        block_k = cover(self.k, _LEAST_DOT, min(block_k, _MOST_K_IN_FP32) if self.precision == "fp32" else block_k)
        bytes_per_k = (self.count * block_m + self.rights * block_n) * self.operand_bytes
        room = (self.limits.shared_bytes - _EPILOGUE_BYTES) // bytes_per_k  # in terms of the sum
        while min(3 if block_k <= 64 else 4, ceil_div(self.k, block_k)) * block_k > room and block_k > _LEAST_DOT:
            block_k //= 2
        k_per_cta, accumulators = share(self.k, split_k, block_k), self.count * block_m * block_n
        warps = warps or (8 if accumulators >= 128 * 128 else 4)
        stages = max(1, min(stages, k_per_cta // block_k, room // block_k))
        tma = self.limits.has_tma and self.operand_bytes == 2
        tiles = Tiles((self.m, self.n, self.k), block_m, block_n, block_k, block_m, k_per_cta, warps, stages, tma)
        return replace(tiles, looks_ahead=tma and accumulators == 128 * 256 and self.n > block_n)


def _apart(p: MatmulProblem, block_m: int, block_n: int, block_k: int) -> Tiles | None:
    """Two half tiles load a third more than one whole tile. With a long K, paired matmuls better meet in memory."""
    if p.count == 1 or p.n < p.widest or p.k < 6144 or p.left_is_computed:
        return None
    return replace(matmul_tiles(replace(p, count=1, rights=1, copies=p.count)), apart=True)


def _persistent(p: MatmulProblem, block_m: int, block_n: int, block_k: int) -> Tiles | None:
    """The matmul waits for memory, and has several tiles per CTA. A CTA loads its next tile during an epilogue."""
    if not p.limits.has_tma or p.widest < 256:
        return None
    block_n = cover(p.n, _LEAST_DOT, 2**31)
    if p.k > 256 and p.count * block_n == 64:
        block_m, block_k, warps, stages = 64, 128, 4, 3
    elif p.k > 256 and p.count * block_n == 128:
        block_m, block_k, warps, stages = 128, 64, 8, 6 - p.count
    elif p.k <= 64 and p.count == 1 and p.n > 64:
        block_m, block_n, block_k, warps, stages = 128, 128, cover(p.k, _LEAST_DOT, 64), 8, 3
    else:
        return None
    resident, grid_n = 8 // warps * p.limits.multiprocessors, ceil_div(p.n, block_n)
    rows_per_cta = share(p.m, resident // grid_n, block_m) if grid_n <= ceil_div(resident, 8) else 8 * block_m
    tiles = Tiles((p.m, p.n, p.k), block_m, block_n, block_k, rows_per_cta, share(p.k, 1, block_k), warps, stages, True)
    busy_share = p.tile_count(block_m, block_n) / (ceil_div(tiles.ctas, resident) * resident * tiles.tiles_per_cta)
    return tiles if tiles.tiles_per_cta >= 3 and busy_share >= 0.9 else None


def _split_k(p: MatmulProblem, block_m: int, block_n: int, block_k: int) -> Tiles | None:
    """There are too few tiles to fill the GPU, and K is long. Several CTAs share K, and each leaves a partial sum."""
    if p.fills_gpu(block_m, block_n) or p.k < 2048:
        return None
    cores = p.limits.multiprocessors
    if block_n == 256 and p.k * p.tile_count(block_m, block_n) < 2048 * cores:
        block_n = 128 if p.m > 64 else 64  # large partial sums would cost more than a short loop saves

    def split_k(block_m: int) -> int:
        return min(cores // p.tile_count(block_m, block_n), p.k // 512)

    if p.count * block_n >= 256:
        return p.fitted(block_m, block_n, block_k, split_k(block_m))
    if p.n > block_n == 128 and p.k > 4096 * split_k(64):  # low tiles would take two waves, or wait long for L2
        return p.fitted(block_m, block_n, block_k, split_k(block_m), stages=6)
    return p.fitted(min(block_m, 64), block_n, 2 * block_k, split_k(min(block_m, 64)))


def _latency_bound(p: MatmulProblem, block_m: int, block_n: int, block_k: int) -> Tiles | None:
    """There are too few tiles, and K is short. Waiting costs most, so tiles are small and each step loads much."""
    if p.fills_gpu(block_m, block_n):
        return None
    if 4 * p.tile_count(block_m, block_n) <= p.limits.multiprocessors:
        block_n, block_k = min(block_n, 64) if p.n > 128 else block_n, 4 * block_k
    while block_m > _LEAST_DOT and not p.fills_gpu(block_m, block_n):
        block_m //= 2
    return p.fitted(block_m, block_n, block_k)


def _short_k(p: MatmulProblem, block_m: int, block_n: int, block_k: int) -> Tiles | None:
    """The epilogue takes as long as the main loop, so several CTAs share a multiprocessor and cover for each other."""
    if p.count > 1 or p.k > 512:
        return None
    return p.fitted(min(block_m, 64 if p.k <= 64 else 128), min(block_n, 128), block_k, warps=4, stages=3)


def _narrow_n(p: MatmulProblem, block_m: int, block_n: int, block_k: int) -> Tiles | None:
    """There is more than one wave of narrow tiles. Low ones let several CTAs share a multiprocessor."""
    if not 64 < p.count * p.n <= 128 or p.tile_count(block_m, block_n) <= p.limits.multiprocessors:
        return None
    warps, stages = (8, 4) if p.count == 1 else (4, 3)
    return p.fitted(64, block_n, block_k, warps=warps, stages=stages)


# Each regime takes the problem and its largest tile, and returns None if it does not apply. The first that does wins.
MATMUL_REGIMES: dict[str, Callable[[MatmulProblem, int, int, int], Tiles | None]] = {
    "paired matmuls apart": _apart,
    "persistent": _persistent,
    "split-K": _split_k,
    "latency-bound": _latency_bound,
    "short K": _short_k,
    "narrow N": _narrow_n,
    "compute-bound": MatmulProblem.fitted,
}


def matmul_tiles(problem: MatmulProblem) -> Tiles:
    largest = problem.largest_tile()
    return next(tiles for regime in MATMUL_REGIMES.values() if (tiles := regime(problem, *largest)))
