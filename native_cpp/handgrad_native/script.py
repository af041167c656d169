"""A program as data that C++ can run: words to patch, then C functions to call. src/script.hpp reads it."""

import ctypes
import functools
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from handgrad_native.cxx import load
from handgrad_native.words import Arguments, Slot, Word

STREAM = Slot(2**31)  # past every other value
_UNKNOWN_ERROR = 999  # as CUDA numbers it


class Script:
    def __init__(
        self, kernels: Sequence[Arguments], calls: Sequence[tuple[Any, Sequence[Word]]], on_gpu: bool, owner: object
    ) -> None:
        """Each call is a ctypes function and up to three words. `owner` keeps alive all that they point to."""
        words: list[Word] = []
        for function, arguments in calls:
            words += [ctypes.cast(function, ctypes.c_void_p).value or 0, *arguments, *[0] * (3 - len(arguments))]
        self._owner, self._calls = owner, Arguments(words)
        self._patches = np.array([row for arguments in (*kernels, self._calls) for row in arguments.patches], np.uint64)
        header = [self._patches.ctypes.data, len(self._patches), self._calls.address, len(calls), on_gpu]
        self._header = np.array(header, np.uint64)
        self.address: int = self._header.ctypes.data


def python_script(start: Callable[[list[int], int], None], count: int, on_gpu: bool) -> Script:
    """Calls `start` with the first `count` values and the stream. Its caller must not hold the GIL."""
    values = Arguments([Slot(index) for index in range(count)])
    words = (ctypes.c_uint64 * count).from_address(values.address)

    @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_uint64, ctypes.c_uint64, ctypes.c_uint64)
    def call(stream: int, *_: int) -> int:
        try:
            start(list(words), stream)
        except BaseException:  # no exception can pass through C++
            traceback.print_exc()
            return _UNKNOWN_ERROR
        return 0

    return Script([values], [(call, [STREAM])], on_gpu, owner=(values, call))


@functools.cache
def script_runner() -> Any:
    """Returns `run_script(script's address, values and stream packed as bytes, number of those words)`."""
    runner = load('#include "script.hpp"\n', "-O1").run_script
    runner.argtypes = [ctypes.c_void_p, ctypes.c_char_p, ctypes.c_int]
    return runner
