"""Narrow matmuls in a row. Their weights stay on the chip, and so does all that passes from one to the next."""

import triton
import triton.language as tl

from handgrad_kernels.interface import Callbacks, KernelConfig


@triton.jit
def matmul_chain(pid: tl.tensor, args: tl.tuple, config: KernelConfig, fn: Callbacks, heights: tl.tuple) -> None:
    """A persistent kernel. A CTA loads the weights once, and then takes each of its tiles of rows through all layers.

    It keeps its sums over the rows in registers, the weight gradients among them. Sum i has `heights[i]` rows.
    """
    weights = fn.SETUP(args)
    sums: tl.tuple = ()
    for i in tl.static_range(len(heights)):
        sums += (tl.zeros((heights[i], fn.SUM_WIDTHS[i]), tl.float32),)
    # A bias that was hoisted out of the loop would take a register for every four columns.
    STRIDE: tl.constexpr = config.GRID_M * config.BLOCK_M
    for off_m in tl.range(0, config.M - pid * config.BLOCK_M, STRIDE, num_stages=config.STAGES, disable_licm=True):
        rows = (pid * config.BLOCK_M + off_m + tl.arange(0, config.BLOCK_M)[:, None]).to(config.INDEX)
        sums = fn.EPILOGUE(args, weights, sums, rows)
    if fn.FINISH is not None:
        fn.FINISH(args, sums, pid)
