"""Hopper's matmuls with a long epilogue, in Gluon. The kernel is warp-specialized: one warp only asks TMA for tiles.

That producer fills a ring of slots in shared memory, and eight consumer warps empty it. A slot holds the operands of
one step along K, or what one subtile of an epilogue loads. So those loads, and then the operands of the CTA's next
tile, arrive while the consumers still work. Results leave by TMA through two buffers, in pieces of 128 × 64.

Both sides count their uses of the ring in `i`. Use i takes slot i % STAGES, in phase i // STAGES % 2 of its barriers.
"""

from typing import NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import shared_memory_descriptor as Shared
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.language.nvidia.hopper.tma import tensor_descriptor as Matrix

from handgrad_kernels.interface import Callbacks, KernelConfig, inside
from handgrad_kernels.matmul import in_subtiles, k_offset, tile_of

# Triton's releases differ in these names.
_async_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
_async_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global
_reinterpret = getattr(Shared, "reinterpret", None) or Shared._reinterpret

SHARED_LAYOUT = gl.constexpr(gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=2))
_STAGES = gl.constexpr(4)
_PIECE_BYTES = gl.constexpr(128 * 64 * 2)  # a slot holds one piece of A, and two of B or of an epilogue's loads


class Job(NamedTuple):
    """One stage of a launch. Its tiles are 128 × 256, and a step along K takes 64 terms."""

    a: Matrix
    b: tl.tuple  # one matrix, or a pair that has 128 columns of the tile each
    loads: tl.tuple  # at most two, whose subtiles the epilogue gets after those of the matmuls
    stores: tl.tuple  # whose subtiles the epilogue returns after the terms of its sums
    A_IS_TRANSPOSED: bool  # K then runs over the batch
    B_IS_TRANSPOSED: bool
    SUBTILES: int
    config: KernelConfig
    fn: Callbacks


class _Ring(NamedTuple):
    a: Shared
    b: Shared
    full: Shared
    empty: Shared


@gluon.jit
def specialized_matmuls(args: tl.tuple, jobs: tl.tuple, FIRSTS: tl.tuple, CTAS: gl.constexpr) -> None:
    """Job j has the tiles from FIRSTS[j] up to FIRSTS[j + 1]. CTA c takes the tiles c, c + CTAS, and so on."""
    ring = _Ring(
        gl.allocate_shared_memory(jobs[0].a.dtype, [_STAGES, 128, 64], SHARED_LAYOUT),
        gl.allocate_shared_memory(jobs[0].a.dtype, [_STAGES, 256, 64], SHARED_LAYOUT),
        gl.allocate_shared_memory(gl.int64, [_STAGES, 1], mbarrier.MBarrierLayout()),
        gl.allocate_shared_memory(gl.int64, [_STAGES, 1], mbarrier.MBarrierLayout()),
    )
    staging = gl.allocate_shared_memory(jobs[0].a.dtype, [2, 128, 64], SHARED_LAYOUT)
    for slot in gl.static_range(_STAGES):
        mbarrier.init(ring.full.index(slot), 1)
        mbarrier.init(ring.empty.index(slot), 1)
    gl.warp_specialize(
        [(_consume, (args, jobs, FIRSTS, CTAS, ring, staging)), (_produce, (jobs, FIRSTS, CTAS, ring))],
        worker_num_warps=[1],
        worker_num_regs=[24],  # which leaves 240 for each consumer
    )


@gluon.jit
def _first_tile(FIRST: gl.constexpr, CTAS: gl.constexpr) -> tl.tensor:
    return (gl.program_id(0) + CTAS - FIRST % CTAS) % CTAS


@gluon.jit
def _part(slots: Shared, i: tl.tensor, part: gl.constexpr, parts: gl.constexpr, matrix: Matrix) -> Shared:
    """Returns one of the equal parts of a slot, as a box of this matrix."""
    shape: gl.constexpr = (_STAGES * parts, matrix.block_shape[0], matrix.block_shape[1])
    return _reinterpret(slots, matrix.dtype, shape, SHARED_LAYOUT).index(i % _STAGES * parts + part)


# The producer


@gluon.jit
def _produce(jobs: tl.tuple, FIRSTS: tl.tuple, CTAS: gl.constexpr, ring: _Ring) -> None:
    i = gl.to_tensor(0)
    for j in gl.static_range(len(FIRSTS) - 1):
        for tile in range(_first_tile(FIRSTS[j], CTAS), FIRSTS[j + 1] - FIRSTS[j], CTAS):
            i = _load_tile(jobs[j], tile, ring, i)


@gluon.jit
def _load_tile(job: Job, tile: tl.tensor, ring: _Ring, i: tl.tensor) -> tl.tensor:
    pid_m, pid_n, pid_k = tile_of(tile, job.config.GRID_M, job.config.GRID_N)
    off_m, off_n = pid_m * 128, pid_n * job.config.BLOCK_N
    for step in range(job.config.K_PER_CTA // 64):
        off_k = k_offset(step, pid_k, job.config, job.A_IS_TRANSPOSED)
        full = _when_empty(ring, i, 3)
        _async_load(
            job.a, [off_k, off_m] if job.A_IS_TRANSPOSED else [off_m, off_k], full, _part(ring.a, i, 0, 1, job.a)
        )
        for part in gl.static_range(len(job.b)):
            place = _part(ring.b, i, part, len(job.b), job.b[part])
            _async_load(job.b[part], [off_n, off_k] if job.B_IS_TRANSPOSED else [off_k, off_n], full, place)
        i += 1
    if len(job.loads) > 0:
        for column in range(0, job.config.BLOCK_N, 64):
            full = _when_empty(ring, i, len(job.loads))
            for part in gl.static_range(len(job.loads)):
                _async_load(job.loads[part], [off_m, off_n + column], full, _part(ring.b, i, part, 2, job.loads[part]))
            i += 1
    return i


@gluon.jit
def _when_empty(ring: _Ring, i: tl.tensor, pieces: gl.constexpr) -> Shared:
    """Waits for the slot, and returns the barrier that says when this many pieces have filled it."""
    mbarrier.wait(ring.empty.index(i % _STAGES), (i // _STAGES + 1) % 2)
    mbarrier.expect(ring.full.index(i % _STAGES), pieces * _PIECE_BYTES)
    return ring.full.index(i % _STAGES)


# The consumers


@gluon.constexpr_function
def _layout(width: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout(version=[3, 0], warps_per_cta=[8, 1], instr_shape=[16, width, 16])


@gluon.jit
def _consume(
    args: tl.tuple, jobs: tl.tuple, FIRSTS: tl.tuple, CTAS: gl.constexpr, ring: _Ring, staging: Shared
) -> None:
    i = gl.to_tensor(0)
    for j in gl.static_range(len(FIRSTS) - 1):
        for tile in range(_first_tile(FIRSTS[j], CTAS), FIRSTS[j + 1] - FIRSTS[j], CTAS):
            acc, i = _multiply(jobs[j], ring, i)
            i = _epilogue(args, jobs[j], acc, tile, ring, i, staging)
    tma.store_wait(0)


@gluon.jit
def _multiply(job: Job, ring: _Ring, i: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """A pair's right operands lie side by side in a slot, so one instruction multiplies both."""
    shape: gl.constexpr = (_STAGES, 256, 64) if job.B_IS_TRANSPOSED else (_STAGES, 64, 256)
    rights = _reinterpret(ring.b, job.a.dtype, shape, SHARED_LAYOUT)
    acc = hopper.warpgroup_mma_init(gl.zeros([128, 256], gl.float32, _layout(256)))
    for step in range(job.config.K_PER_CTA // 64):
        mbarrier.wait(ring.full.index(i % _STAGES), i // _STAGES % 2)
        a, b = _part(ring.a, i, 0, 1, job.a), rights.index(i % _STAGES)
        acc = hopper.warpgroup_mma(
            a.permute((1, 0)) if job.A_IS_TRANSPOSED else a,
            b.permute((1, 0)) if job.B_IS_TRANSPOSED else b,
            acc,
            is_async=True,
        )
        hopper.warpgroup_mma_wait(1, deps=(acc,))  # for the step before this one
        _release(ring, i + _STAGES - 1, step > 0)
        i += 1
    result = hopper.warpgroup_mma_wait(0, deps=(acc,))
    _release(ring, i - 1, True)
    return result, i


@gluon.jit
def _release(ring: _Ring, i: tl.tensor, was_used: tl.tensor) -> None:
    tl.debug_barrier()  # one thread arrives for all
    mbarrier.arrive(ring.empty.index(i % _STAGES), pred=was_used)


@gluon.jit
def _cut(tile: tl.tensor, count: gl.constexpr) -> tl.tuple:
    pieces = in_subtiles(tile, count)
    return [gl.convert_layout(piece, _layout(tile.shape[1] // count), assert_trivial=True) for piece in pieces]


@gluon.jit
def _epilogue(
    args: tl.tuple, job: Job, acc: tl.tensor, tile: tl.tensor, ring: _Ring, i: tl.tensor, staging: Shared
) -> tl.tensor:
    WIDTH: gl.constexpr = job.config.BLOCK_N // job.SUBTILES
    SUMS: gl.constexpr = len(job.fn.SUM_WIDTHS)
    pid_m, pid_n, pid_k = tile_of(tile, job.config.GRID_M, job.config.GRID_N)
    off_m = pid_m * 128
    row_vector = off_m + gl.arange(0, 128, gl.SliceLayout(1, _layout(WIDTH))).to(job.config.INDEX)
    rows = row_vector[:, None]
    subtiles = [_cut(result, job.SUBTILES) for result in _cut(acc, len(job.b))]
    for subtile in gl.static_range(job.SUBTILES):
        off_n = pid_n * job.config.BLOCK_N + subtile * WIDTH
        columns = off_n + gl.arange(0, WIDTH, gl.SliceLayout(0, _layout(WIDTH)))[None, :].to(job.config.INDEX)
        given = [pieces[subtile] for pieces in subtiles]
        if len(job.loads) > 0:
            mbarrier.wait(ring.full.index(i % _STAGES), i // _STAGES % 2)
            for part in gl.static_range(len(job.loads)):
                given += (_part(ring.b, i, part, 2, job.loads[part]).load(_layout(64)),)
            hopper.fence_async_shared()
            _release(ring, i, True)
            i += 1
        results = job.fn.EPILOGUE(args, given, rows, columns, pid_n, pid_k, off_m, off_n, row_vector, ())
        for store in gl.static_range(len(job.stores)):
            pieces = _cut(results[SUMS + store], WIDTH // 64)
            for piece in gl.static_range(WIDTH // 64):  # a tile has an even number in all, so the buffers alternate
                turn = (subtile * len(job.stores) + store) * (WIDTH // 64) + piece
                _store(job.stores[store], off_m, off_n + 64 * piece, pieces[piece], staging, turn % 2)
        if job.fn.FINISH is not None:
            job.fn.FINISH(args, [inside(terms, rows, job.config) for terms in results[:SUMS]], columns, pid_m)
    return i


@gluon.jit
def _store(
    matrix: Matrix, row: tl.tensor, column: tl.tensor, piece: tl.tensor, staging: Shared, turn: tl.tensor
) -> None:
    place = _reinterpret(staging, matrix.dtype, [2, 128, 64], SHARED_LAYOUT).index(turn)
    tma.store_wait(1)  # only the thread that started the last store from this buffer knows when it is free
    tl.debug_barrier()
    place.store(piece)
    hopper.fence_async_shared()
    tl.debug_barrier()
    _async_store(matrix, [row, column], place)
