"""A program as data that C++ can run: steps that each patch words and call a C function. src/script.hpp reads it."""

import ctypes
import functools
import struct
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from handgrad_native.cache import BuildError
from handgrad_native.cxx import load
from handgrad_native.words import Arguments, Slot, Word

STREAM = Slot(2**31)  # past every other value
EAGER, CAPTURING = 1, 2  # whether the stream runs its work, or records it into a CUDA graph
_UNKNOWN_ERROR = 999  # as CUDA numbers it
_Function = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_uint64] * 4)


@dataclass(frozen=True)
class Step:
    function: Any  # of ctypes. It returns 0 or an error code
    words: Sequence[Word]  # its arguments, of which there are at most four
    reads: Sequence[Arguments] = ()  # what it reads through those
    modes: int = EAGER | CAPTURING
    is_lasting: bool = False  # whether its effect lasts, so that it is skipped while its words stay the same


def _address(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


class Script:
    for_gpu: Callable[[int], Any] | None = None  # loads the same kernels on another GPU, as a new executable

    def __init__(self, steps: Sequence[Step], on_gpu: bool, owner: object, is_capturing: Any = None) -> None:
        """`owner` keeps alive all that the words point to. `is_capturing` is the driver's cuStreamIsCapturing."""
        self._kept, self._is_capturing = (owner, steps), is_capturing
        self._calls = [Arguments([_address(step.function), *step.words, 0, 0, 0, 0][:5]) for step in steps]
        self._patches = [
            np.array([(*patch, 0) for words in (call, *step.reads) for patch in words.patches], np.uint64)
            for step, call in zip(steps, self._calls, strict=True)
        ]
        rows = [
            (patches.ctypes.data, len(patches), call.address, step.modes, step.is_lasting, False)
            for step, call, patches in zip(steps, self._calls, self._patches, strict=True)
        ]
        self._steps = np.array(rows, np.uint64)
        self._header = np.array([self._steps.ctypes.data, len(steps), on_gpu, _address(is_capturing)], np.uint64)
        self.address: int = self._header.ctypes.data

    def run(self, values: Sequence[int]) -> int:
        """Takes the call's values and then the stream, and returns 0 or an error code."""
        if runner := script_runner():
            return runner(self.address, struct.pack(f"{len(values)}Q", *values), len(values))
        return self._interpret(values)

    def _interpret(self, values: Sequence[int]) -> int:
        """Restates `run_script`, for a machine that has no C++ compiler."""
        capturing, query = ctypes.c_int(0), self._is_capturing
        if query and (status := query(ctypes.c_void_p(values[-1]), ctypes.byref(capturing))):
            return status
        for step, patches in zip(self._steps, self._patches, strict=True):
            _, _, call, modes, is_lasting, is_done = step.tolist()
            if not modes & (CAPTURING if capturing else EAGER):
                continue
            for place, (address, index, offset, last) in enumerate(patches.tolist()):
                word = values[min(index, len(values) - 1)] + offset
                ctypes.c_uint64.from_address(address).value = patches[place, 3] = word
                step[5] = is_done = is_done and word == last
            function, *arguments = (ctypes.c_uint64 * 5).from_address(call)
            if not is_done and (status := _Function(function)(*arguments)):
                return status
            step[5] = is_lasting
        return 0


def python_script(start: Callable[[list[int], int], None], count: int, on_gpu: bool) -> Script:
    """Calls `start` with the first `count` values and the stream. Its caller must not hold the GIL."""
    values = Arguments([Slot(index) for index in range(count)])
    words = (ctypes.c_uint64 * count).from_address(values.address)

    @_Function
    def call(stream: int, *_: int) -> int:
        try:
            start(list(words), stream)
        except BaseException:  # no exception can pass through C++
            traceback.print_exc()
            return _UNKNOWN_ERROR
        return 0

    return Script([Step(call, [STREAM], [values])], on_gpu, owner=None)


@functools.cache
def script_runner() -> Any:
    """Returns `run_script` of src/script.hpp, or None if there is no compiler for it."""
    try:
        runner = load('#include "script.hpp"\n', "-O1").run_script
    except BuildError:
        return None
    runner.argtypes = [ctypes.c_void_p, ctypes.c_char_p, ctypes.c_int]
    return runner
