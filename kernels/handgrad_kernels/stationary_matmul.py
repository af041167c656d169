"""A matmul whose time goes into its epilogue's loads and stores, such as a weight gradient with its optimizer's update.

K is one tile, so a CTA loads its columns of B once. It then goes down the rows in low tiles, and TMA loads the next
tiles of A and of the epilogue's matrices while this one is computed and stored.
"""

import triton
import triton.language as tl

from handgrad_kernels.device import dot
from handgrad_kernels.interface import Callbacks, KernelConfig


@triton.jit
def stationary_matmul(pid: tl.tensor, args: tl.tuple, config: KernelConfig, fn: Callbacks) -> None:
    """CTAs that run together are side by side, so they read whole rows of the epilogue's matrices."""
    pid_n, pid_m = pid % config.GRID_N, pid // config.GRID_N
    off_n = pid_n * config.BLOCK_N
    columns = off_n + tl.arange(0, config.BLOCK_N)[None, :].to(config.INDEX)
    b = fn.LOAD_B[0](args, 0, off_n)
    fixed = () if fn.SETUP is None else fn.SETUP(args, columns)
    for step in tl.range(0, config.ROWS_PER_CTA, config.BLOCK_M, num_stages=config.STAGES):
        off_m = pid_m * config.ROWS_PER_CTA + step
        rows = off_m + tl.arange(0, config.BLOCK_M)[:, None].to(config.INDEX)
        acc = dot(fn.LOAD_A[0](args, off_m, 0), b, tl.zeros((config.BLOCK_M, config.BLOCK_N), tl.float32), "ieee")
        fn.EPILOGUE(args, (acc,), rows, columns, pid_n, 0, off_m, off_n, fixed)
