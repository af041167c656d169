"""What the planner hands to a compiled back end: stages, and the tensors that they read and write."""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeVar

from handgrad.model import ITEMSIZES, Shape, Value
from handgrad_kernels.chain_tiles import ChainProblem
from handgrad_native.blocks import Tiling
from handgrad_native.words import Slot, TensorMap

if TYPE_CHECKING:
    from handgrad_native.driver import Launch

StageKind = Literal["rowwise", "matmul", "thin_matmul", "matmul_chain", "group_dot", "group_outer"]
Combine = Literal["sum", "max"] | None  # how partial results make a value; None if it is stored whole


@dataclass(eq=False)
class Buffer:
    """A stretch of memory. `home` is the allocation that holds it: "arena", "results", or an input's name."""

    name: str
    home: str
    dtype: str
    elements: int
    offset: int = 0  # bytes from the start of its home
    width: int = 0  # of the matrix in it, if each row is followed by padding that may be read and written
    rounded_to: str = ""  # the type that a kernel rounds each element to as it loads it
    over: Buffer | None = None  # the buffer that it is stored over, element by element

    @property
    def nbytes(self) -> int:
        return self.elements * ITEMSIZES[self.dtype]


@dataclass(frozen=True)
class Tensor:
    """A strided matrix in a buffer. All strides and offsets count elements.

    A sum that many blocks share is left as a partial sum from each block, and its reader adds them up in
    order. So no kernel needs atomics or zeroed memory, and the same inputs always give the same bits.
    """

    buffer: Buffer
    shape: Shape
    strides: tuple[int, int]
    offset: int = 0
    partials: int = 1
    partial_stride: int = 0
    combine: Combine = None
    # In an online softmax, each tile of z is taken relative to its rows' maxima m, which are these partial results.
    # A tile is `tile_width` columns. The tensor holds z − m, or if it has partial sums, Σ exp(z − m).
    maxima: Tensor | None = None
    tile_width: int = 0

    @property
    def T(self) -> Tensor:
        return replace(self, shape=self.shape[::-1], strides=self.strides[::-1])

    def cut(self, rows: range, columns: range) -> Tensor:
        return replace(
            self,
            shape=(len(rows), len(columns)),
            strides=(self.strides[0] * rows.step, self.strides[1] * columns.step),
            offset=self.offset + self.strides[0] * rows.start + self.strides[1] * columns.start,
        )

    @property
    def broadcast_strides(self) -> tuple[int, int]:
        """The strides under which a single row or column stands for all."""
        return (self.strides[0] if self.shape[0] > 1 else 0, self.strides[1] if self.shape[1] > 1 else 0)

    @property
    def is_column_major(self) -> bool:
        """Whether neighbours in memory are in one column, as in a transposed matrix."""
        return abs(self.strides[0]) < abs(self.strides[1])

    @property
    def is_rearranged(self) -> bool:
        """Whether it is the mirror image of its window, or every other column of it."""
        return self.window is not None and 1 not in self.strides

    @property
    def window(self) -> Tensor | None:
        """The rows that hold this tensor's rows (its columns, if column-major), if 16-byte loads can read those.

        The tensor is the window itself, its mirror image, or every other column of it.
        """
        if self.is_column_major:
            return self.T.window
        (rows, columns), (pitch, step) = self.shape, self.strides
        vector = 16 // ITEMSIZES[self.buffer.dtype]
        start = {1: self.offset, 2: self.offset // 2 * 2, -1: self.offset - columns + 1}.get(step)
        if start is None or start % vector or pitch % vector or pitch < abs(step) * columns:
            return None
        if step == -1 and columns % vector:
            return None
        return replace(self, shape=(rows, abs(step) * columns), strides=(pitch, 1), offset=start)


@dataclass(frozen=True)
class Prologue:
    """Elementwise work that a matmul's kernel does on each tile as it arrives, so that `value` is never stored."""

    value: Value
    loads: dict[Value, Tensor]


@dataclass(frozen=True)
class Write:
    """A stage's result: `value` itself, or a partial sum over `value`."""

    how: str  # "store", a primitive that sums, "side_sum", "outer" for xᵀ value, or "exp_sum" for an online softmax
    value: Value
    tensor: Tensor
    detail: Any = None  # that of a square_sum


@dataclass(frozen=True)
class Factors:
    """The matmuls that a stage makes side by side."""

    count: int = 1
    rights: int = 1  # how many different right operands they have
    left_is_computed: bool = False  # whether a left operand could be made on the chip, from tiles of x


TilingT = TypeVar("TilingT", bound=Tiling)


class Target(ABC, Generic[TilingT]):
    """What the planner needs to know of a back end. The defaults are those of one with no prologues."""

    @abstractmethod
    def tile(self, kind: StageKind, shape: Shape, size_k: int, factors: Factors) -> TilingT:
        """Returns the tiling of matmuls of this shape and K, or of row-wise work on `size_k` partial sums."""

    @abstractmethod
    def takes_epilogue(self, stage: Stage[TilingT]) -> bool:
        """Whether its kernel can go on computing with the matmuls that it has just made."""

    def stores_as(self, dtype: str) -> bool:
        """Whether a matmul that takes no epilogue can store its result in this type."""
        return dtype == "fp32"

    def keeps_row_sums(self, stage: Stage[TilingT]) -> bool:
        """Whether its kernel is to go on computing with a sum along a row that it has just made."""
        return stage.tiling.column_blocks == 1

    def whole_row_tiling(self, shape: Shape) -> TilingT | None:
        """Returns a tiling of row-wise work in which a tile holds whole rows, if they are short enough."""
        return None

    def before_norm(self, tiling: TilingT) -> TilingT:
        """Refits a matmul whose result a norm takes together with other matrices."""
        return tiling

    def adds_matmuls(self, tiling: TilingT) -> bool:
        """Whether a matmul's kernel can go on to add further matmuls into the same accumulators."""
        return False

    @property
    def takes_online_softmax(self) -> bool:
        return False

    @property
    def works_in_place(self) -> bool:
        """Whether a stage may store over a tile that it has loaded through another pointer."""
        return False

    @property
    def takes_side_sums(self) -> bool:
        return False

    @property
    def shares_launches(self) -> bool:
        """Whether a little row-wise work can run in the launch of a matmul."""
        return False

    def takes_prologue(self, tiling: TilingT) -> bool:
        """Whether each of a matmul's blocks is to compute all that it needs of a prologue, in its loop."""
        return False

    @abstractmethod
    def repacks(self, operand: Tensor, terms: int) -> bool:
        """Whether a matmul of this many terms in all had better copy `operand` than read it as it lies."""

    def holds_rows(self, shape: Shape, size_k: int) -> bool:
        """Whether there is a `thin_matmul` tiling: one that holds whole rows of x, and all of the weight gradient."""
        return False

    @property
    def takes_chains(self) -> bool:
        return False

    def chain_tiling(self, problem: ChainProblem) -> TilingT | None:
        """Returns the tiling of a chain of narrow matmuls, if that fits on the chip."""
        return None

    def chain_pays(self, problem: ChainProblem) -> bool:
        """Whether one kernel for the chain is faster than one for each of its matmuls."""
        return False


@dataclass(eq=False)
class Stage(Generic[TilingT]):
    """One kernel: it makes `matmuls` (if any), evaluates `body` over a [rows, columns] grid, and does `writes`.

    A stage reads only what stages of lower levels wrote, so the stages of one level may run at once.
    """

    kind: StageKind
    level: int
    shape: Shape
    size_k: int  # the length of the matmuls' sums, or the most partial sums that row-wise work adds up
    tiling: TilingT
    matmuls: dict[Value, tuple[Tensor | Prologue, Tensor]] = field(default_factory=dict)
    addends: list[tuple[Tensor, Tensor]] = field(default_factory=list)  # matmuls that are added to its only one
    side_sums: dict[Value, Prologue] = field(default_factory=dict)  # sums along K, taken in the same loop
    body: list[Value] = field(default_factory=list)  # each value after its arguments
    loads: dict[Value, Tensor] = field(default_factory=dict)  # the values of `body` that come from memory
    writes: list[Write] = field(default_factory=list)
    # A chain has its matmuls and sums in `body`. These are the (user, argument) that take the operand type there.
    rounded_uses: set[tuple[Value, Value]] = field(default_factory=set)

    @property
    def operands(self) -> tuple[Tensor, Tensor]:
        """Those of its only matmul, which has no prologue."""
        ((a, b),) = self.matmuls.values()
        assert isinstance(a, Tensor)
        return a, b

    def reads(self) -> Iterator[Tensor]:
        for source in (*itertools.chain(*self.matmuls.values(), *self.addends), *self.side_sums.values()):
            yield from source.loads.values() if isinstance(source, Prologue) else [source]
        yield from self.loads.values()
        yield from (tensor.maxima for tensor in self.loads.values() if tensor.maxima)

    @property
    def overwrites(self) -> bool:
        """Whether it stores into memory that it also loads."""
        places = {(tensor.buffer.home, tensor.buffer.offset) for tensor in self.loads.values()}
        return any((write.tensor.buffer.home, write.tensor.buffer.offset) in places for write in self.writes)

    def one_matmul_each(self) -> list[Stage[TilingT]]:
        """Returns itself, or if it has several matmuls and only stores them, a stage for each."""
        if len(self.matmuls) == 1 or any(w.how != "store" or w.value not in self.matmuls for w in self.writes):
            return [self]
        return [
            replace(self, matmuls={w.value: self.matmuls[w.value]}, body=[w.value], writes=[w]) for w in self.writes
        ]

    def tensors(self) -> Iterator[Tensor]:
        yield from self.reads()
        yield from (write.tensor for write in self.writes)


@dataclass(frozen=True)
class Unrolling:
    """A call may run its launches several times in a row, on successive stretches of some of its arrays."""

    count: int = 1
    strides: Mapping[int, int] = field(default_factory=dict)  # in bytes, by the index of a `Slot`

    def of(self, launches: Sequence[Launch]) -> list[Launch]:
        return [
            replace(launch, words=[self._moved(word, turn) for word in launch.words])
            for turn in range(self.count)
            for launch in launches
        ]

    def _moved(self, word: Any, turn: int) -> Any:
        if isinstance(word, TensorMap):
            return replace(word, start=self._moved(word.start, turn))
        return Slot(word.index, word.offset + turn * self.strides.get(word.index, 0)) if type(word) is Slot else word


@dataclass(frozen=True)
class Plan(Generic[TilingT]):
    phases: dict[str, list[Stage[TilingT]]]  # "step" alone, or "forward" and "backward"
    inputs: dict[str, Buffer]
    results: dict[str, Buffer]  # of each output: in one allocation, or else in the input that it overwrites
    arena_bytes: int
    results_bytes: int
    output_homes: tuple[str, ...] = ("results",)  # the allocations that a call makes for the outputs
    keys_in_memory: bool = False  # whether a call gives the address of the dropout keys, in place of their values
    donated: tuple[str, ...] = ()  # the inputs that the kernels may overwrite with anything
    unrolling: Unrolling = field(default_factory=Unrolling)
    # A second try, for a caller that cannot wait for the first one's loss. It is always launched, with the same values.
    retry: Plan[TilingT] | None = None
    only_if_nan: Tensor | None = None  # each kernel of a second try returns at once, unless this number is NaN

    @property
    def tries(self) -> list[Plan[TilingT]]:
        return [self, replace(self.retry, keys_in_memory=self.keys_in_memory)] if self.retry else [self]


class Slots:
    """A call's values, in order: the arena, the results, each input, then the dropout keys or their address."""

    def __init__(self, plan: Plan[Any]) -> None:
        self._homes = ["arena", *plan.output_homes, *plan.inputs]
        self.keys_in_memory, self.only_if_nan = plan.keys_in_memory, plan.only_if_nan

    def address(self, buffer: Buffer, offset: int = 0) -> Slot:
        return Slot(self._homes.index(buffer.home), buffer.offset + offset)

    def start(self, tensor: Tensor) -> Slot:
        return self.address(tensor.buffer, tensor.offset * ITEMSIZES[tensor.buffer.dtype])

    def key(self, site: int) -> Slot:
        return Slot(len(self._homes), 8 * site) if self.keys_in_memory else Slot(len(self._homes) + site)
