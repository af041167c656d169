"""What the planner hands to a compiled back end: stages, and the tensors that they read and write."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Generic, Literal, Protocol, TypeVar

from handgrad.precision import DTYPES
from handgrad.program.recorder import Shape, Value

StageKind = Literal["rowwise", "product", "group_dot", "group_outer"]


@dataclass(eq=False)
class Buffer:
    """A stretch of memory. `home` is the allocation that holds it: "arena", "results", or an input's name."""

    name: str
    home: str
    dtype: str
    elements: int
    offset: int = 0  # bytes from the start of its home

    @property
    def nbytes(self) -> int:
        return self.elements * DTYPES[self.dtype].itemsize


@dataclass(frozen=True)
class Tensor:
    """A strided matrix in a buffer. All steps and offsets count elements.

    A sum that many blocks share is left as one part from each block, and whoever reads it adds the parts up in
    order. So no kernel needs atomics or zeroed memory, and the same inputs always give the same bits.
    """

    buffer: Buffer
    shape: Shape
    steps: tuple[int, int]
    offset: int = 0
    parts: int = 1
    part_step: int = 0
    combine: Literal["sum", "max"] | None = None  # how the parts make the value; None if it is stored whole

    @property
    def T(self) -> Tensor:
        return replace(self, shape=self.shape[::-1], steps=self.steps[::-1])

    def cut(self, rows: range, columns: range) -> Tensor:
        return replace(
            self,
            shape=(len(rows), len(columns)),
            steps=(self.steps[0] * rows.step, self.steps[1] * columns.step),
            offset=self.offset + self.steps[0] * rows.start + self.steps[1] * columns.start,
        )

    @property
    def broadcast_steps(self) -> tuple[int, int]:
        """The steps under which a single row or column stands for all."""
        return (self.steps[0] if self.shape[0] > 1 else 0, self.steps[1] if self.shape[1] > 1 else 0)


@dataclass(frozen=True)
class Write:
    """A stage's result: `value` itself, or its part of a sum over `value`."""

    how: str  # "store", "row_sum", "row_max", "column_sum" or "group_outer"
    value: Value
    tensor: Tensor


class Tiling(Protocol):
    """How a back end divides a stage among blocks."""

    @property
    def row_blocks(self) -> int: ...

    @property
    def column_blocks(self) -> int: ...

    @property
    def depth_blocks(self) -> int: ...

    @property
    def depth(self) -> int:
        """How many terms of a product's sum a block holds at once."""


TilingT = TypeVar("TilingT", bound=Tiling)
TilingT_co = TypeVar("TilingT_co", bound=Tiling, covariant=True)


class Target(Protocol[TilingT_co]):
    """What the planner needs to know of a back end."""

    @property
    def fuses(self) -> bool:
        """Whether a kernel can go on computing with a product, or with a sum along a row, that it has just made."""

    def tile(self, kind: StageKind, shape: Shape, depth: int, count: int) -> TilingT_co:
        """The tiling of a stage that holds `count` products of this shape and depth."""


@dataclass(eq=False)
class Stage(Generic[TilingT]):
    """One kernel: it makes `products` (if any), evaluates `body` over a [rows, columns] grid, and does `writes`.

    A stage reads only what stages of lower levels wrote, so the stages of one level may run at once.
    """

    kind: StageKind
    level: int
    shape: Shape
    depth: int  # the length of the products' sums
    tiling: TilingT
    products: dict[Value, tuple[Tensor, Tensor]] = field(default_factory=dict)
    body: list[Value] = field(default_factory=list)  # each value after its arguments
    loads: dict[Value, Tensor] = field(default_factory=dict)  # the values of `body` that come from memory
    writes: list[Write] = field(default_factory=list)

    def tensors(self) -> Iterator[Tensor]:
        for operands in self.products.values():
            yield from operands
        yield from self.loads.values()
        yield from (write.tensor for write in self.writes)


@dataclass(frozen=True)
class Plan(Generic[TilingT]):
    phases: dict[str, list[Stage[TilingT]]]  # "step" alone, or "forward" and "backward"
    inputs: dict[str, Buffer]
    results: dict[str, Buffer]  # "loss", then each parameter's gradient: fp32, in one allocation
    arena_bytes: int
    results_bytes: int
