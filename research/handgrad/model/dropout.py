"""Dropout masks: a function of (seed, site, row, column), the same on every back end.

    key(j)     = mix(mix(seed_low + 0x9E3779B9 (2 site + j + 1)) xor seed_high)       j = 0 for rows, 1 for columns
    hash(r, c) = (mix(key(0) + r) or 1) (mix(key(1) + c) or 1)                        all modulo 2³²
    keep(r, c) = hash(r, c) ≥ round(rate 2³²)

A tile mixes once a row and once a column, so an element costs one multiplication. The Triton, C++ and CUDA kernels
restate `mix` and `keep`. Stored runs depend on these bits: never change them.
"""

from typing import Any

import numpy as np

_WORD = 0xFFFFFFFF


def mix(word: Any, constant: Any = int) -> Any:
    """Chris Wellons's `lowbias32` permutation, on a Python int or an array."""
    word = ((word ^ (word >> 16)) * constant(0x7FEB352D)) & constant(_WORD)
    word = ((word ^ (word >> 15)) * constant(0x846CA68B)) & constant(_WORD)
    return word ^ (word >> 16)


def site_keys(seed: int, sites: int) -> list[tuple[int, int]]:
    """Returns the (row key, column key) of each site. `seed` may come from `from_row`."""
    keys = keys_of_halves(seed & _WORD, seed >> 32 & _WORD, sites, int)
    return [((row_key + (seed >> 64)) & _WORD, column_key) for row_key, column_key in keys]


def key_array(seed: int, sites: int) -> np.ndarray:
    """Returns `site_keys` as uint32 [sites, 2]."""
    return np.array(site_keys(seed, sites), np.uint32).reshape(-1, 2)


def from_row(seed: int, first_row: int) -> int:
    """Returns the seed under which a piece of a batch gets the masks that its rows have in the whole batch."""
    return seed | first_row << 64


def site_words(seed: int, sites: int) -> list[int]:
    """Each site's keys as the kernels take them: the rows' in the low half of a word, and the columns' in the high."""
    return [row_key | column_key << 32 for row_key, column_key in site_keys(seed, sites)]


def keys_of_halves(low: Any, high: Any, sites: int, constant: Any) -> list[tuple[Any, Any]]:
    """Returns `site_keys` from the two halves of the seed, which may be arrays. `constant` is as in `keep`."""
    words = ((low + constant(0x9E3779B9 * (j + 1) & _WORD)) & constant(_WORD) for j in range(2 * sites))
    keys = [mix(mix(word, constant) ^ high, constant) for word in words]
    return list(zip(keys[0::2], keys[1::2], strict=True))


def threshold(rate: float) -> int:
    return min(round(rate * 2**32), _WORD)


def keep(rows: Any, columns: Any, keys: Any, rate: float, constant: Any) -> Any:
    """Returns one site's boolean mask, from vectors of row and column numbers and the site's pair of keys.

    `constant` makes a number of the arrays' type: `uint32`, or `int` for PyTorch, which computes in int64.
    """
    rows, columns = (
        mix((index + keys[axis]) & constant(_WORD), constant) | 1 for axis, index in enumerate((rows, columns))
    )
    return (rows[:, None] * columns[None, :]) & constant(_WORD) >= constant(threshold(rate))


def array_keep(xp: Any, keys: Any, shape: tuple[int, int], rate: float) -> Any:
    """Returns `keep` for a whole matrix, in NumPy or jax.numpy."""
    return keep(xp.arange(shape[0], dtype=xp.uint32), xp.arange(shape[1], dtype=xp.uint32), keys, rate, xp.uint32)
