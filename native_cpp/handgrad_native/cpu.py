"""Builds the C++ kernels for this CPU, and runs a list of them with no Python in between."""

import ctypes
import functools
import os
import shlex
import shutil
from collections.abc import Sequence

import numpy as np

from handgrad_native.cache import BuildError, build, run_tool
from handgrad_native.script import Script
from handgrad_native.words import Arguments, Word

_FLAGS = ["-std=c++17", "-O2", "-ffp-contract=fast", "-fno-math-errno", "-fPIC", "-shared", "-pthread"]
_REMEDY = "install g++ or clang++ (on Debian and Ubuntu: apt install g++), or set CXX to a C++17 compiler"


@functools.cache
def _for_this_cpu(compiler: tuple[str, ...]) -> tuple[list[str], str]:
    """The command, and the macros that it predefines: those name the compiler's version and the CPU's features."""
    for native in ("-march=native", "-mcpu=native"):
        try:
            macros = run_tool([*compiler, native, "-x", "c++", "-E", "-dM", os.devnull])
            return [*compiler, native, *_FLAGS], "\n".join(sorted(macros.splitlines()))
        except BuildError as error:
            failure = error
    raise BuildError(f"{failure}; {_REMEDY}")


def find_compiler() -> tuple[list[str], str]:
    compiler = shlex.split(os.environ.get("CXX", "")) or [c for c in ("g++", "clang++", "c++") if shutil.which(c)][:1]
    if not compiler:
        raise BuildError(f"no C++ compiler was found; {_REMEDY}")
    return _for_this_cpu(tuple(compiler))


def load(source: str) -> ctypes.CDLL:
    return ctypes.CDLL(str(build(*find_compiler(), source, (".cpp", ".so"))))


@functools.cache
def core() -> ctypes.CDLL:
    """The kernels that every network shares, and the thread pool."""
    library = load('#include "cpu/core.cpp"\n')
    library.start_pool.argtypes, library.start_pool.restype = [ctypes.c_int], ctypes.c_void_p
    library.run_calls.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64]
    return library


@functools.cache
def _pool(threads: int, process: int) -> int:
    """One pool a process, since a fork does not inherit threads."""
    return core().start_pool(threads)


class Program:
    """Kernels in order, each with the words of its argument struct."""

    def __init__(self, calls: Sequence[tuple[ctypes.CDLL, str, Sequence[Word]]], threads: int) -> None:
        self._threads = threads
        self._arguments = [Arguments(words) for _, _, words in calls]
        kernels = [ctypes.cast(library[name], ctypes.c_void_p).value for library, name, _ in calls]
        self._table = np.array([kernels, [arguments.address for arguments in self._arguments]], np.uintp).T.copy()
        self._table_address = self._table.ctypes.data

    def bind(self, values: Sequence[int]) -> None:
        for arguments in self._arguments:
            arguments.fill(values)

    def run(self, stream: int = 0) -> None:
        """Takes a stream as a CUDA graph does, and has no use for it."""
        core().run_calls(_pool(self._threads, os.getpid()), self._table_address, len(self._table))

    def script(self) -> Script:
        arguments = [_pool(self._threads, os.getpid()), self._table_address, len(self._table)]
        return Script(self._arguments, [(core().run_calls, arguments)], on_card=False, owner=self)
