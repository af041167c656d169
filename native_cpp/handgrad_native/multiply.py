"""Our CPU matmul on NumPy arrays, and a textbook's, for tests, benchmarks and controls."""

import ctypes
import functools

import numpy as np

from handgrad_native import cxx


@functools.cache
def _multiplier(threads: int) -> tuple[ctypes.CDLL, int]:
    library = cxx.load('#include "cpu/multiply.cpp"\n')
    library.open_multiplier.restype = ctypes.c_void_p
    library.multiply.argtypes = [ctypes.c_void_p, ctypes.c_void_p]
    return library, library.open_multiplier(threads)


def multiply(a: np.ndarray, b: np.ndarray, out: np.ndarray, threads: int) -> None:
    """`out = a @ b` in float32. `a` and `b` have any strides, and `out` has contiguous rows or columns."""
    assert (len(a), b.shape[1]) == out.shape and a.shape[1] == len(b) and a.dtype == b.dtype == out.dtype == np.float32
    words = np.array([[m.ctypes.data, *m.shape, *(size // 4 for size in m.strides)] for m in (a, b, out)], np.int64)
    library, multiplier = _multiplier(threads)
    library.multiply(multiplier, words.ctypes.data)


def by_triple_loop(a: np.ndarray, b: np.ndarray, out: np.ndarray, swapped: bool) -> None:
    """`out = a @ b` for contiguous float32 arrays. With `swapped`, the innermost loop runs along the rows of `b`."""
    assert all(matrix.flags.c_contiguous and matrix.dtype == np.float32 for matrix in (a, b, out))
    loops = getattr(_multiplier(1)[0], "loops_ikj" if swapped else "loops_ijk")
    loops(*(ctypes.c_void_p(m.ctypes.data) for m in (a, b, out)), *map(ctypes.c_int64, (*a.shape, b.shape[1])))
