"""Runs our launches with cuBLAS's matmuls between them."""

import ctypes
import functools
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from handgrad_native.cache import BuildError
from handgrad_native.driver import CudaError, KernelNode, Launch, Replay, gpu_context, is_capturing, outside_capture
from handgrad_native.script import Script, python_script
from handgrad_native.words import Slot

# cudaDataType and cublasComputeType_t. Plain 32-bit computing never uses TF32.
_FLOAT = 0
_OPERANDS = {"fp32": _FLOAT, "tf32": _FLOAT, "fp16": 2, "bf16": 14}
_IN_FP32, _IN_TF32, _ANY_ALGORITHM = 68, 77, -1
_ONE, _ZERO = ctypes.c_float(1), ctypes.c_float(0)
_handle_lock = threading.Lock()  # the handle holds one caller's stream and workspace at a time


@functools.cache
def library() -> ctypes.CDLL:
    from cuda.pathfinder import load_nvidia_dynamic_lib

    try:
        cublas = ctypes.CDLL(load_nvidia_dynamic_lib("cublas").abs_path)
    except (RuntimeError, OSError):
        raise BuildError("cuBLAS was not found; install the CUDA toolkit, or run pip install nvidia-cublas") from None
    pointer, number = ctypes.c_void_p, ctypes.c_int
    matrix: list[Any] = [pointer, number, number]  # its address, type and pitch
    cublas.cublasGemmEx.argtypes = [pointer, *[number] * 5, pointer, *matrix, *matrix, pointer, *matrix, number, number]
    cublas.cublasSetStream_v2.argtypes = [pointer, pointer]
    cublas.cublasSetWorkspace_v2.argtypes = [pointer, pointer, ctypes.c_size_t]
    cublas.cublasGetStatusName.restype = ctypes.c_char_p
    return cublas


def _call(name: str, *args: object) -> None:
    if status := getattr(library(), name)(*args):
        raise CudaError(f"{name} returned {library().cublasGetStatusName(status).decode()}")


@functools.cache
def _handle() -> ctypes.c_void_p:
    handle = ctypes.c_void_p()
    _call("cublasCreate_v2", ctypes.byref(handle))
    return handle


@dataclass(frozen=True)
class CublasMatrix:
    start: Slot
    pitch: int  # the leading dimension: the stride between rows, or between columns if it is column-major
    is_column_major: bool = False


@dataclass(frozen=True)
class Matmul:
    """out = a b, where `out` is fp32 and row-major."""

    sizes: tuple[int, int, int]  # M, N, K
    a: CublasMatrix
    b: CublasMatrix
    out: CublasMatrix
    precision: str

    def start(self, values: Sequence[int]) -> None:
        """cuBLAS is column-major, so to it every matrix is transposed, and it is asked for outᵀ = bᵀ aᵀ."""
        (rows, columns, size_k), operand = self.sizes, _OPERANDS[self.precision]
        a, b, out = (
            (values[matrix.start.index] + matrix.start.offset, kind, matrix.pitch)
            for matrix, kind in ((self.a, operand), (self.b, operand), (self.out, _FLOAT))
        )
        shape = (self.b.is_column_major, self.a.is_column_major, columns, rows, size_k)
        how = (_IN_TF32 if self.precision == "tf32" else _IN_FP32, _ANY_ALGORITHM)
        _call("cublasGemmEx", _handle(), *shape, ctypes.byref(_ONE), *b, *a, ctypes.byref(_ZERO), *out, *how)


class Interleaved:
    """cuBLAS hides its kernels' arguments, so they cannot be patched. A graph serves only to repeat the same call."""

    def __init__(
        self, steps: Sequence[Launch | Matmul], workspace: Slot, workspace_bytes: int, value_count: int
    ) -> None:
        with outside_capture():
            _handle()
            self._steps = [step if isinstance(step, Matmul) else KernelNode(step) for step in steps]
        self._workspace, self._workspace_bytes = workspace, workspace_bytes
        self._value_count = value_count  # of a script's call
        self._replay: Replay | None = None

    def bind(self, values: Sequence[int]) -> None:
        self._values, self._has_run, self._replay = values, False, None

    def run(self, stream: int) -> None:
        with gpu_context():
            if self._has_run and not is_capturing(stream):
                self._replay = self._replay or Replay(self._start)
                self._replay.run(stream)
            else:
                self._start(stream)
        self._has_run = True

    def _start(self, stream: int) -> None:
        with _handle_lock:
            _call("cublasSetStream_v2", _handle(), stream)
            workspace = self._values[self._workspace.index] + self._workspace.offset
            _call("cublasSetWorkspace_v2", _handle(), workspace, self._workspace_bytes)
            for step in self._steps:
                step.start(self._values) if isinstance(step, Matmul) else step.start(self._values, stream)

    def script(self) -> Script:
        """It calls back into Python, since cuBLAS takes more arguments than a script's calls can."""

        def start(values: list[int], stream: int) -> None:
            self.bind(values)
            self.run(stream)

        return python_script(start, self._value_count, on_gpu=True)
