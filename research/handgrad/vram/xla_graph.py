"""A program as XLA has it before fusion, cut down to what decides its memory. Transposes and reshapes are free."""

import math
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Literal, TypeVar

from handgrad_native.blocks import Limits, ceil_div

T = TypeVar("T")
Kind = Literal[
    "held",  # an argument of the program
    "loop",  # elementwise work, a slice, a pad or a join, which its readers may compute for themselves
    "stored",  # the same, when they may not
    "row_sum",
    "column_sum",
    "update",  # writes over a donated argument
    "call",  # cuBLAS, or anything else whose operands and result are all in memory
]

_PADDING = 8  # every side of a matmul of 16-bit matrices is padded to a multiple of this
_LONGEST_COLUMN = 4096  # a longer column is summed in two kernels, through about √rows parts
# With fewer elements than this in its two operands, a matmul is not given to cuBLAS.
_LEAST_FOR_MATRICES, _LEAST_FOR_A_VECTOR = 100, 10**7
_MOST_MERGED = 2**26  # bytes of the operand that is copied


@dataclass(eq=False, slots=True)
class Op:
    kind: Kind
    args: tuple["Op", ...] = field(repr=False)
    elements: int
    itemsize: int
    role: str = "activations"  # a field of Footprint
    scratch: int = 0  # bytes that are needed only while it runs
    is_costly: bool = False  # whether computing it again would take an exponential or the like
    is_padded: bool = False  # whether it is a column sum whose rows XLA pads, so that they split evenly into parts

    @property
    def nbytes(self) -> int:
        return self.elements * self.itemsize


def post_order(roots: Iterable[T], operands: Callable[[T], Iterable[T]]) -> list[T]:
    """Depth first, each after its operands. A deep network would overflow a recursion."""
    order: list[T] = []
    seen: set[T] = set()
    stack = [(root, False) for root in roots][::-1]
    while stack:
        node, is_ready = stack.pop()
        if is_ready:
            order.append(node)
        elif node not in seen:
            seen.add(node)
            stack.append((node, True))
            stack += [(operand, False) for operand in operands(node) if operand not in seen][::-1]
    return order


def loop(elements: int, itemsize: int, *args: Op, is_costly: bool = False) -> Op:
    roles = {arg.role for arg in args if arg.elements > 1}
    role = roles.pop() if len(roles) == 1 else "activations"
    is_costly = is_costly or any(arg.is_costly and arg.elements >= elements for arg in args)
    return Op("loop", args, elements, itemsize, role, is_costly=is_costly)


def stored(a: Op) -> Op:
    """Behind an optimization barrier."""
    return Op("stored", (a,), a.elements, a.itemsize, a.role) if a.kind == "loop" else a


def row_sum(a: Op, rows: int, itemsize: int) -> Op:
    return Op("row_sum", (a,), rows, itemsize)


def column_sum(a: Op, rows: int, columns: int, itemsize: int) -> Op:
    if rows == 1:
        return loop(columns, itemsize, a)
    if rows > _LONGEST_COLUMN:
        parts = math.isqrt(rows)
        is_padded = all(rows % fewer for fewer in range(parts // 2 + 1, parts + 1))
        a = Op("column_sum", (a,), parts * columns, itemsize, "workspace", is_padded=is_padded)
    return Op("column_sum", (a,), columns, itemsize)


class Matmuls:
    """Matmuls that need one operand in the same type and padding share that copy."""

    def __init__(self, operand_size: int, limits: Limits) -> None:
        self._operand_size, self._workspace = operand_size, limits.cublas_workspace
        self._copies: dict[tuple[Op, int, int], Op] = {}
        self._made: dict[Hashable, Op] = {}  # from one operand of a matmul, and its form, to the other

    def __call__(self, a: Op, b: Op, sizes: tuple[int, int, int], itemsize: int, layout: str = "NN") -> Op:
        """[rows, depth] × [depth, columns], for `sizes` in that order. `layout` has a T for a transposed operand."""
        rows, depth, columns = sizes
        if depth == 1:
            return loop(rows * columns, itemsize, a, b)
        for side, (shared, own) in enumerate(((a, b), (b, a))):
            if (twin := self._made.get((shared, side, sizes, layout))) and own.nbytes <= _MOST_MERGED:
                return self._merged(shared, own, twin, sizes if side else sizes[::-1], itemsize)
        if 1 in (rows, columns):
            result = self._with_vector(a, b, sizes, itemsize, layout)
        else:
            result = self._of_matrices(a, b, sizes, itemsize)
        self._made |= {(a, 0, sizes, layout): b, (b, 1, sizes, layout): a}
        return result

    def _merged(self, shared: Op, own: Op, twin: Op, sizes: tuple[int, int, int], itemsize: int) -> Op:
        """XLA makes one of two matmuls that share an operand, from a copy of the others joined. This errs high, since
        the first matmul stays."""
        rows, depth, columns = sizes
        joined = loop(2 * rows * depth, self._operand_size, own, twin)
        return loop(rows * columns, itemsize, self._of_matrices(joined, shared, (2 * rows, depth, columns), itemsize))

    def _with_vector(self, a: Op, b: Op, sizes: tuple[int, int, int], itemsize: int, layout: str) -> Op:
        """A sum of terms, unless it is large and in 16 bits. Then cuBLAS gets operands of the result's type."""
        rows, depth, columns = sizes
        if self._operand_size == 2 and rows != columns and (rows + columns) * depth >= _LEAST_FOR_A_VECTOR:
            args = self._copy(a, rows * depth, itemsize), self._copy(b, depth * columns, itemsize)
            return Op("call", args, rows * columns, itemsize, scratch=self._workspace)
        terms = loop(rows * depth * columns, itemsize, a, b)
        if (columns > 1 and layout[1] == "N") or (rows > 1 and layout[0] == "T"):
            return column_sum(terms, depth, rows * columns, itemsize)
        return row_sum(terms, rows * columns, itemsize)

    def _of_matrices(self, a: Op, b: Op, sizes: tuple[int, int, int], itemsize: int) -> Op:
        rows, _, columns = sizes
        multiple = _PADDING if self._operand_size == 2 else 1
        m, k, n = (multiple * ceil_div(size, multiple) for size in sizes)
        args = self._copy(a, m * k, self._operand_size), self._copy(b, k * n, self._operand_size)
        result = Op("call", args, m * n, itemsize, scratch=self._workspace * ((m + n) * k >= _LEAST_FOR_MATRICES))
        return result if (m, n) == (rows, columns) else loop(rows * columns, itemsize, result)

    def _copy(self, a: Op, elements: int, itemsize: int) -> Op:
        if (a.elements, a.itemsize) == (elements, itemsize):
            return a
        return self._copies.setdefault((a, elements, itemsize), loop(elements, itemsize, a))
