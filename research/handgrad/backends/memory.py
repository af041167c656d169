"""Where a compiled back end's memory comes from. Kernels never allocate: they get pointers and a stream.

On the GPU, the allocator is that of the library whose arrays came in.
"""

import functools
import importlib.util
from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from handgrad.backends import arrays
from handgrad.errors import BackendUnavailableError
from handgrad.system.hardware.builds import ASK_DOCTOR
from handgrad.system.hardware.host import require_memory


class Memory(ABC):
    @abstractmethod
    def convert(self, array: Any, dtype: str) -> Any:
        """Contiguous, and aligned as the kernels need."""

    @abstractmethod
    def empty(self, floats: int) -> Any:
        """A float32 vector."""

    @abstractmethod
    def address(self, array: Any) -> int: ...

    def stream(self) -> int:
        return 0

    @abstractmethod
    def hand_over(self) -> None:
        """Makes what the kernels write safe for the library to read, and their inputs safe to free."""

    @abstractmethod
    def wait(self) -> None:
        """Returns when the kernels have finished."""


class HostMemory(Memory):
    def convert(self, array: Any, dtype: str) -> np.ndarray:
        return arrays.to_numpy(array, dtype)

    def empty(self, floats: int) -> np.ndarray:
        """Aligned to a cache line, which NumPy does not promise."""
        require_memory(4 * floats, "the step")
        roomy = np.empty(floats + 16, np.float32)
        return roomy[-roomy.ctypes.data % 64 // 4 :][:floats]

    def address(self, array: np.ndarray) -> int:
        return array.ctypes.data

    def hand_over(self) -> None:
        """Kernels on the host have finished when they return."""

    wait = hand_over


class _GpuMemory(Memory):
    def wait(self) -> None:
        from handgrad_native.driver import synchronize

        synchronize()


class TorchMemory(_GpuMemory):
    def __init__(self) -> None:
        import torch

        self._torch, self._device = torch, torch.device("cuda:0")

    def convert(self, array: Any, dtype: str) -> Any:
        return arrays.aligned_tensor(arrays.to_torch(array, self._device, dtype))

    def empty(self, floats: int) -> Any:
        return self._torch.empty(floats, dtype=self._torch.float32, device=self._device)

    def address(self, array: Any) -> int:
        return array.data_ptr()

    def stream(self) -> int:
        return self._torch.cuda.current_stream(self._device).cuda_stream

    def hand_over(self) -> None:
        """The kernels run on PyTorch's own stream, which orders all that follows."""


class JaxMemory(_GpuMemory):
    """XLA does not show its stream outside a jitted function, so the two sides wait for each other."""

    def __init__(self) -> None:
        from handgrad.backends.jax_common import gpu_device

        self._device = gpu_device()

    def convert(self, array: Any, dtype: str) -> Any:
        return arrays.to_jax(array, self._device, dtype)

    def empty(self, floats: int) -> Any:
        import jax.numpy as jnp

        return jnp.zeros(max(floats, 1), jnp.float32, device=self._device)

    def address(self, array: Any) -> int:
        return array.block_until_ready().unsafe_buffer_pointer()

    def hand_over(self) -> None:
        self.wait()


HOST = HostMemory()
_torch_memory, _jax_memory = functools.cache(TorchMemory), functools.cache(JaxMemory)


def gpu_memory(x: Any) -> Memory:
    """That of `x` if it is on the GPU. Otherwise PyTorch's, which takes only what it needs, or else JAX's."""
    if arrays.on_gpu(x):
        return _torch_memory() if arrays.kind_of(x) == "torch" else _jax_memory()
    return _default_gpu_memory()


@functools.cache
def _default_gpu_memory() -> Memory:
    if importlib.util.find_spec("torch") and importlib.import_module("torch").cuda.is_available():
        return _torch_memory()
    try:
        return _jax_memory()
    except (ImportError, BackendUnavailableError):
        raise BackendUnavailableError(
            f"neither PyTorch nor JAX sees the GPU, and one of them must hold its memory; {ASK_DOCTOR}"
        ) from None
