"""Where a compiled back end's memory comes from. Kernels never allocate: they get pointers and a stream.

On the GPU, the allocator is that of the library whose arrays came in.
"""

import functools
import importlib.util
from typing import Any

import numpy as np

from handgrad.backends import arrays
from handgrad.errors import BackendUnavailableError
from handgrad.system.hardware.builds import ASK_DOCTOR
from handgrad.system.hardware.host import require_memory


class Memory:
    """The host's memory, where kernels have finished when they return. The subclasses are the GPU's."""

    def convert(self, array: Any, dtype: str) -> Any:
        """Returns the array here, contiguous and aligned as the kernels need."""
        return arrays.to_numpy(array, dtype)

    def empty(self, floats: int) -> Any:
        """Returns a float32 vector that is aligned to a cache line, which NumPy does not promise."""
        require_memory(4 * floats, "the step")
        roomy = np.empty(floats + 16, np.float32)
        return roomy[-roomy.ctypes.data % 64 // 4 :][:floats]

    def address(self, array: Any) -> int:
        return array.ctypes.data

    def stream(self) -> int:
        return 0

    def hand_over(self) -> None:
        """Makes what the kernels write safe for the library to read, and their inputs safe to free."""

    def wait(self) -> None:
        """Returns when the kernels have finished."""


class _GpuMemory(Memory):
    def wait(self) -> None:
        from handgrad_native.driver import synchronize

        synchronize()


class TorchMemory(_GpuMemory):
    """The kernels run on PyTorch's own stream, which orders all that follows, so nothing needs handing over."""

    def __init__(self, gpu: int = 0) -> None:
        import torch

        self._torch, self._device = torch, torch.device("cuda", gpu)

    def convert(self, array: Any, dtype: str) -> Any:
        return arrays.aligned_tensor(arrays.to_torch(array, self._device, dtype))

    def empty(self, floats: int) -> Any:
        return self._torch.empty(floats, dtype=self._torch.float32, device=self._device)

    def address(self, array: Any) -> int:
        return array.data_ptr()

    def stream(self) -> int:
        return self._torch._C._cuda_getCurrentRawStream(0)  # the public call takes 30 times as long


class JaxMemory(_GpuMemory):
    """XLA does not show its stream outside a jitted function, so the two sides wait for each other."""

    def __init__(self) -> None:
        from handgrad.backends.jax import gpu_device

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


HOST = Memory()
_torch_memory, _jax_memory = functools.cache(TorchMemory), functools.cache(JaxMemory)


def gpu_memory(x: Any) -> Memory:
    """Returns that of `x` if it is on the GPU. Otherwise PyTorch's is preferred, as it takes only what it needs."""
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
