"""Moves arrays between NumPy, JAX and PyTorch. A library is imported only when an array is wanted in it.

A result may share memory with its source, so nothing may write to it.
"""

import sys
from typing import Any, Literal

import numpy as np

from handgrad.errors import HandgradError
from handgrad.model import DTYPES

Kind = Literal["numpy", "jax", "torch"]
_TORCH_NAMES = {"fp64": "float64", "fp32": "float32", "fp16": "float16", "bf16": "bfloat16", "labels": "int64"}
_TORCH_NAMES |= {"i32": "int32", "i64": "int64"}


def kind_of(array: object) -> Kind | None:
    if isinstance(array, np.ndarray):
        return "numpy"
    if "torch" in sys.modules and isinstance(array, sys.modules["torch"].Tensor):
        return "torch"
    if "jax" in sys.modules and isinstance(array, sys.modules["jax"].Array):
        return "jax"
    return None


def holds_floats(array: Any) -> bool:
    return array.is_floating_point() if kind_of(array) == "torch" else "float" in array.dtype.name


def is_traced(array: Any) -> bool:
    return "jax" in sys.modules and isinstance(array, sys.modules["jax"].core.Tracer)


def awaits_gradient(array: Any) -> bool:
    """Whether PyTorch's autograd would record what is done with it."""
    return kind_of(array) == "torch" and array.requires_grad and sys.modules["torch"].is_grad_enabled()


def is_cuda_tensor(array: Any) -> bool:
    return kind_of(array) == "torch" and array.is_cuda


def is_being_captured(array: Any) -> bool:
    """Whether PyTorch's work on it is now recorded into a CUDA graph, so that its values cannot be read."""
    return is_cuda_tensor(array) and sys.modules["torch"].cuda.is_current_stream_capturing()


def on_gpu(array: Any) -> bool:
    if kind_of(array) == "jax":
        return next(iter(array.devices())).platform == "gpu"
    return is_cuda_tensor(array)


def torch_dtype(dtype: str) -> Any:
    import torch

    return getattr(torch, _TORCH_NAMES[dtype])


def numpy_dtype(dtype: str) -> np.dtype[Any]:
    return np.dtype(np.int32) if dtype == "labels" else DTYPES[dtype]


def to_numpy(array: Any, dtype: str | None = None) -> np.ndarray:
    """Returns it contiguous and aligned. `dtype` is a key of DTYPES, "labels", or None for the type that it has."""
    if kind_of(array) == "torch":
        narrow = array.is_floating_point() and array.dtype != torch_dtype("fp16") and array.element_size() < 4
        array = (array.float() if narrow else array).numpy(force=True)
    try:
        with np.errstate(over="raise"):
            return np.require(np.asarray(array), dtype and numpy_dtype(dtype), ["C", "A"])
    except FloatingPointError:
        raise HandgradError(
            f"a value of {np.nanmax(np.abs(array)):g} is too large for {dtype}; scale the data, or change the precision"
        ) from None


def to_torch(array: Any, device: Any, dtype: str) -> Any:
    """Returns it contiguous, and outside any autograd graph."""
    import torch

    if kind_of(array) == "jax" and on_gpu(array) and len(array.devices()) == 1:
        array = torch.from_dlpack(array)
    elif kind_of(array) != "torch":
        host = np.require(to_numpy(array, dtype), requirements="W")  # PyTorch warns of read-only memory
        host = host.ravel().reshape(host.shape)  # and refuses a negative stride, even on an axis of length 1
        array = (
            torch.from_numpy(host.view(np.int16)).view(torch.bfloat16) if dtype == "bf16" else torch.from_numpy(host)
        )
    return array.detach().to(device, torch_dtype(dtype)).contiguous()


def to_jax(array: Any, device: Any, dtype: str) -> Any:
    import jax

    with jax.enable_x64(True):  # or else float64 would become float32 in silence
        if on_gpu(array) and kind_of(array) == "torch" and device.platform == "gpu":
            array = jax.dlpack.from_dlpack(aligned_tensor(to_torch(array, array.device, dtype)))
        elif kind_of(array) != "jax":
            array = to_numpy(array, dtype)
        return jax.device_put(array, device).astype(numpy_dtype(dtype))


def aligned_tensor(tensor: Any) -> Any:
    """A view may start anywhere, and kernels load 16 bytes at a time."""
    return tensor.clone() if tensor.data_ptr() % 16 else tensor


def like(array: Any, model: Any, dtype: str) -> Any:
    """Returns `array` in the library of `model`, and on its device."""
    kind = kind_of(model)
    if kind == "torch":
        return to_torch(array, model.device, dtype)
    if kind == "jax":
        return to_jax(array, min(model.devices(), key=lambda device: device.id), dtype)
    return np.require(to_numpy(array, dtype), requirements="W")
