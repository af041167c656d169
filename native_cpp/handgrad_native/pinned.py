"""A matrix in pinned host memory, whose rows are copied to and from the GPU while kernels run."""

import ctypes
import math
import weakref
from typing import Any

import numpy as np

from handgrad_native.driver import call, cuda, gpu_context, outside_capture

_PROBED_BYTES = 2**26


class PinnedRows:
    """`array` is valid as long as this object. Any thread may send."""

    def __init__(self, shape: tuple[int, int], dtype: np.dtype[Any]) -> None:
        nbytes = math.prod(shape) * dtype.itemsize
        with gpu_context():
            self._address = int(call(cuda.cuMemHostAlloc, nbytes, 0))
            self._stream = call(cuda.cuStreamCreate, cuda.CUstream_flags.CU_STREAM_NON_BLOCKING)
            self._event = call(cuda.cuEventCreate, cuda.CUevent_flags.CU_EVENT_DISABLE_TIMING)
        weakref.finalize(self, _free, self._address, self._stream, self._event).atexit = False
        raw = np.ctypeslib.as_array((ctypes.c_byte * nbytes).from_address(self._address))
        self.array = raw.view(dtype).reshape(shape)

    def send(self, gpu_address: int, start: int, stop: int) -> None:
        """Starts copying those rows to the same rows of a matrix on the GPU."""
        offset, nbytes = start * self.array.strides[0], (stop - start) * self.array.strides[0]
        with gpu_context():
            call(cuda.cuMemcpyHtoDAsync, gpu_address + offset, self._address + offset, nbytes, self._stream)

    def fetch(self, gpu_address: int, stream: int) -> None:
        """Starts copying the whole matrix from the GPU, once the work that is now in `stream` has finished."""
        with gpu_context():
            call(cuda.cuEventRecord, self._event, stream)
            call(cuda.cuStreamWaitEvent, self._stream, self._event, 0)
            call(cuda.cuMemcpyDtoHAsync, self._address, gpu_address, self.array.nbytes, self._stream)

    def wait(self) -> None:
        with gpu_context():
            call(cuda.cuStreamSynchronize, self._stream)


def probe(wanted: int) -> int:
    """Pins memory piece by piece until it has `wanted` bytes or is refused, frees it all, and returns what it got."""
    addresses, total = [], 0
    with gpu_context():
        while total < wanted:
            status, address = cuda.cuMemHostAlloc(piece := min(_PROBED_BYTES, wanted - total), 0)
            if status:
                break
            addresses.append(address)
            total += piece
        for address in addresses:
            cuda.cuMemFreeHost(address)
    return total


def _free(address: int, stream: Any, event: Any) -> None:
    with outside_capture():
        cuda.cuStreamSynchronize(stream)
        cuda.cuStreamDestroy(stream)
        cuda.cuEventDestroy(event)
        cuda.cuMemFreeHost(address)
