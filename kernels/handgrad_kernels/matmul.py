"""Matmuls of one shape, and their epilogue. A CTA makes one tile of each matmul, over its share of K."""

from typing import NamedTuple

import triton
import triton.language as tl

from handgrad_kernels.device import add_row_pairs, dot, finished, narrow
from handgrad_kernels.interface import Addend, Callbacks, KernelConfig, inside, zero_sums


class MatmulOptions(NamedTuple):
    OPERAND: tl.dtype
    PRECISION: str  # the `input_precision` of `tl.dot`
    K_IS_BATCH: bool  # whether K runs over the batch, as it does in a weight gradient
    LOOK_AHEAD: bool  # whether the next step's A is computed while the tensor cores work on this step's
    READS_TILES: bool  # whether a tile that the tensor cores read also passes through registers
    SIDE_M: int  # the rows of each sum along K that one CTA takes
    SHARES_SIDE: bool  # whether the CTAs of a row of tiles divide those rows, and so load tiles of their own for them
    SIDE_BY_DOT: tuple[bool, ...]  # for each sum along K, whether the tensor cores take it, as a matmul with ones
    EDGE: tuple[int, int]  # the column and the tile at which these CTAs start; (0, 0) except at a narrow edge
    SUBTILES: int  # how many pieces of a tile's columns the epilogue takes in turn; 1 if it sums along a row


@triton.jit
def matmul(pid: tl.tensor, args: tl.tuple, config: KernelConfig, fn: Callbacks, options: MatmulOptions) -> None:
    pid_m, pid_n, pid_k = tile_of(pid, config.GRID_M, config.GRID_N)
    off_m, off_n = pid_m * config.BLOCK_M, pid_n * config.BLOCK_N + options.EDGE[0]
    pid_n += options.EDGE[1]
    if config.ROWS_PER_CTA == config.BLOCK_M:
        _one_tile(args, off_m, off_n, pid_m, pid_n, pid_k, config, fn, options)
    else:
        # A persistent kernel. The CTAs go down the rows together, so that the last rows stay in L2. This loop and the
        # loop over K become one pipeline, and whatever was hoisted out of them would take registers from the matmul.
        TILES_PER_CTA: tl.constexpr = config.ROWS_PER_CTA // config.BLOCK_M
        sums = zero_sums(config.BLOCK_M // 2, fn.SUM_WIDTHS)
        for tile in tl.range(0, TILES_PER_CTA, num_stages=config.STAGES, flatten=True, disable_licm=True):
            off_m = (tile * config.GRID_M + pid_m) * config.BLOCK_M
            terms, rows = _one_tile(args, off_m, off_n, pid_m, pid_n, pid_k, config, fn, options)
            updated: tl.tuple = ()
            for i in tl.static_range(len(sums)):
                updated += (add_row_pairs(sums[i], inside(terms[i], rows, config)),)
            sums = updated
        if fn.FINISH is not None:
            fn.FINISH(args, sums, off_n + tl.arange(0, config.BLOCK_N)[None, :].to(config.INDEX), pid_m)


@triton.jit
def _one_tile(
    args: tl.tuple,
    off_m: tl.tensor,
    off_n: tl.tensor,
    pid_m: tl.tensor,
    pid_n: tl.tensor,
    pid_k: tl.tensor,
    config: KernelConfig,
    fn: Callbacks,
    options: MatmulOptions,
) -> tuple[tl.tuple, tl.tensor]:
    """Runs the main loop and the epilogue. Returns the terms of the sums over rows, and the tile's rows.

    `side` holds the sums along K that ride in the same loop, such as the mean of a row of x.
    """
    K_STEPS: tl.constexpr = config.K_PER_CTA // config.BLOCK_K
    off_side = off_m + pid_n * options.SIDE_M % config.BLOCK_M
    acc = zero_sums(config.BLOCK_M, (config.BLOCK_N,) * len(fn.LOAD_A))
    side = zero_sums(options.SIDE_M, [16 if by_dot else config.BLOCK_K for by_dot in options.SIDE_BY_DOT])
    rows = off_m + tl.arange(0, config.BLOCK_M)[:, None].to(config.INDEX)
    all_columns = off_n + tl.arange(0, config.BLOCK_N)[None, :].to(config.INDEX)
    fixed = () if fn.SETUP is None else fn.SETUP(args, rows, all_columns)
    if options.LOOK_AHEAD:
        next_a = _load_ahead(args, off_m, k_offset(0, pid_k, config, options.K_IS_BATCH), fn, options)
    for step in tl.range(0, K_STEPS, num_stages=config.STAGES):
        off_k = k_offset(step, pid_k, config, options.K_IS_BATCH)
        a: tl.tuple = ()
        b: tl.tuple = ()
        for i in tl.static_range(len(acc)):
            a += (next_a[i] if options.LOOK_AHEAD else fn.LOAD_A[i](args, off_m, off_k),)
            b += (fn.LOAD_B[i](args, off_k, off_n),)
        if not options.SHARES_SIDE:
            terms = [load(args, off_m, off_k) for load in fn.LOAD_SIDE]
        updated: tl.tuple = ()
        for i in tl.static_range(len(acc)):
            updated += (dot(narrow(a[i], options.OPERAND), b[i], acc[i], options.PRECISION),)
        acc = updated
        if options.SHARES_SIDE:
            terms = [load(args, off_side, off_k) for load in fn.LOAD_SIDE]
        if len(side) > 0:
            side = _add_side_terms(side, terms, options)
        if options.LOOK_AHEAD:
            off_k = k_offset(tl.minimum(step + 1, K_STEPS - 1), pid_k, config, options.K_IS_BATCH)
            next_a = _load_ahead(args, off_m, off_k, fn, options)
        if options.READS_TILES:
            acc = _wait_for_last(acc)
    for i in tl.static_range(len(fn.ADDENDS)):
        acc = (_added(acc[0], args, off_m, off_n, fn.ADDENDS[i], config, options),)
    for i in tl.static_range(len(side)):
        acc += (_any_column(side[i]) if options.SIDE_BY_DOT[i] else tl.sum(side[i], 1, keep_dims=True),)
    side_rows = off_side + tl.arange(0, options.SIDE_M)[:, None].to(config.INDEX)
    WIDTH: tl.constexpr = config.BLOCK_N // options.SUBTILES
    subtiles = [in_subtiles(tile, options.SUBTILES) for tile in acc]
    for i in tl.static_range(options.SUBTILES):
        columns = off_n + i * WIDTH + tl.arange(0, WIDTH)[None, :].to(config.INDEX)
        own = [pieces[i] for pieces in subtiles]
        results = fn.EPILOGUE(args, own, rows, columns, pid_n, pid_k, off_m, off_n + i * WIDTH, side_rows, fixed)
        if fn.FINISH is not None and config.ROWS_PER_CTA == config.BLOCK_M:
            fn.FINISH(args, [inside(term, rows, config) for term in results], columns, pid_m)
    return results, rows


@triton.jit
def _added(
    acc: tl.tensor,
    args: tl.tuple,
    off_m: tl.tensor,
    off_n: tl.tensor,
    addend: Addend,
    config: KernelConfig,
    options: MatmulOptions,
) -> tl.tensor:
    for off_k in tl.range(0, addend.K, addend.BLOCK_K, num_stages=config.STAGES):
        acc = dot(addend.LOAD_A(args, off_m, off_k), addend.LOAD_B(args, off_k, off_n), acc, options.PRECISION)
        if options.READS_TILES:
            acc = finished(acc)
    return acc


@triton.jit
def in_subtiles(tile: tl.tensor, count: tl.constexpr) -> tl.tuple:
    """Cuts a matmul's result into `count` ranges of columns. Each thread keeps its values, so nothing moves."""
    pieces: tl.tuple = (tile,)
    for _ in tl.static_range(4):
        if len(pieces) < count:
            halves: tl.tuple = ()
            for i in tl.static_range(len(pieces)):
                left, right = tl.split(pieces[i].reshape(tile.shape[0], 2, pieces[i].shape[1] // 2).permute(0, 2, 1))
                halves += (left, right)
            pieces = halves
    return pieces


@triton.jit
def tile_of(pid: tl.tensor, grid_m: tl.constexpr, grid_n: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns a tile's row, column and share of K, such that CTAs which run together find their operands in L2.

    Past eight columns, the CTAs go down bands of rows. Those that start together then share a tile of B, which is
    twice as large as one of A. Going across 16 columns takes a large matmul up to a fifth longer on an H100.
    """
    share, pid = pid // (grid_m * grid_n), pid % (grid_m * grid_n)
    if grid_n <= 8:
        row, column = pid // grid_n, pid % grid_n
    else:
        BAND: tl.constexpr = 12 if grid_m > 16 else grid_m  # a second, low band would read all of B for few tiles
        top, within = pid // (BAND * grid_n) * BAND, pid % (BAND * grid_n)
        height = tl.minimum(grid_m - top, BAND)
        row, column = top + within % height, within // height
    return row, column, share


@triton.jit
def k_offset(step: tl.tensor, pid_k: tl.tensor, config: KernelConfig, k_is_batch: tl.constexpr) -> tl.tensor:
    K_STEPS: tl.constexpr = config.K_PER_CTA // config.BLOCK_K
    if k_is_batch:  # all CTAs go back from the end of the batch together, since its last rows are still in L2
        return ((K_STEPS - 1 - step) * config.SPLIT_K + pid_k) * config.BLOCK_K
    return (pid_k * K_STEPS + step) * config.BLOCK_K


@triton.jit
def _load_ahead(args: tl.tuple, off_m: tl.tensor, off_k: tl.tensor, fn: Callbacks, options: MatmulOptions) -> tl.tuple:
    tiles = [load(args, off_m, off_k) for load in fn.LOAD_A]
    return [narrow(tile, options.OPERAND) for tile in tiles]


@triton.jit
def _add_side_terms(sums: tl.tuple, terms: tl.tuple, options: MatmulOptions) -> tl.tuple:
    updated: tl.tuple = ()
    for i in tl.static_range(len(sums)):
        if options.SIDE_BY_DOT[i]:
            ones = narrow(tl.full((terms[i].shape[1], 16), 1.0, tl.float32), options.OPERAND)
            updated += (dot(terms[i], ones, sums[i], "ieee"),)
        else:
            updated += (sums[i] + terms[i],)
    return updated


@triton.jit
def _wait_for_last(acc: tl.tuple) -> tl.tuple:
    """Returns `acc` once the last of its matmuls, and so all before it, have finished."""
    return acc[: len(acc) - 1] + (finished(acc[len(acc) - 1]),)  # noqa: RUF005 (Triton has no starred items)


@triton.jit
def _any_column(a: tl.tensor) -> tl.tensor:
    """Returns one of a matmul's equal columns. The reshape sheds a layout that the epilogue would inherit."""
    return tl.sum(tl.sum(a.reshape(a.shape[0], 2, a.shape[1] // 2), 1), 1, keep_dims=True) / a.shape[1]
