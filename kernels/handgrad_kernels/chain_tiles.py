"""Says, by rule, whether a chain of narrow matmuls fits on the chip and pays, and chooses its tiles."""

from dataclasses import dataclass

from handgrad_kernels.tiles import Tiles
from handgrad_native.blocks import Limits, cover, share

WIDEST = 128  # columns, of any matrix in a chain
LEAST_ROWS = 128
_REGISTERS = 235  # of a thread's 255. The rest hold addresses, and the terms of formulas
_OPERAND_REGISTERS = 48  # only Hopper's tensor cores read a weight straight from shared memory
_L2_BYTES = 2**25
_SPARE_BYTES = 4096  # of shared memory, for sums across warps and for what the driver keeps
# The warps, the CTAs on a multiprocessor, and the stages of the pipeline. The first that fits is taken.
_WITH_GRADIENTS = [(4, 2, 2), (8, 1, 2), (4, 1, 2)]
_WITHOUT_GRADIENTS = [(4, 3, 3), *_WITH_GRADIENTS]


def padded(columns: int) -> int:
    """Returns the width of the tile that holds this many columns."""
    return 1 if columns == 1 else cover(columns, 16, WIDEST)


@dataclass(frozen=True)
class ChainProblem:
    """What a chain keeps on the chip. All sizes are those of padded tiles."""

    rows: int
    widest: int  # of its tiles
    layers: int  # the matmuls by a weight, in both passes
    gradients: int
    weight_bytes: int
    gradient_elements: int  # of the sums over the rows that the tensor cores take
    summed_columns: int  # of the other sums over the rows
    # These are bytes for each row of a tile.
    held: int  # the most that is in registers during any one matmul
    staged: int  # the most that waits in shared memory for the weight gradients, or passes through it to be stored
    loaded: int


def chain_pays(p: ChainProblem, limits: Limits) -> bool:
    """With few rows a chain leaves most of the GPU idle, so it must save several launches. A very short one saves
    little unless the matrices that it keeps on the chip are too large for L2."""
    matmuls, fills_gpu = p.layers + p.gradients, p.rows >= 32 * limits.multiprocessors
    least = 2 if 2 * p.rows * p.widest >= _L2_BYTES else 4
    return p.layers >= 4 or (fills_gpu and p.layers > 0 and matmuls >= least)


def chain_tiles(p: ChainProblem, limits: Limits) -> Tiles | None:
    """Each warp takes 16 rows. Several CTAs of four warps cover for each other's waits, and eight warps have room for
    more weight gradients. Returns None if the chain does not fit."""
    for warps, resident, stages in _WITH_GRADIENTS if p.gradient_elements else _WITHOUT_GRADIENTS:
        block_m, threads = 16 * warps, 32 * warps
        registers = (p.gradient_elements + block_m * p.held // 4) // threads + p.summed_columns // 4
        registers += 0 if limits.capability == 90 else _OPERAND_REGISTERS
        most = min(255, 2**16 // (resident * threads)) - (255 - _REGISTERS)
        shared = p.weight_bytes + block_m * (p.staged + stages * p.loaded) + _SPARE_BYTES
        if registers <= most and resident * shared <= limits.shared_bytes:
            rows_per_cta = share(p.rows, resident * limits.multiprocessors, block_m)
            return Tiles((p.rows, WIDEST, 1), block_m, WIDEST, 1, rows_per_cta, 1, warps, stages)
    return None
