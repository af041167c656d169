"""The functions that generated code may call. Values are fp32 tiles of rank 2, and an axis of length 1 broadcasts."""

import triton
import triton.language as tl

# The interpreter holds bf16 as integers: it would multiply the bits, and it truncates where a GPU rounds.
INTERPRETED = tl.constexpr(bool(triton.knobs.runtime.interpret))


@triton.jit
def pdl_wait() -> None:
    """Waits for the previous launch's results. With programmatic dependent launch, a kernel starts as that one ends.

    Starting any sooner gains nothing at small sizes, and at large ones crowds CTAs onto too few multiprocessors.
    """
    if not INTERPRETED:
        tl.inline_asm_elementwise("griddepcontrol.wait; // $0", "=r", [], tl.int32, False, 1)


@triton.jit
def _special(instruction: tl.constexpr, x: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise(instruction, "=f,f", [x], tl.float32, True, 1)


@triton.jit
def fast_exp(x: tl.tensor) -> tl.tensor:
    """Gives 0 in place of a subnormal number, whose handling doubles the cost."""
    return tl.exp(x) if INTERPRETED else _special("ex2.approx.ftz.f32 $0, $1;", 1.442695041 * x)


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    if INTERPRETED:
        result = 1.0 / (1.0 + tl.exp(-x))
    else:  # the same to 2 units in the last place, less the handling of subnormal numbers, which doubles the cost
        result = _special("rcp.approx.ftz.f32 $0, $1;", 1.0 + _special("ex2.approx.ftz.f32 $0, $1;", -1.442695041 * x))
    return result


@triton.jit
def sigmoid_of_16_bits(x: tl.tensor) -> tl.tensor:
    """The GPU's own tanh is good to 11 bits, as `x` is at best, and takes one special instruction in place of two."""
    if INTERPRETED:  # noqa: SIM108 (Triton must not compile the other branch)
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
    """Computes the hash of handgrad/model/dropout.py. The low half of `key` is for rows, the high half for columns."""
    row_hash = _odd_hash(rows.to(tl.uint32) + key.to(tl.uint32))
    column_hash = _odd_hash(columns.to(tl.uint32) + (key >> 32).to(tl.uint32))
    return tl.where(row_hash * column_hash >= tl.full((1, 1), threshold, tl.uint32), 1.0, 0.0)


@triton.jit
def narrow(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Returns `x` rounded to the nearest value of `dtype`."""
    if INTERPRETED and dtype == tl.bfloat16 and x.dtype != dtype:
        bits = x.to(tl.uint32, bitcast=True)
        rounded = tl.where(x == x, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FC0)
        narrowed = rounded.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        narrowed = x.to(dtype)
    return narrowed


@triton.jit
def weighted_above(x: tl.tensor, limit: tl.constexpr, weight: tl.constexpr) -> tl.tensor:
    return tl.where(x > limit, weight * x, x)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, sums: tl.tensor, precision: tl.constexpr) -> tl.tensor:
    if INTERPRETED:
        sums = tl.dot(a.to(tl.float32), b.to(tl.float32), sums)
    else:
        sums = tl.dot(a, b, sums, input_precision=precision)
    return sums


@triton.jit
def finished(sums: tl.tensor) -> tl.tensor:
    """Returns a matmul's result once that matmul has finished.

    On Hopper a matmul runs on into the loop's next step. If its tile is also read into registers, Triton 3.6 refills
    that tile, or those registers, too soon, and the sums come out wrong now and then. Any other use makes it wait.
    """
    if not INTERPRETED:
        sums = tl.inline_asm_elementwise("", "=f,0", [sums], tl.float32, False, 1)
    return sums


@triton.jit
def narrow_in_pairs(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Works like `narrow`. LLVM would otherwise round before a `tl.where`, and then select each half of a register."""
    return narrow(x if INTERPRETED else tl.inline_asm_elementwise("", "=f,0", [x], tl.float32, True, 1), dtype)


# `set` gives 1.0 or 0.0, and byte 2 of 1.0 is 0x80.
_SIGNS = tl.constexpr("""{ .reg .b32 a, b, c, d;
set.gt.f32.f32 a, $1, 0.0; set.gt.f32.f32 b, $2, 0.0; set.gt.f32.f32 c, $3, 0.0; set.gt.f32.f32 d, $4, 0.0;
prmt.b32 a, a, b, 0x62; prmt.b32 c, c, d, 0x62; prmt.b32 $0, a, c, 0x5410; }""")
_WHERE_SIGNS = tl.constexpr("""{ .reg .b32 t; .reg .pred p;
and.b32 t, $4, 0x80;       setp.ne.b32 p, t, 0; selp.f32 $0, $5, $9, p;
and.b32 t, $4, 0x8000;     setp.ne.b32 p, t, 0; selp.f32 $1, $6, $10, p;
and.b32 t, $4, 0x800000;   setp.ne.b32 p, t, 0; selp.f32 $2, $7, $11, p;
and.b32 t, $4, 0x80000000; setp.ne.b32 p, t, 0; selp.f32 $3, $8, $12, p; }""")


@triton.jit
def signs(x: tl.tensor) -> tl.tensor:
    """Returns x > 0, with four to a register. Left to itself, the compiler would hold all of x until the test's use."""
    return x > 0 if INTERPRETED else tl.inline_asm_elementwise(_SIGNS, "=r,f,f,f,f", [x], tl.int8, True, 4)


@triton.jit
def where_signs(is_positive: tl.tensor, a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Works like `tl.where`, on a result of `signs`."""
    if INTERPRETED:
        result = tl.where(is_positive, a, b)
    else:
        constraints: tl.constexpr = "=f,=f,=f,=f,r,f,f,f,f,f,f,f,f"
        result = tl.inline_asm_elementwise(_WHERE_SIGNS, constraints, [is_positive, a, b], tl.float32, True, 4)
    return result


@triton.jit
def positive_part(x: tl.tensor) -> tl.tensor:
    return tl.maximum(x, 0.0, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def add_outer(sums: tl.tensor, a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Returns sums + aᵀ b."""
    return finished(dot(a.T, b, sums, "ieee"))


@triton.jit
def add_row_pairs(sums: tl.tensor, terms: tl.tensor) -> tl.tensor:
    """`sums` has half the rows. In a matmul's result one thread holds rows r and r + 8, so nothing moves."""
    return sums + tl.sum(terms.reshape(terms.shape[0] // 16, 2, 8, terms.shape[1]), 1).reshape(sums.shape)


@triton.jit
def mirrored(a: tl.tensor, axis: tl.constexpr) -> tl.tensor:
    """`tl.flip` takes three shuffles for each value. A matmul with a mirrored identity is exact, and far cheaper."""
    size: tl.constexpr = a.shape[axis]
    ones = tl.where(tl.arange(0, size)[:, None] + tl.arange(0, size)[None, :] == size - 1, 1.0, 0.0)
    exchange, zeros = narrow(ones, a.dtype), tl.zeros(a.shape, tl.float32)
    return narrow(dot(a, exchange, zeros, "ieee") if axis == 1 else dot(exchange, a, zeros, "ieee"), a.dtype)


@triton.jit
def flip_vectors(a: tl.tensor) -> tl.tensor:
    """Reverses every eight columns. One thread holds those, so nothing moves."""
    rows: tl.constexpr = a.shape[0]
    columns: tl.constexpr = a.shape[1]
    a = a.reshape(rows, columns // 8, 2, 2, 2)
    for _ in tl.static_range(3):
        first, second = tl.split(a)
        a = tl.join(second, first).permute(0, 1, 4, 2, 3)
    return a.reshape(rows, columns)


@triton.jit
def sum_partials(
    pointers: tl.tensor, mask: tl.tensor, count: tl.constexpr, stride: tl.constexpr, at_once: tl.constexpr
) -> tl.tensor:
    """Adds `count` partial sums that lie `stride` apart. It loads `at_once` at a time, and always adds in one order."""
    index = tl.arange(0, at_once)[:, None, None]
    pointers, mask = pointers[None, :, :] + index * stride, mask[None, :, :]
    sums = tl.load(pointers, mask & (index < count), 0.0)
    for first in tl.range(at_once, count, at_once, loop_unroll_factor=4):
        sums += tl.load(pointers + first * stride, mask & (first + index < count), 0.0)
    return tl.sum(sums, 0)


@triton.jit
def below(z: tl.tensor, most: tl.tensor) -> tl.tensor:
    """Returns z − most. Where both are −∞, as in a masked stretch of scores, that is −∞ and not NaN."""
    return z - tl.maximum(most, -3.4e38)


@triton.jit
def exp_partials(
    sums: tl.tensor,
    maxima: tl.tensor,
    mask: tl.tensor,
    count: tl.constexpr,
    stride: tl.constexpr,
    at_once: tl.constexpr,
) -> tl.tensor:
    """Adds partial sums Σ exp(z − m), each with its own m, into one that is relative to the largest m."""
    top, index = max_partials(maxima, mask, count, stride, at_once), tl.arange(0, at_once)[:, None, None]
    total = tl.zeros((at_once, top.shape[0], top.shape[1]), tl.float32)
    for first in range(0, count, at_once):
        offsets, inside = (first + index) * stride, mask[None, :, :] & (first + index < count)
        most = tl.load(maxima[None, :, :] + offsets, inside, -float("inf"))
        total += tl.load(sums[None, :, :] + offsets, inside, 0.0) * tl.exp(most - top[None, :, :])
    return tl.sum(total, 0)


@triton.jit
def plus_by_tile(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Adds each column of `b` to its equal share of the columns of `a`."""
    return (a.reshape(a.shape[0], b.shape[1], a.shape[1] // b.shape[1]) + b[:, :, None]).reshape(a.shape)


@triton.jit
def max_partials(
    pointers: tl.tensor, mask: tl.tensor, count: tl.constexpr, stride: tl.constexpr, at_once: tl.constexpr
) -> tl.tensor:
    """Works like `sum_partials`. Past the end it reads the last tile again, which leaves the maximum as it is."""
    index = tl.arange(0, at_once)[:, None, None]
    pointers, mask = pointers[None, :, :], mask[None, :, :]
    most = tl.load(pointers + tl.minimum(index, count - 1) * stride, mask, 0.0)
    for first in range(at_once, count, at_once):
        most = tl.maximum(most, tl.load(pointers + tl.minimum(first + index, count - 1) * stride, mask, 0.0))
    return tl.max(most, 0)
