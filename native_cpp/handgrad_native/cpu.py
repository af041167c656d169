"""Runs a network's generated C++ on the CPU."""

import ctypes
import os
import weakref
from collections.abc import Callable, Sequence

from handgrad_native.cxx import load
from handgrad_native.script import Script, Step
from handgrad_native.words import Arguments, Word

MOST_SHARED_FLOATS = 3 * 2**16  # restates cpu/batch.hpp: up to this, the batch goes through in small blocks


def _release_with(owner: object, release: Callable[[int], object], handle: int) -> None:
    """Releases the handle with its owner, except in a forked child, which lacks the threads that it refers to."""
    process = os.getpid()
    weakref.finalize(owner, lambda: os.getpid() == process and release(handle)).atexit = False


class _Pool:
    def __init__(self, library: ctypes.CDLL, threads: int) -> None:
        self.handle: int = library.start_pool(threads)
        _release_with(self, library.stop_pool, self.handle)


# Models share their threads. A fork inherits none, and a thread keeps the affinity that it started with.
_pools: weakref.WeakValueDictionary[tuple[int, int, frozenset[int]], _Pool] = weakref.WeakValueDictionary()


class Model:
    """A network's compiled C++, with the memory that it works in. src/cpu/entry.hpp is the other side."""

    def __init__(self, source: str, threads: int) -> None:
        self.library = library = load(source)
        library.start_pool.restype = library.open_instance.restype = ctypes.c_void_p
        for function in (library.stop_pool, library.open_instance, library.close_instance):
            function.argtypes = [ctypes.c_void_p]
        library.run.argtypes = [ctypes.c_void_p, ctypes.c_void_p]
        self._threads, self._process, self._instance = threads, 0, 0

    def instance(self) -> int:
        if self._process != (process := os.getpid()):
            cores = frozenset(os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else ())
            kind = process, self._threads, cores
            self._pool = _pools[kind] = _pools.get(kind) or _Pool(self.library, self._threads)
            self._instance, self._process = self.library.open_instance(self._pool.handle), process
            _release_with(self, self.library.close_instance, self._instance)
        return self._instance


class CpuProgram:
    """One phase of a model at one size, as the words of a `Call`."""

    def __init__(self, model: Model, words: Sequence[Word]) -> None:
        self._model, self._arguments = model, Arguments(words)

    def bind(self, values: Sequence[int]) -> None:
        self._arguments.fill(values)

    def run(self, stream: int = 0) -> None:
        """The stream is ignored. It is there so that a CUDA graph and this have one interface."""
        if self._model.library.run(self._model.instance(), self._arguments.address):
            raise MemoryError("no memory is left for the step's intermediate values")

    def script(self) -> Script:
        step = Step(self._model.library.run, [self._model.instance(), self._arguments.address], [self._arguments])
        return Script([step], on_gpu=False, owner=self)
