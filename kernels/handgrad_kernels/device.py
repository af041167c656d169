"""Device functions. Values are fp32 tiles of rank 2, in which an axis of length 1 broadcasts."""

import triton
import triton.language as tl

# The interpreter holds bf16 as integers: it would multiply the bits, and it truncates where a GPU rounds.
_INTERPRETED = tl.constexpr(bool(triton.knobs.runtime.interpret))
_BAND = tl.constexpr(16)  # of tiles, down or across: what a GPU's worth of blocks covers is then about square


@triton.jit
def pdl_wait() -> None:
    """Waits for the results of the launch before. From capability 9.0, a launch may start as that one's blocks end.

    Starting any sooner gains nothing at small sizes, and at large ones crowds blocks onto too few multiprocessors.
    """
    if not _INTERPRETED:
        tl.inline_asm_elementwise("griddepcontrol.wait; // $0", "=r", [], tl.int32, False, 1)


@triton.jit
def tile_of(block: tl.tensor, row_blocks: tl.constexpr, column_blocks: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """A block's (row, column) among the tiles, such that blocks which run together find their operands in L2."""
    if column_blocks <= _BAND:
        row, column = block // column_blocks, block % column_blocks
    else:
        top, within = block // (_BAND * column_blocks) * _BAND, block % (_BAND * column_blocks)
        height = tl.minimum(row_blocks - top, _BAND)
        row, column = top + within % height, within // height
    return row, column


@triton.jit
def described(
    matrix: tl.tensor,
    rows: tl.constexpr,
    columns: tl.constexpr,
    pitch: tl.constexpr,
    box_rows: tl.constexpr,
    box_columns: tl.constexpr,
) -> tl.tensor:
    """A compiled kernel is handed the descriptor. The interpreter is handed a pointer, and makes it."""
    if _INTERPRETED:
        descriptor = tl.make_tensor_descriptor(matrix, [rows, columns], [pitch, 1], [box_rows, box_columns])
    else:
        descriptor = matrix
    return descriptor


@triton.jit
def _special(instruction: tl.constexpr, x: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise(instruction, "=f,f", [x], tl.float32, True, 1)


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    if _INTERPRETED:
        result = 1.0 / (1.0 + tl.exp(-x))
    else:  # the same to 2 units in the last place, less the handling of subnormal numbers, which doubles the cost
        result = _special("rcp.approx.ftz.f32 $0, $1;", 1.0 + _special("ex2.approx.ftz.f32 $0, $1;", -1.442695041 * x))
    return result


@triton.jit
def sigmoid_of_16_bits(x: tl.tensor) -> tl.tensor:
    """The GPU's own tanh is good to 11 bits, as `x` is at best, and takes one special instruction in place of two."""
    if _INTERPRETED:  # noqa: SIM108 (Triton must not compile the other branch)
        result = sigmoid(x)
    else:
        result = 0.5 + 0.5 * _special("tanh.approx.f32 $0, $1;", 0.5 * x)
    return result


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    square = x * x  # near 0 the closed form cancels, so the Taylor series takes over
    series = x + x * square * (-1 / 3 + square * (2 / 15 - square * (17 / 315)))
    return tl.where(square < 0.04, series, 2.0 * sigmoid(x + x) - 1.0)


@triton.jit
def _odd_hash(word: tl.tensor) -> tl.tensor:
    word = (word ^ (word >> 16)) * tl.full((1, 1), 0x7FEB352D, tl.uint32)
    word = (word ^ (word >> 15)) * tl.full((1, 1), 0x846CA68B, tl.uint32)
    return (word ^ (word >> 16)) | 1


@triton.jit
def dropout_keep(rows: tl.tensor, columns: tl.tensor, key: tl.tensor, threshold: tl.constexpr) -> tl.tensor:
    """The hash of handgrad/dropout.py. The low half of `key` is the rows' key, and the high half the columns'."""
    row_hash = _odd_hash(rows.to(tl.uint32) + key.to(tl.uint32))
    column_hash = _odd_hash(columns.to(tl.uint32) + (key >> 32).to(tl.uint32))
    return tl.where(row_hash * column_hash >= tl.full((1, 1), threshold, tl.uint32), 1.0, 0.0)


@triton.jit
def narrow(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """`x` rounded to the nearest value of `dtype`."""
    if _INTERPRETED and dtype == tl.bfloat16:
        bits = x.to(tl.uint32, bitcast=True)
        rounded = tl.where(x == x, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FC0)
        narrowed = rounded.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        narrowed = x.to(dtype)
    return narrowed


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, sums: tl.tensor, precision: tl.constexpr) -> tl.tensor:
    if _INTERPRETED:
        sums = tl.dot(a.to(tl.float32), b.to(tl.float32), sums)
    else:
        sums = tl.dot(a, b, sums, input_precision=precision)
    return sums


@triton.jit
def mirrored(a: tl.tensor, axis: tl.constexpr) -> tl.tensor:
    """`tl.flip` takes three shuffles for each value. A matmul with a mirrored identity is exact, and far cheaper."""
    size: tl.constexpr = a.shape[axis]
    ones = tl.where(tl.arange(0, size)[:, None] + tl.arange(0, size)[None, :] == size - 1, 1.0, 0.0)
    exchange, zeros = narrow(ones, a.dtype), tl.zeros(a.shape, tl.float32)
    return narrow(dot(a, exchange, zeros, "ieee") if axis == 1 else dot(exchange, a, zeros, "ieee"), a.dtype)


@triton.jit
def flip_vectors(a: tl.tensor) -> tl.tensor:
    """Turns round every eight columns. One thread holds those, so nothing moves."""
    rows: tl.constexpr = a.shape[0]
    columns: tl.constexpr = a.shape[1]
    a = a.reshape(rows, columns // 8, 2, 2, 2)
    for _ in tl.static_range(3):
        first, second = tl.split(a)
        a = tl.join(second, first).permute(0, 1, 4, 2, 3)
    return a.reshape(rows, columns)


@triton.jit
def finished(sums: tl.tensor) -> tl.tensor:
    """`sums`, once the matmul that makes them, and all before it, have finished.

    On Hopper a matmul runs on into the loop's next step. If its tile is also read into registers, Triton 3.6 refills
    that tile, or those registers, too soon, and the sums come out wrong now and then. Any other use makes it wait.
    """
    if not _INTERPRETED:
        sums = tl.inline_asm_elementwise("", "=f,0", [sums], tl.float32, False, 1)
    return sums


@triton.jit
def any_column(a: tl.tensor) -> tl.tensor:
    """Of a matmul whose columns are all equal. The reshape sheds a layout that the epilogue would inherit."""
    return tl.sum(tl.sum(a.reshape(a.shape[0], 2, a.shape[1] // 2), 1), 1, keep_dims=True) / a.shape[1]


@triton.jit
def sum_over_warps(shares: tl.tensor) -> tl.tensor:
    """Over the first of three axes, by halves. `tl.sum` would be slowed by conflicts among shared memory's banks."""
    rows: tl.constexpr = shares.shape[1]
    columns: tl.constexpr = shares.shape[2]
    shares = shares.permute(1, 2, 0)
    for _ in tl.static_range(5):
        if shares.shape[2] > 1:
            even, odd = tl.split(shares.reshape(rows, columns, shares.shape[2] // 2, 2))
            shares = even + odd
    return shares.reshape(rows, columns)


@triton.jit
def add_rows(sums: tl.tensor, terms: tl.tensor) -> tl.tensor:
    """`sums` has one row, or else one for each row of `terms`, which leaves the sum across threads for later."""
    if sums.shape[0] == terms.shape[0]:
        sums += terms
    else:
        sums += tl.sum(terms, 0, keep_dims=True)
    return sums


@triton.jit
def add_row_pairs(sums: tl.tensor, terms: tl.tensor) -> tl.tensor:
    """`sums` has half the rows. In a matmul's result one thread holds rows r and r + 8, so nothing moves."""
    return sums + tl.sum(terms.reshape(terms.shape[0] // 16, 2, 8, terms.shape[1]), 1).reshape(sums.shape)


@triton.jit
def _on_diagonal(pieces: tl.constexpr) -> tl.tensor:
    return tl.arange(0, pieces)[None, :, None, None] == tl.arange(0, pieces)[None, None, :, None]


@triton.jit
def diagonal_blocks(a: tl.tensor, pieces: tl.constexpr) -> tl.tensor:
    """out[(r, p), (q, c)] = a[r, c] where p = q, and 0 elsewhere."""
    if pieces > 1:
        a = tl.where(_on_diagonal(pieces), a[:, None, None, :], 0.0).reshape(a.shape[0] * pieces, pieces * a.shape[1])
    return a


@triton.jit
def sum_diagonal_blocks(a: tl.tensor, pieces: tl.constexpr) -> tl.tensor:
    """out[r, c] = Σ_p a[(r, p), (p, c)]."""
    if pieces > 1:
        blocks = a.reshape(a.shape[0] // pieces, pieces, pieces, a.shape[1] // pieces)
        a = tl.sum(tl.sum(tl.where(_on_diagonal(pieces), blocks, 0.0), 1), 1)
    return a


@triton.jit
def sum_partials(
    pointers: tl.tensor, mask: tl.tensor, parts: tl.constexpr, step: tl.constexpr, at_once: tl.constexpr
) -> tl.tensor:
    """The sum of `parts` tiles that lie `step` apart, loaded `at_once` at a time and always added in one order."""
    part = tl.arange(0, at_once)[:, None, None]
    pointers, mask = pointers[None, :, :] + part * step, mask[None, :, :]
    sums = tl.load(pointers, mask & (part < parts), 0.0)
    for first in tl.range(at_once, parts, at_once, loop_unroll_factor=4):
        sums += tl.load(pointers + first * step, mask & (first + part < parts), 0.0)
    return tl.sum(sums, 0)


@triton.jit
def max_partials(
    pointers: tl.tensor, mask: tl.tensor, parts: tl.constexpr, step: tl.constexpr, at_once: tl.constexpr
) -> tl.tensor:
    """Like `sum_partials`. A part past the last is read as the last again, which leaves the maximum as it is."""
    part = tl.arange(0, at_once)[:, None, None]
    pointers, mask = pointers[None, :, :], mask[None, :, :]
    most = tl.load(pointers + tl.minimum(part, parts - 1) * step, mask, 0.0)
    for first in range(at_once, parts, at_once):
        most = tl.maximum(most, tl.load(pointers + tl.minimum(first + part, parts - 1) * step, mask, 0.0))
    return tl.max(most, 0)
