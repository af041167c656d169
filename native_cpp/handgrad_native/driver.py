"""Loads machine code onto the card and replays it as a CUDA graph, through the driver's API. It never allocates."""

import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from cuda.bindings import driver as cuda

from handgrad_native.words import Arguments, Word

__all__ = ["CudaError", "Graph", "Launch", "call", "cuda", "synchronize"]


class CudaError(Exception):
    """The driver returned an error."""


def call(function: Callable[..., tuple[Any, ...]], *args: Any) -> Any:
    status, *results = function(*args)
    if status:
        raise CudaError(f"{function.__name__} returned {status.name}")
    return results[0] if results else None


@functools.cache
def _primary_context() -> Any:
    """The first card's primary context, which PyTorch and JAX use too."""
    call(cuda.cuInit, 0)
    return call(cuda.cuDevicePrimaryCtxRetain, call(cuda.cuDeviceGet, 0))


@contextmanager
def _on_card() -> Iterator[None]:
    call(cuda.cuCtxPushCurrent, _primary_context())
    try:
        yield
    finally:
        cuda.cuCtxPopCurrent()


def synchronize() -> None:
    with _on_card():
        call(cuda.cuCtxSynchronize)


@dataclass(frozen=True)
class Launch:
    cubin: bytes
    kernel: str
    blocks: int
    threads: int
    shared_bytes: int
    words: Sequence[Word]  # one struct, or one parameter each: both start where their first word does


@functools.cache
def _module(cubin: bytes) -> Any:
    return call(cuda.cuModuleLoadData, cubin)


def _function(launch: Launch) -> Any:
    function = call(cuda.cuModuleGetFunction, _module(launch.cubin), launch.kernel.encode())
    if launch.shared_bytes > 48 * 1024:  # more than this has to be asked for
        limit = cuda.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        call(cuda.cuFuncSetAttribute, function, limit, launch.shared_bytes)
    return function


class _Node:
    def __init__(self, launch: Launch, graph: Any, after: list[Any]) -> None:
        self.arguments = Arguments(launch.words)
        self._pointers = self.arguments.address + 8 * np.arange(len(launch.words), dtype=np.uint64)
        self.params = params = cuda.CUDA_KERNEL_NODE_PARAMS()
        params.func = _function(launch)
        params.gridDimX, params.gridDimY, params.gridDimZ = launch.blocks, 1, 1
        params.blockDimX, params.blockDimY, params.blockDimZ = launch.threads, 1, 1
        params.sharedMemBytes = launch.shared_bytes
        params.kernelParams = self._pointers.ctypes.data
        self.handle = call(cuda.cuGraphAddKernelNode, graph, after, len(after), params)


class Graph:
    """Launches in order. New pointers are patched into the graph, so a new batch is never copied."""

    def __init__(self, launches: Sequence[Launch]) -> None:
        self._nodes: list[_Node] = []
        with _on_card():
            graph = call(cuda.cuGraphCreate, 0)
            weakref.finalize(self, cuda.cuGraphDestroy, graph).atexit = False
            for launch in launches:
                self._nodes.append(_Node(launch, graph, [node.handle for node in self._nodes[-1:]]))
            self._executable = call(cuda.cuGraphInstantiate, graph, 0)
            weakref.finalize(self, cuda.cuGraphExecDestroy, self._executable).atexit = False

    def bind(self, values: Sequence[int]) -> None:
        """Sets the slots for later runs. Runs that are already queued keep theirs."""
        with _on_card():
            for node in self._nodes:
                if node.arguments.fill(values):
                    call(cuda.cuGraphExecKernelNodeSetParams, self._executable, node.handle, node.params)

    def run(self, stream: int = 0) -> None:
        with _on_card():
            call(cuda.cuGraphLaunch, self._executable, stream)
