"""What a generated entry kernel passes to a plain kernel, and the few steps that the plain kernels share.

Every plain kernel takes `pid`, the number of its CTA within the stage; `args`, the pointers and TMA descriptors, which
only the callbacks read; a `KernelConfig`; and the `Callbacks`. Every field of those two is a compile-time constant.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

_NONE = tl.tuple([])  # Triton 3.6 cannot loop over a default that is a Python tuple


class KernelConfig(NamedTuple):
    """These are the sizes that `tiles.Tiles` describes, for a result of M rows."""

    M: int
    BLOCK_M: int
    BLOCK_N: int
    BLOCK_K: int
    ROWS_PER_CTA: int
    K_PER_CTA: int
    GRID_M: int
    GRID_N: int
    SPLIT_K: int
    STAGES: int
    WARPS: int
    INDEX: tl.dtype  # the type of offsets into a buffer


class Addend(NamedTuple):
    LOAD_A: Any
    LOAD_B: Any
    K: int
    BLOCK_K: int


class Callbacks(NamedTuple):
    """These `@triton.jit` functions are generated for one stage. They hold all of its addresses and formulas."""

    # Takes the matmuls' results, and stores what is kept. It returns the tiles that are to be summed over the rows:
    # one for each of SUM_WIDTHS, and then a dz for each of STORE_DW.
    EPILOGUE: Any
    # One function for each matmul, which returns a tile of its operand. If two load the same tile, Triton merges the
    # loads. A function in LOAD_A may compute its tile (a prologue), and then returns it in fp32.
    LOAD_A: tl.tuple = _NONE
    LOAD_B: tl.tuple = _NONE
    ADDENDS: tl.tuple = _NONE  # an `Addend` for each matmul that is added to the only one
    LOAD_SIDE: tl.tuple = _NONE  # one function for each sum along K in a matmul's loop, which returns its terms
    # Gives the epilogue values early. Before a loop over the rows, they are those that are the same in every row.
    # Before a small matmul's loop over K, they are its loads.
    SETUP: Any = None
    FINISH: Any = None  # stores this CTA's partial sums over the rows
    SUM_WIDTHS: tl.tuple = _NONE  # the number of columns in each of those sums
    STORE_DW: tl.tuple = _NONE  # one function for each weight gradient xᵀ dz, which stores this CTA's partial sum


@triton.jit
def zero_sums(height: tl.constexpr, widths: tl.tuple) -> tl.tuple:
    return [tl.zeros((height, width), tl.float32) for width in widths]


@triton.jit
def inside(terms: tl.tensor, rows: tl.tensor, config: KernelConfig) -> tl.tensor:
    """Returns `terms` with zeros in the rows past the end of the matrix, which hold garbage."""
    if config.M % config.ROWS_PER_CTA != 0:
        terms = tl.where(rows < config.M, terms, 0.0)
    return terms
