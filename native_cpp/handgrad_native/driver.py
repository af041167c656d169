"""Loads machine code onto the GPU and replays it as a CUDA graph, through the driver's API. It never allocates.

A graph cannot be launched into a stream that is being captured. There the kernels are launched one by one, and so
they become nodes of the caller's own graph.
"""

import ctypes
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from cuda.bindings import driver as cuda

from handgrad_native.nvcc import driver_version
from handgrad_native.script import CAPTURING, EAGER, STREAM, Script, Step
from handgrad_native.words import Arguments, TensorMap, Word

__all__ = ["CudaError", "CudaGraph", "KernelNode", "Launch", "Replay", "call", "cuda", "gpu_context", "synchronize"]

# A CUlaunchAttribute: CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, and then its value in 64 bytes.
_OVERLAP = Arguments([6, 1, *[0] * 7])


class CudaError(Exception):
    """The driver returned an error."""


def call(function: Callable[..., tuple[Any, ...]], *args: Any) -> Any:
    returned = function(*args)
    if returned[0]:
        raise CudaError(f"{function.__name__} returned {returned[0].name}")
    return returned[1] if len(returned) > 1 else None


@functools.cache
def _primary_context(gpu: int) -> Any:
    """The context that PyTorch and JAX use too. `gpu` is CUDA's number for it."""
    call(cuda.cuInit, 0)
    return call(cuda.cuDevicePrimaryCtxRetain, call(cuda.cuDeviceGet, gpu))


@functools.cache
def _primary_handle(gpu: int) -> int:
    return int(_primary_context(gpu))


@contextmanager
def _switched(gpu: int) -> Iterator[None]:
    call(cuda.cuCtxPushCurrent, _primary_context(gpu))
    try:
        yield
    finally:
        cuda.cuCtxPopCurrent()


_ALREADY_THERE = nullcontext()


def gpu_context(gpu: int = 0) -> AbstractContextManager[None]:
    """Switches context only if it must, since that costs as much as a small step."""
    return _ALREADY_THERE if _primary_handle(gpu) == int(cuda.cuCtxGetCurrent()[1]) else _switched(gpu)


@contextmanager
def outside_capture(gpu: int = 0) -> Iterator[None]:
    """For calls that touch no stream. In CUDA's default mode, some of them would spoil a capture that is under way."""
    with gpu_context(gpu):
        mode = _exchanged_mode(int(cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))
        try:
            yield
        finally:
            _exchanged_mode(mode)


def _exchanged_mode(mode: int) -> int:
    """cuda-bindings takes this call's argument for an output only."""
    word = ctypes.c_int(mode)
    _check(_library().cuThreadExchangeStreamCaptureMode(ctypes.byref(word)))
    return word.value


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _check(status: int) -> None:
    if status:
        raise CudaError(f"a launch returned {cuda.CUresult(status).name}")


def is_capturing(stream: int) -> bool:
    with gpu_context():
        return bool(call(cuda.cuStreamIsCapturing, stream))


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
def _module(cubin: bytes, gpu: int) -> Any:
    """It is loaded into the current context, which must be that of `gpu`."""
    return call(cuda.cuModuleLoadData, cubin)


def _function(launch: Launch, gpu: int) -> Any:
    function = call(cuda.cuModuleGetFunction, _module(launch.cubin, gpu), launch.kernel.encode())
    if launch.shared_bytes > 48 * 1024:  # more than this has to be asked for
        limit = cuda.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        call(cuda.cuFuncSetAttribute, function, limit, launch.shared_bytes)
    return function


class _EncodedMap:
    """A tensor map at an address that stays fixed. TMA only moves bits, so any type of the right size will do."""

    def __init__(self, word: TensorMap) -> None:
        self._room = np.zeros(192, np.uint8)
        self.address: int = (self._room.ctypes.data + 63) // 64 * 64
        encoded = call(
            cuda.cuTensorMapEncodeTiled,
            getattr(cuda.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * word.itemsize}"),
            2,
            4096 + word.start.offset,  # a map must describe something before its address can be replaced
            [cuda.cuuint64_t(size) for size in word.shape[::-1]],
            [cuda.cuuint64_t(word.itemsize * word.pitch)],
            [cuda.cuuint32_t(size) for size in word.box[::-1]],
            [cuda.cuuint32_t(1)] * 2,
            cuda.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            cuda.CUtensorMapSwizzle(word.swizzle),
            cuda.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            cuda.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
        ctypes.memmove(self.address, encoded.getPtr(), 128)
        self.replacing = Step(_library().cuTensorMapReplaceAddress, [self.address, word.start], is_lasting=True)


class KernelNode:
    """A launch, with its arguments at addresses that stay fixed."""

    def __init__(self, launch: Launch, gpu: int = 0) -> None:
        self._launch = launch
        # A map's place holds its start. The kernel never reads that word, but it shows when the map has changed.
        self._arguments = Arguments([word.start if isinstance(word, TensorMap) else word for word in launch.words])
        self._maps = {at: _EncodedMap(word) for at, word in enumerate(launch.words) if isinstance(word, TensorMap)}
        self._pointers = self._arguments.address + 8 * np.arange(len(launch.words), dtype=np.uint64)
        for place, tensor_map in self._maps.items():
            self._pointers[place] = tensor_map.address
        self.params = params = cuda.CUDA_KERNEL_NODE_PARAMS()
        params.func = _function(launch, gpu)
        params.gridDimX, params.gridDimY, params.gridDimZ = launch.blocks, 1, 1
        params.blockDimX, params.blockDimY, params.blockDimZ = launch.threads, 1, 1
        params.sharedMemBytes = launch.shared_bytes
        params.kernelParams = self._pointers.ctypes.data

    def mapping(self) -> list[Step]:
        """Returns the steps that point its tensor maps at a call's arrays."""
        return [tensor_map.replacing for tensor_map in self._maps.values()]

    def patching(self, executable: Any, handle: Any) -> Step:
        words = [int(executable), int(handle), self.params.getPtr()]
        return Step(_library().cuGraphExecKernelNodeSetParams_v2, words, [self._arguments], EAGER, is_lasting=True)

    def launching(self, modes: int, may_overlap: bool) -> Step:
        launch, one = self._launch, 1 << 32
        sizes = [launch.blocks + one, 1 + launch.threads * one, 1 + one, launch.shared_bytes]
        attributes = int(may_overlap and _overlaps(launch))
        config = Arguments([*sizes, STREAM, _OVERLAP.address, attributes])  # a CUlaunchConfig
        words = [config.address, int(self.params.func), self._pointers.ctypes.data]
        return Step(_library().cuLaunchKernelEx, words, [self._arguments, config], modes)

    @functools.cached_property
    def _alone(self) -> Script:
        return Script([*self.mapping(), self.launching(EAGER, may_overlap=False)], on_gpu=True, owner=None)

    def start(self, values: Sequence[int], stream: int) -> None:
        _check(self._alone.run((*values, stream)))


class Replay:
    """A CUDA graph of what `start(stream)` launches, made by stream capture."""

    def __init__(self, start: Callable[[int], None]) -> None:
        stream = call(cuda.cuStreamCreate, cuda.CUstream_flags.CU_STREAM_NON_BLOCKING)
        _release_with(self, cuda.cuStreamDestroy, stream)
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
    _release_with(owner, cuda.cuGraphDestroy, graph)
    executable = call(cuda.cuGraphInstantiate, graph, 0)
    _release_with(owner, cuda.cuGraphExecDestroy, executable)
    return executable


def _release_with(owner: object, release: Callable[[Any], object], handle: Any) -> None:
    """The garbage collector may run during a capture, or in a forked child, where CUDA refuses every call."""

    def released() -> None:
        with suppress(CudaError), outside_capture():
            release(handle)

    weakref.finalize(owner, released).atexit = False


def _overlaps(launch: Launch) -> bool:
    """A graph can hold that only from CUDA 12.3, which came with driver 545."""
    return launch.overlaps and driver_version() >= 12030


def _add_node(graph: Any, node: KernelNode, before: Any, overlaps: bool) -> Any:
    """Returns the handle of a new node that follows `before`, which may be None."""
    if before is None or not overlaps:
        waits_for = [] if before is None else [before]
        return call(cuda.cuGraphAddKernelNode, graph, waits_for, len(waits_for), node.params)
    handle, edge = call(cuda.cuGraphAddKernelNode, graph, [], 0, node.params), cuda.CUgraphEdgeData()
    edge.from_port = edge.type = 1  # "programmatic" in both
    add = getattr(cuda, "cuGraphAddDependencies_v2", cuda.cuGraphAddDependencies)  # CUDA 13 dropped the suffix
    call(add, graph, [before], [handle], [edge], 1)
    return handle


class CudaGraph:
    """A chain of launches. New pointers are patched into the graph, so a new batch is never copied.

    A node whose words have not changed since the last run is left alone.
    """

    def __init__(self, launches: Sequence[Launch], gpu: int = 0) -> None:
        self._gpu = gpu
        with outside_capture(gpu):
            graph = call(cuda.cuGraphCreate, 0)
            nodes = [KernelNode(launch, gpu) for launch in launches]
            handles: list[Any] = []
            for node, launch in zip(nodes, launches, strict=True):
                handles.append(_add_node(graph, node, handles[-1] if handles else None, _overlaps(launch)))
            executable = _instantiated(graph, owner := _Owner(nodes))
        steps: list[Step] = []
        for node, handle in zip(nodes, handles, strict=True):
            # What precedes the first kernel in the caller's graph may not be a kernel.
            steps += [*node.mapping(), node.patching(executable, handle), node.launching(CAPTURING, bool(steps))]
        steps.append(Step(_library().cuGraphLaunch, [int(executable), STREAM], modes=EAGER))
        self._script = Script(steps, on_gpu=True, owner=owner, is_capturing=_library().cuStreamIsCapturing)
        self._script.for_gpu = functools.partial(CudaGraph, launches)

    def bind(self, values: Sequence[int]) -> None:
        """Sets the slots for later runs. Runs that are already queued keep theirs."""
        self._values = values

    def run(self, stream: int = 0) -> None:
        with gpu_context(self._gpu):
            _check(self._script.run((*self._values, stream)))

    def script(self) -> Script:
        return self._script


@dataclass(eq=False)
class _Owner:
    """A graph lasts as long as this, which its script holds."""

    nodes: Sequence[KernelNode]
