"""Compiles kernels to machine code. No card has to be present."""

import functools
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from handgrad_kernels.source import Kernel, import_kernel

# Triton appends pointers to scratch memory to every kernel's parameters. Ours use none, so those stay null.
HIDDEN_PARAMETERS = 2


@dataclass(frozen=True)
class Binary:
    cubin: bytes
    ptx: str
    threads: int
    shared_bytes: int


class _Source(ASTSource):
    """Parses in one thread at a time, since `ast.parse` is not thread-safe in some releases of Python 3.11 and 3.12."""

    _parsing = threading.RLock()

    def hash(self) -> str:
        with self._parsing:
            return super().hash()

    def make_ir(self, *args: Any, **options: Any) -> Any:
        with self._parsing:
            return super().make_ir(*args, **options)


@functools.cache
def _compile(kernel: Kernel, capability: int, folder: Path) -> Binary:
    aligned = {
        (index,): [["tt.divisibility", 16]] for index, (_, kind) in enumerate(kernel.parameters) if kind.startswith("*")
    }
    compiled = triton.compile(
        _Source(import_kernel(kernel, folder), dict(kernel.parameters), attrs=aligned),
        target=GPUTarget("cuda", capability, 32),
        options={"num_warps": kernel.warps, "num_stages": kernel.stages, "enable_fp_fusion": True},
    )
    ptx = compiled.asm["ptx"]
    hidden = ptx.partition(f".entry {kernel.name}(")[2].partition(")")[0].count(".param") - len(kernel.parameters)
    if not 0 <= hidden <= HIDDEN_PARAMETERS or compiled.metadata.global_scratch_size:
        raise RuntimeError(f"Triton {triton.__version__} passes arguments to kernels in a way that is not supported")
    return Binary(compiled.asm["cubin"], ptx, 32 * compiled.metadata.num_warps, compiled.metadata.shared)


def compile_kernels(kernels: Sequence[Kernel], capability: int, folder: Path) -> list[Binary]:
    """Side by side, since most of the time is spent outside Python. Pointers must be aligned to 16 bytes."""
    for kernel in kernels:
        import_kernel(kernel, folder)
    with ThreadPoolExecutor() as pool:
        return list(pool.map(lambda kernel: _compile(kernel, capability, folder), kernels))
