"""Loads machine code onto the GPU and replays it as a CUDA graph, through the driver's API. It never allocates."""

import ctypes
import functools
import struct
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
from cuda.bindings import driver as cuda

from handgrad_native.cache import BuildError
from handgrad_native.script import STREAM, Script, script_runner
from handgrad_native.words import Arguments, TensorMap, Word

__all__ = ["CudaError", "CudaGraph", "KernelNode", "Launch", "Replay", "call", "cuda", "gpu_context", "synchronize"]


class CudaError(Exception):
    """The driver returned an error."""


def call(function: Callable[..., tuple[Any, ...]], *args: Any) -> Any:
    returned = function(*args)
    if returned[0]:
        raise CudaError(f"{function.__name__} returned {returned[0].name}")
    return returned[1] if len(returned) > 1 else None


@functools.cache
def _primary_context() -> Any:
    """The first GPU's primary context, which PyTorch and JAX use too."""
    call(cuda.cuInit, 0)
    return call(cuda.cuDevicePrimaryCtxRetain, call(cuda.cuDeviceGet, 0))


@functools.cache
def _primary_handle() -> int:
    return int(_primary_context())


@contextmanager
def _switched() -> Iterator[None]:
    call(cuda.cuCtxPushCurrent, _primary_context())
    try:
        yield
    finally:
        cuda.cuCtxPopCurrent()


_ALREADY_THERE = nullcontext()


def gpu_context() -> AbstractContextManager[None]:
    """Switches context only if it must, since that costs as much as a small step."""
    return _ALREADY_THERE if _primary_handle() == int(cuda.cuCtxGetCurrent()[1]) else _switched()


def synchronize() -> None:
    with gpu_context():
        call(cuda.cuCtxSynchronize)


@dataclass(frozen=True)
class Launch:
    cubin: bytes
    kernel: str
    blocks: int
    threads: int
    shared_bytes: int
    words: Sequence[Word | TensorMap]  # one parameter each, but the last may be a struct of all that remain
    overlaps: bool = False  # programmatic dependent launch: it may start before the previous kernel has ended


@functools.cache
def _module(cubin: bytes) -> Any:
    return call(cuda.cuModuleLoadData, cubin)


def _function(launch: Launch) -> Any:
    function = call(cuda.cuModuleGetFunction, _module(launch.cubin), launch.kernel.encode())
    if launch.shared_bytes > 48 * 1024:  # more than this has to be asked for
        limit = cuda.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        call(cuda.cuFuncSetAttribute, function, limit, launch.shared_bytes)
    return function


class _EncodedMap:
    """A tensor map at an address that stays fixed. TMA only moves bits, so any 16-bit type will do."""

    def __init__(self, word: TensorMap) -> None:
        self.word, self._start = word, 0
        self._room = np.zeros(192, np.uint8)
        self.address: int = (self._room.ctypes.data + 63) // 64 * 64
        self._map = cuda.CUtensorMap(self.address)

    def fill(self, values: Sequence[int]) -> bool:
        word = self.word
        last, self._start = self._start, values[word.start.index] + word.start.offset
        if not last:
            encoded = call(
                cuda.cuTensorMapEncodeTiled,
                cuda.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16,
                2,
                self._start,
                [cuda.cuuint64_t(size) for size in word.shape[::-1]],
                [cuda.cuuint64_t(2 * word.pitch)],
                [cuda.cuuint32_t(size) for size in word.box[::-1]],
                [cuda.cuuint32_t(1)] * 2,
                cuda.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
                cuda.CUtensorMapSwizzle(word.swizzle),
                cuda.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                cuda.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            )
            ctypes.memmove(self.address, encoded.getPtr(), 128)
        elif last != self._start:
            call(cuda.cuTensorMapReplaceAddress, self._map, self._start)
        return last != self._start


class KernelNode:
    """A launch, with its arguments at addresses that stay fixed."""

    def __init__(self, launch: Launch) -> None:
        arguments = Arguments([0 if isinstance(word, TensorMap) else word for word in launch.words])
        maps = {place: _EncodedMap(word) for place, word in enumerate(launch.words) if isinstance(word, TensorMap)}
        self.arguments, self.maps = arguments, list(maps.values())
        self._pointers = arguments.address + 8 * np.arange(len(launch.words), dtype=np.uint64)
        for place, tensor_map in maps.items():
            self._pointers[place] = tensor_map.address
        self.params = params = cuda.CUDA_KERNEL_NODE_PARAMS()
        params.func = _function(launch)
        params.gridDimX, params.gridDimY, params.gridDimZ = launch.blocks, 1, 1
        params.blockDimX, params.blockDimY, params.blockDimZ = launch.threads, 1, 1
        params.sharedMemBytes = launch.shared_bytes
        params.kernelParams = self._pointers.ctypes.data

    def fill(self, values: Sequence[int]) -> bool:
        changed = self.arguments.fill(values)
        for tensor_map in self.maps:
            changed |= tensor_map.fill(values)
        return changed

    def start(self, stream: int) -> None:
        params = self.params
        sizes = (params.gridDimX, 1, 1, params.blockDimX, 1, 1, params.sharedMemBytes)
        call(cuda.cuLaunchKernel, params.func, *sizes, stream, self._pointers.ctypes.data, 0)


class Replay:
    """A CUDA graph of what `start(stream)` launches, made by stream capture."""

    def __init__(self, start: Callable[[int], None]) -> None:
        stream = call(cuda.cuStreamCreate, cuda.CUstream_flags.CU_STREAM_NON_BLOCKING)
        weakref.finalize(self, cuda.cuStreamDestroy, stream).atexit = False
        call(cuda.cuStreamBeginCapture, stream, cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
        try:
            start(int(stream))
        finally:
            graph = call(cuda.cuStreamEndCapture, stream)
        self._executable = _instantiated(graph, self)

    def run(self, stream: int) -> None:
        call(cuda.cuGraphLaunch, self._executable, stream)


def _instantiated(graph: Any, owner: object) -> Any:
    """Returns the executable graph. It and `graph` last as long as `owner`."""
    weakref.finalize(owner, cuda.cuGraphDestroy, graph).atexit = False
    executable = call(cuda.cuGraphInstantiate, graph, 0)
    weakref.finalize(owner, cuda.cuGraphExecDestroy, executable).atexit = False
    return executable


def _order(graph: Any, before: Any, after: Any, overlaps: bool) -> None:
    edge = cuda.CUgraphEdgeData()
    edge.from_port = edge.type = int(overlaps)  # 1 is "programmatic" in both
    add = getattr(cuda, "cuGraphAddDependencies_v2", cuda.cuGraphAddDependencies)  # CUDA 13 dropped the suffix
    call(add, graph, [before], [after], [edge], 1)


class CudaGraph:
    """A chain of launches. New pointers are patched into the graph, so a new batch is never copied."""

    def __init__(self, launches: Sequence[Launch]) -> None:
        with gpu_context():
            graph = call(cuda.cuGraphCreate, 0)
            self._nodes = [KernelNode(launch) for launch in launches]
            self._handles = [call(cuda.cuGraphAddKernelNode, graph, [], 0, node.params) for node in self._nodes]
            for before, after, launch in zip(self._handles, self._handles[1:], launches[1:], strict=False):
                _order(graph, before, after, launch.overlaps)
            self._executable = _instantiated(graph, self)

    def bind(self, values: Sequence[int]) -> None:
        """Sets the slots for later runs. Runs that are already queued keep theirs."""
        with gpu_context():
            for node, handle in zip(self._nodes, self._handles, strict=True):
                if node.fill(values):
                    call(cuda.cuGraphExecKernelNodeSetParams, self._executable, handle, node.params)

    def run(self, stream: int = 0) -> None:
        with gpu_context():
            call(cuda.cuGraphLaunch, self._executable, stream)

    def starter(self) -> Callable[..., None] | None:
        """`start(*values, stream)` binds and runs in half the time, from C++. None if there is no compiler for that.

        After this, `bind` no longer knows what the graph holds.
        """
        try:
            runner = script_runner()
        except BuildError:
            return None
        script = self.script()

        def start(*values: int) -> None:
            with gpu_context():
                if status := runner(script.address, struct.pack(f"{len(values)}Q", *values), len(values)):
                    raise CudaError(f"a launch returned {cuda.CUresult(status).name}")

        return start

    def script(self) -> Script:
        for tensor_map in (tensor_map for node in self._nodes for tensor_map in node.maps):
            with gpu_context():  # a map must describe something before its address can be replaced
                tensor_map.fill([4096] * (tensor_map.word.start.index + 1))
        driver, executable = ctypes.CDLL("libcuda.so.1"), int(self._executable)
        calls: list[tuple[Any, Sequence[Word]]] = []
        for node, handle in zip(self._nodes, self._handles, strict=True):
            calls += [(driver.cuTensorMapReplaceAddress, [m.address, m.word.start]) for m in node.maps]
            calls += [(driver.cuGraphExecKernelNodeSetParams_v2, [executable, int(handle), node.params.getPtr()])]
        calls += [(driver.cuGraphLaunch, [executable, STREAM])]
        return Script([node.arguments for node in self._nodes], calls, on_gpu=True, owner=self)
