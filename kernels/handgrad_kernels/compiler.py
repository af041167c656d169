"""Compiles kernels to machine code. No GPU has to be present."""

import functools
import re
import tempfile
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from handgrad_kernels.source import TritonKernel, import_kernel
from handgrad_native.cache import is_writable, run_tool

# Triton appends pointers to scratch memory to every kernel's parameters. Ours use none, so those stay null.
HIDDEN_PARAMETERS = 2
# For a larger stack, the driver takes more memory for every thread that the GPU can hold, outside any budget.
RESERVED_STACK = 1024
_MOST_WARPS = 16
# Gluon is experimental, and changes with each release. Its kernel has run on a GPU as these releases compile it.
HAS_GLUON = triton.__version__.split(".")[:2] in (["3", "6"], ["3", "7"], ["3", "8"], ["3", "9"])


@dataclass(frozen=True)
class Box:
    """This is what one TMA copy moves. Triton may cut a tile into several."""

    shape: tuple[int, ...]
    swizzle: int  # a CUtensorMapSwizzle


@dataclass(frozen=True)
class Binary:
    cubin: bytes
    threads: int
    shared_bytes: int
    boxes: tuple[Box, ...]  # one for each parameter that has a window


class _Source(ASTSource):
    """Parses in one thread at a time, since `ast.parse` is not thread-safe in some releases of Python 3.11 and 3.12."""

    _parsing = threading.RLock()

    def hash(self) -> str:
        with self._parsing:
            return super().hash()

    def make_ir(self, *args: Any, **options: Any) -> Any:
        with self._parsing:
            return super().make_ir(*args, **options)


def stack_bytes(cubin: bytes) -> int:
    """Returns the size of each thread's stack, which holds the registers that spill."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        usage = run_tool([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name])
    return max(map(int, re.findall(r"STACK:(\d+)", usage)), default=0)


@functools.cache
def _compile(kernel: TritonKernel, capability: int, folder: Path) -> Binary:
    """Now and then Triton's layouts give each thread a copy of much of a tile. More warps then divide it.

    A matmul's tiles are chosen for its warps, and their rules bound its registers.
    """
    warps, binary = kernel.warps, _compile_for(kernel.warps, kernel, capability, folder)
    while "matmul" not in kernel.name and warps < _MOST_WARPS and stack_bytes(binary.cubin) > RESERVED_STACK:
        warps *= 2
        binary = _compile_for(warps, kernel, capability, folder)
    return binary


def _source_of(kernel: TritonKernel, folder: Path) -> _Source:
    source: type = _Source
    layout = ""
    if kernel.in_gluon:
        from triton.experimental.gluon._runtime import GluonASTSource

        from handgrad_kernels.specialized_matmul import SHARED_LAYOUT

        source, layout = type("_GluonSource", (_Source, GluonASTSource), {}), f",{SHARED_LAYOUT.value!r}"
    signature = {
        p.name: f"tensordesc<{p.kind[1:]}{list(p.window.box)}{layout}>" if p.window else p.kind
        for p in kernel.parameters
    }
    matrices = [index for index, kind in enumerate(signature.values()) if kind.startswith(("*f", "*bf"))]
    aligned = {(index,): [["tt.divisibility", 16]] for index in matrices}
    return source(import_kernel(kernel, folder), signature, attrs=aligned)


def _compile_for(warps: int, kernel: TritonKernel, capability: int, folder: Path) -> Binary:
    compiled = triton.compile(
        _source_of(kernel, folder),
        target=GPUTarget("cuda", capability, 32),
        options={"num_warps": warps, "num_stages": 1, "enable_fp_fusion": kernel.uses_fma},
    )
    facts, ptx = compiled.metadata, compiled.asm["ptx"]
    boxes = tuple(Box(tuple(box["block_size"]), box["swizzle"]) for box in facts.tensordesc_meta or [])
    declared = ptx.partition(f".entry {kernel.name}(")[2].partition(")")[0].count(".param")
    hidden = declared - len(kernel.parameters) - 4 * len(boxes)  # a descriptor is followed by its shape and its strides
    if not 0 <= hidden <= HIDDEN_PARAMETERS or facts.global_scratch_size:
        raise RuntimeError(f"Triton {triton.__version__} passes arguments to kernels in a way that is not supported")
    return Binary(compiled.asm["cubin"], 32 * facts.num_warps, facts.shared, boxes)


def compile_kernels(kernels: Sequence[TritonKernel], capability: int, folder: Path) -> list[Binary]:
    """Compiles them in threads, since most of the time is spent outside Python. Pointers must be 16-byte aligned."""
    if not is_writable(Path(triton.knobs.cache.dir)):  # in the user's home, unless TRITON_CACHE_DIR is set
        triton.knobs.cache.dir = str(folder / "triton")
    for kernel in kernels:
        import_kernel(kernel, folder)
    with ThreadPoolExecutor() as pool:
        return list(pool.map(lambda kernel: _compile(kernel, capability, folder), kernels))
