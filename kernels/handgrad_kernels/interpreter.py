"""Runs kernels in Triton's interpreter.

Triton decides between compiling and interpreting when it is imported, so this needs a process of its own, started
with TRITON_INTERPRET=1.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from handgrad_kernels.source import Parameter, TritonKernel, import_kernel

ENVIRONMENT = {"TRITON_INTERPRET": "1"}


def interpret(
    launches: Sequence[tuple[TritonKernel, Sequence[tuple[int, int]]]], values: list[np.ndarray | int], folder: Path
) -> list[np.ndarray | int]:
    """Runs the launches, and returns `values` as they left them.

    An argument (index, offset) stands for `values[index]`: a key, or an array and a number of bytes into it.
    """
    import triton.language as tl
    from triton.runtime.interpreter import TensorHandle, interpreter_semantic

    def argument(parameter: Parameter, index: int, offset: int) -> Any:
        value, dtype = values[index], tl.str_to_ty(parameter.kind, None)
        word = value if isinstance(value, int) else value.ctypes.data + offset
        tensor = tl.tensor(TensorHandle(np.array([word], np.uint64), dtype), dtype)
        if window := parameter.window:
            return interpreter_semantic.make_tensor_descriptor(tensor, window.shape, (window.pitch, 1), window.box)
        return tensor

    with np.errstate(all="ignore"):  # lanes past a matrix's edge compute on garbage, and are masked afterwards
        for kernel, slots in launches:
            arguments = [argument(p, *slot) for p, slot in zip(kernel.parameters, slots, strict=True)]
            import_kernel(kernel, folder)[(kernel.ctas,)](*arguments)
    return values
