"""Device functions. Values are fp32 tiles of rank 2, in which an axis of length 1 broadcasts."""

import triton
import triton.language as tl

# The interpreter holds bf16 as integers: it would multiply the bits, and it truncates where a card rounds.
_INTERPRETED = tl.constexpr(bool(triton.knobs.runtime.interpret))


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    return 1.0 / (1.0 + tl.exp(-x))


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    square = x * x  # near 0 the closed form cancels, so the Taylor series takes over
    series = x + x * square * (-1 / 3 + square * (2 / 15 - square * (17 / 315)))
    return tl.where(square < 0.04, series, 1.0 - 2.0 / (1.0 + tl.exp(x + x)))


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
def sum_parts(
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
def max_parts(
    pointers: tl.tensor, mask: tl.tensor, parts: tl.constexpr, step: tl.constexpr, at_once: tl.constexpr
) -> tl.tensor:
    """Like `sum_parts`. A part past the last is read as the last again, which leaves the maximum as it is."""
    part = tl.arange(0, at_once)[:, None, None]
    pointers, mask = pointers[None, :, :], mask[None, :, :]
    most = tl.load(pointers + tl.minimum(part, parts - 1) * step, mask, 0.0)
    for first in range(at_once, parts, at_once):
        most = tl.maximum(most, tl.load(pointers + tl.minimum(first + part, parts - 1) * step, mask, 0.0))
    return tl.max(most, 0)
