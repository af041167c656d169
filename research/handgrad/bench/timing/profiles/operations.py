"""A profile: the operations of one call, with their times."""

import re
import statistics
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

_MATMUL = re.compile(r"gemm|gemv|matmul|nvjet|xmma|cutlass|triton_tem_", re.IGNORECASE)
_COPY = re.compile(
    r"^(aten::|wrapped_|loop_|input_)?(memcpy|memset|copy|_to_copy|to$|clone|contiguous|convert|pad|transpose)",
    re.IGNORECASE,
)
_BESIDE_A_MATMUL = re.compile(r"memset|memcpy|splitKreduce|elementwise|epilogue::impl", re.IGNORECASE)
_ORDINARY_CORES = re.compile(r"sgemm|dgemm|simt|ffma|gemv", re.IGNORECASE)
_TENSOR_CORES = re.compile(r"nvjet|tensorop|[gwhx]mma|[shd](884|1688|16816)", re.IGNORECASE)
_FROM_TRITON_OR_WMMA = re.compile(r"^(gemm_fusion|triton_|(thin_)?matmul(_chain)?_kernel)")


class Matmul(NamedTuple):
    """[rows, size_k] @ [size_k, columns]. A transposed operand is column-major."""

    rows: int
    size_k: int
    columns: int
    left_is_transposed: bool = False
    right_is_transposed: bool = False

    def with_sizes(self, change: Callable[[int], int]) -> "Matmul":
        return self._replace(rows=change(self.rows), size_k=change(self.size_k), columns=change(self.columns))

    @property
    def left_shape(self) -> tuple[int, int]:
        """As it is stored."""
        return (self.size_k, self.rows) if self.left_is_transposed else (self.rows, self.size_k)

    @property
    def right_shape(self) -> tuple[int, int]:
        return (self.columns, self.size_k) if self.right_is_transposed else (self.size_k, self.columns)

    def __str__(self) -> str:
        left, right = shape_text(self.left_shape), shape_text(self.right_shape)
        return f"{left}{'ᵀ' * self.left_is_transposed} @ {right}{'ᵀ' * self.right_is_transposed}"


@dataclass(frozen=True)
class Operation:
    """Findings store these, so add fields, and never rename one."""

    name: str
    kind: str  # matmul, copy or other; or whole, for a call that no profiler looks into
    shape: str
    ms: float  # in one call, for all its launches together
    launches: float = 1
    matmul: Matmul | None = None
    kernel: str = ""  # on a GPU
    tensor_cores: bool | None = None  # for a matmul on a GPU, if its kernel's name tells


@dataclass(frozen=True)
class Profile:
    operations: list[Operation]
    peak_bytes: int | None  # beyond the inputs and the parameters
    ms: float = 0  # of a call with no profiler, just before

    @property
    def launches(self) -> int:
        return round(sum(operation.launches for operation in self.operations))


def shape_text(shape: Sequence[int]) -> str:
    return f"[{' × '.join(map(str, shape))}]" if len(shape) else ""


def uses_tensor_cores(kernel: str, precision: str) -> bool | None:
    """cuBLAS and CUTLASS name the instruction. tl.dot and WMMA use tensor cores in every type narrower than fp32."""
    if _ORDINARY_CORES.search(kernel) and "tensorop" not in kernel:
        return False
    if _TENSOR_CORES.search(kernel):
        return True
    return precision not in ("fp32", "fp64") if _FROM_TRITON_OR_WMMA.search(kernel) else None


def operation(
    name: str, ms: float, shape: Sequence[int] = (), matmul: Matmul | None = None, kernel: str = "", precision: str = ""
) -> Operation:
    """One launch. A library's matmul may also launch other kernels, such as a memset or the sum of split-K."""
    is_matmul = (matmul or _MATMUL.search(kernel)) and not _BESIDE_A_MATMUL.search(kernel)
    kind = "matmul" if is_matmul else "copy" if _COPY.search(name) or _COPY.search(kernel) else "other"
    cores = uses_tensor_cores(kernel, precision) if is_matmul else None
    text = str(matmul) if matmul else shape_text(shape)
    return Operation(name, kind, text, ms, 1, matmul if is_matmul else None, kernel, cores)


def per_call(launches: Iterable[Operation], calls: int) -> list[Operation]:
    """Adds up the like launches of each call, and takes the median over the calls. The longest operation is first."""
    groups: dict[Operation, list[Operation]] = {}
    for launch in launches:
        groups.setdefault(replace(launch, ms=0), []).append(launch)
    found = []
    for like in groups.values():
        size = max(1, len(like) // calls)
        sums = [sum(each.ms for each in like[start : start + size]) for start in range(0, len(like) - size + 1, size)]
        count = len(like) / calls
        found.append(replace(like[0], ms=statistics.median(sums) * count / size, launches=count))
    return sorted(found, key=lambda each: -each.ms)
