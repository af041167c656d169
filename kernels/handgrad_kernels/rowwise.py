"""The kernels that use no tensor cores. The two for groups see x as [samples, groups, members]."""

import triton
import triton.language as tl

from handgrad_kernels.interface import Callbacks, KernelConfig, inside, zero_sums


@triton.jit
def rowwise(pid: tl.tensor, args: tl.tuple, config: KernelConfig, fn: Callbacks) -> None:
    """A CTA goes down its rows one tile at a time, and keeps its sums over the rows in registers.

    With LOAD_A, each tile begins with the group dot z[r, g] = Σ_j x[r, g, j] w[g, j]. If a tile holds whole groups, it
    may end with the weight gradient dw[g, j] = Σ_r x[r, g, j] dz[r, g], which uses the same x without a second read.
    """
    # Where a tile's rows lie in different threads, summing them at every step would cost shuffles.
    SUM_ROWS: tl.constexpr = config.BLOCK_M if config.BLOCK_N * config.BLOCK_K < 8 * 32 * config.WARPS else 1
    pid_n, pid_m = pid % config.GRID_N, pid // config.GRID_N
    columns = pid_n * config.BLOCK_N + tl.arange(0, config.BLOCK_N)[None, :].to(config.INDEX)
    fixed = () if fn.SETUP is None else fn.SETUP(args, columns)
    sums = zero_sums(SUM_ROWS, fn.SUM_WIDTHS)
    groups, members = columns[:, :, None], tl.arange(0, config.BLOCK_K)[None, None, :].to(config.INDEX)
    if len(fn.LOAD_A) > 0 and config.K_PER_CTA == config.BLOCK_K:
        w = fn.LOAD_B[0](args, None, groups, members).to(tl.float32)
    for _ in tl.static_range(len(fn.STORE_DW)):
        sums += (tl.zeros((SUM_ROWS, config.BLOCK_N, config.BLOCK_K), tl.float32),)
    for step in tl.range(0, config.ROWS_PER_CTA, config.BLOCK_M, num_stages=config.STAGES):
        rows = pid_m * config.ROWS_PER_CTA + step + tl.arange(0, config.BLOCK_M)[:, None].to(config.INDEX)
        if len(fn.LOAD_A) == 0:
            acc: tl.tuple = ()
        elif config.K_PER_CTA == config.BLOCK_K:
            x = fn.LOAD_A[0](args, rows[:, :, None], groups, members).to(tl.float32)
            acc = (tl.sum(x * w, 2),)
        else:
            acc = (_long_group_dot(args, rows[:, :, None], groups, members, config, fn),)
        terms = fn.EPILOGUE(args, acc, rows, columns, pid_n, 0, fixed)
        updated: tl.tuple = ()
        for i in tl.static_range(len(sums)):
            term = inside(terms[i], rows, config)
            if i >= len(fn.SUM_WIDTHS):
                term = x * term[:, :, None]
            updated += (sums[i] + (term if term.shape[0] == SUM_ROWS else tl.sum(term, 0, keep_dims=True)),)
        sums = updated
    if fn.FINISH is not None:
        fn.FINISH(args, sums, columns, pid_m)
    for i in tl.static_range(len(fn.STORE_DW)):
        fn.STORE_DW[i](args, sums[len(fn.SUM_WIDTHS) + i], groups, members, pid_m)


@triton.jit
def _long_group_dot(
    args: tl.tuple, samples: tl.tensor, groups: tl.tensor, members: tl.tensor, config: KernelConfig, fn: Callbacks
) -> tl.tensor:
    acc = tl.zeros((config.BLOCK_M, config.BLOCK_N), tl.float32)
    for off_k in range(0, config.K_PER_CTA, config.BLOCK_K):
        x = fn.LOAD_A[0](args, samples, groups, off_k + members).to(tl.float32)
        acc += tl.sum(x * fn.LOAD_B[0](args, samples, groups, off_k + members).to(tl.float32), 2)
    return acc


@triton.jit
def group_outer(pid: tl.tensor, args: tl.tuple, config: KernelConfig, fn: Callbacks) -> None:
    """dw[g, j] = Σ_r x[r, g, j] dz[r, g]. A CTA makes one tile of dw, over its share of the batch."""
    pid_n, pid_m = pid % config.GRID_N, pid // config.GRID_N % config.GRID_M
    pid_k = pid // (config.GRID_N * config.GRID_M)
    rows = pid_m * config.BLOCK_M + tl.arange(0, config.BLOCK_M)[:, None].to(config.INDEX)
    columns = pid_n * config.BLOCK_N + tl.arange(0, config.BLOCK_N)[None, :].to(config.INDEX)
    groups, members = rows[None, :, :], columns[None, :, :]
    acc = tl.zeros((config.BLOCK_K, config.BLOCK_M, config.BLOCK_N), tl.float32)
    for step in range(0, config.K_PER_CTA, config.BLOCK_K):
        samples = pid_k * config.K_PER_CTA + step + tl.arange(0, config.BLOCK_K)[:, None, None].to(config.INDEX)
        acc += fn.LOAD_A[0](args, samples, groups, members).to(tl.float32) * fn.LOAD_B[0](
            args, samples, groups, members
        )
    fn.EPILOGUE(args, (tl.sum(acc, 0),), rows, columns, pid_n, pid_k, ())
