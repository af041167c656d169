"""z = x w for a few columns, its epilogue, and dw = xᵀ dz, all from one read of x. w and dw stay in registers."""

import triton
import triton.language as tl

from handgrad_kernels.device import dot, narrow
from handgrad_kernels.interface import Callbacks, KernelConfig, inside, zero_sums


@triton.jit
def thin_matmul(pid: tl.tensor, args: tl.tuple, config: KernelConfig, fn: Callbacks, PIECES: tl.constexpr) -> None:
    """Each warp takes its own stretch of every row, and the warps' shares of z are then added up.

    A tensor core wants 16 lines, and 16 long rows do not fit in shared memory. So a stretch is cut into PIECES that
    count as lines, and w is cut likewise and laid side by side. Only the blocks where the same pieces meet are kept.
    """
    WIDTH: tl.constexpr = config.BLOCK_K // (config.WARPS * PIECES)
    LINES: tl.constexpr = config.BLOCK_M * PIECES
    SLOTS: tl.constexpr = config.BLOCK_N * PIECES
    columns = tl.arange(0, config.BLOCK_N)[None, :].to(config.INDEX)
    warp = tl.arange(0, config.WARPS)[:, None, None]
    line = tl.arange(0, LINES)[None, :, None].to(config.INDEX)
    slot = tl.arange(0, SLOTS)[None, None, :]
    x_columns = (warp * PIECES + line % PIECES) * WIDTH + tl.arange(0, WIDTH)[None, None, :]
    w_rows = (warp * PIECES + slot // config.BLOCK_N) * WIDTH + tl.arange(0, WIDTH)[None, :, None]
    w_columns = slot % config.BLOCK_N
    w = fn.LOAD_B[0](args, w_rows, w_columns)
    fixed = () if fn.SETUP is None else fn.SETUP(args, columns)
    sums = zero_sums(config.BLOCK_M, fn.SUM_WIDTHS)
    for _ in tl.static_range(len(fn.STORE_DW)):
        sums += (tl.zeros((config.WARPS, SLOTS, WIDTH), tl.float32),)
    for step in tl.range(0, config.ROWS_PER_CTA, config.BLOCK_M, num_stages=config.STAGES):
        off_m = pid * config.ROWS_PER_CTA + step
        rows = off_m + tl.arange(0, config.BLOCK_M)[:, None].to(config.INDEX)
        x = fn.LOAD_A[0](args, off_m + line // PIECES, x_columns)
        shares = dot(x, w, tl.zeros((config.WARPS, LINES, SLOTS), tl.float32), "ieee")
        terms = fn.EPILOGUE(args, (_sum_diagonal_blocks(_sum_over_warps(shares), PIECES),), rows, columns, 0, 0, fixed)
        updated: tl.tuple = ()
        for i in tl.static_range(len(sums)):
            term = inside(terms[i], rows, config)
            if i < len(fn.SUM_WIDTHS):
                updated += (sums[i] + term,)
            else:
                dz = narrow(_diagonal_blocks(term, PIECES), x.dtype).T[None, :, :]
                updated += (dot(dz.broadcast_to(config.WARPS, SLOTS, LINES), x, sums[i], "ieee"),)
        sums = updated
    if fn.FINISH is not None:
        fn.FINISH(args, sums, columns, pid)
    for i in tl.static_range(len(fn.STORE_DW)):
        fn.STORE_DW[i](args, sums[len(fn.SUM_WIDTHS) + i], w_rows, w_columns, pid)


@triton.jit
def _sum_over_warps(shares: tl.tensor) -> tl.tensor:
    """Sums over the first of three axes, by halves. `tl.sum` would be slowed by bank conflicts in shared memory."""
    rows: tl.constexpr = shares.shape[1]
    columns: tl.constexpr = shares.shape[2]
    shares = shares.permute(1, 2, 0)
    for _ in tl.static_range(5):
        if shares.shape[2] > 1:
            even, odd = tl.split(shares.reshape(rows, columns, shares.shape[2] // 2, 2))
            shares = even + odd
    return shares.reshape(rows, columns)


@triton.jit
def _on_diagonal(pieces: tl.constexpr) -> tl.tensor:
    return tl.arange(0, pieces)[None, :, None, None] == tl.arange(0, pieces)[None, None, :, None]


@triton.jit
def _diagonal_blocks(a: tl.tensor, pieces: tl.constexpr) -> tl.tensor:
    """out[(r, p), (q, c)] = a[r, c] where p = q, and 0 elsewhere."""
    if pieces > 1:
        a = tl.where(_on_diagonal(pieces), a[:, None, None, :], 0.0).reshape(a.shape[0] * pieces, pieces * a.shape[1])
    return a


@triton.jit
def _sum_diagonal_blocks(a: tl.tensor, pieces: tl.constexpr) -> tl.tensor:
    """out[r, c] = Σ_p a[(r, p), (p, c)]."""
    if pieces > 1:
        blocks = a.reshape(a.shape[0] // pieces, pieces, pieces, a.shape[1] // pieces)
        a = tl.sum(tl.sum(tl.where(_on_diagonal(pieces), blocks, 0.0), 1), 1)
    return a
