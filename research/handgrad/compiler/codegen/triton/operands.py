"""The body of a matmul's loop: it loads each tile once, and computes operands and side sums from those tiles."""

from dataclasses import dataclass, replace

from handgrad.compiler.codegen.triton.addresses import TYPES, Addresses, Axis
from handgrad.compiler.codegen.triton.formulas import elementwise
from handgrad.compiler.gpu.plan import Prologue, Stage, Tensor
from handgrad.model.recorder import Value
from handgrad_kernels.tiles import Tiles


@dataclass(frozen=True)
class _Span:
    """`tile` neighbouring indices from `start` on."""

    start: str
    tile: int
    bound: str | None  # the test that an index is inside the matrix, if not all are

    @staticmethod
    def over(start: str, size: int, tile: int, block: int) -> "_Span":
        return _Span(start, tile, f"< {size}" if size % block else None)


class LoopGenerator:
    def __init__(self, stage: Stage[Tiles], memory: Addresses, operand: str, widen: str, role: str = "") -> None:
        """`role` starts the names that it makes. That of "side_" takes only this block's share of the rows."""
        self._memory, self._operand, self._widen, tiles = memory, operand, widen, stage.tiling
        self._tiles, self._role = tiles, role
        top, height = ("side_top", tiles.side_rows) if role == "side_" else ("top", tiles.rows)
        self._rows = _Span.over(top, stage.shape[0], height, tiles.block_rows)
        self._columns = _Span.over("left", stage.shape[1], tiles.columns, tiles.columns)
        self._size_k = _Span.over("first", stage.size_k, tiles.size_k, tiles.block_k)
        self._names: dict[str, str] = {}
        self.reads_tiles = False  # whether any tile passes through registers
        self.lines: list[str] = []

    def left(self, source: Tensor | Prologue) -> str:
        if isinstance(source, Tensor):
            return self._tile(source, self._rows, self._size_k)
        return f"narrow({self._inside(source, transposed=False)}, {TYPES[self._operand]})"

    def right(self, tensor: Tensor) -> str:
        return self._tile(tensor, self._size_k, self._columns)

    def side_term(self, total: Value, formula: Prologue) -> dict[str, object]:
        """The plain sum of an operand is left to the tensor cores, as its matmul with ones."""
        transposed = total.op == "column_sum"
        if (tensor := formula.loads.get(formula.value)) and self._tiles.computes_once and not self._tiles.is_small:
            return {"term": self.left(tensor.T if transposed else tensor), "is_operand": True}
        return {"term": self._inside(formula, transposed), "is_operand": False}

    def _inside(self, formula: Prologue, transposed: bool) -> str:
        """A [rows, depth] tile of the formula, with zeros past the end of the depth."""
        self.reads_tiles = True
        rows, size_k = self._axis(self._rows, 0), self._axis(self._size_k, 1)
        name = self._evaluate(formula.value, formula, transposed, (rows.name, size_k.name))
        return f"tl.where({size_k.mask}, {name}, 0.0)" if size_k.mask else name

    def _evaluate(self, value: Value, formula: Prologue, transposed: bool, place: tuple[str, str]) -> str:
        if tensor := formula.loads.get(value):
            tensor = tensor.T if transposed else tensor
            if min(tensor.shape) > 1:
                return self._let(f"{self._tile(tensor, self._rows, self._size_k)}.to(tl.float32)")
            axes = (self._axis(self._rows, 0), self._axis(self._size_k, 1))
            terms = [(axis, step) for axis, step in zip(axes, tensor.broadcast_strides, strict=True) if step]
            return self._let(f"{self._memory.load(tensor, terms)}.to(tl.float32)")
        if value.op == "transpose":
            return self._evaluate(value.args[0], formula, not transposed, place)
        names = {arg: self._evaluate(arg, formula, transposed, place) for arg in value.args}
        text = elementwise(value, names, formula.loads, place[::-1] if transposed else place, self._memory)
        return f"({text})" if value.op == "number" else self._let(text)

    def _let(self, text: str, stem: str = "term") -> str:
        if text not in self._names:
            self._names[text] = f"{self._role}{stem}{len(self._names)}"
            self.lines.append(f"{self._names[text]} = {text}")
        return self._names[text]

    def _axis(self, span: _Span, dimension: int) -> Axis:
        along = ("[:, None]", "[None, :]")[dimension]
        name = self._let(f"{span.start} + tl.arange(0, {span.tile}){along}{self._widen}", "index")
        return Axis(name, span.tile, span.bound and f"({name} {span.bound})")

    def _tile(self, tensor: Tensor, rows: _Span, columns: _Span) -> str:
        """Loads rows as they lie in memory, and then transposes, mirrors or splits the tile on the chip."""
        window, width = tensor.window, tensor.shape[1]
        step = tensor.strides[0 if tensor.is_column_major else 1]
        self.reads_tiles |= window is not None and step != 1
        if window and step == -1:
            lines, along = (columns, rows) if tensor.is_column_major else (rows, columns)
            start = f"{window.shape[1] - along.tile} - {along.start}"
            tile = self._tile(window, lines, replace(along, start=start, bound=along.bound and ">= 0"))
            return self._let(f"mirrored({tile}.T, 0)" if tensor.is_column_major else f"mirrored({tile}, 1)", "tile")
        if tensor.is_column_major:
            return self._let(f"{self._tile(tensor.T, columns, rows)}.T", "tile")
        if window and tensor.strides[1] == 2:
            both = _Span(f"2 * {columns.start}", 2 * columns.tile, columns.bound and f"< {2 * width}")
            pairs = f"{self._tile(window, rows, both)}.reshape({rows.tile}, {columns.tile}, 2)"
            return f"{self._let(f'tl.split({pairs})', 'halves')}[{tensor.offset % 2}]"
        if window and self._tiles.descriptors:
            descriptor = self._memory.descriptor(window, (rows.tile, columns.tile))
            return self._let(f"{descriptor}.load([{rows.start}, {columns.start}])", "tile")
        terms = list(zip((self._axis(rows, 0), self._axis(columns, 1)), tensor.strides, strict=True))
        return self._let(self._memory.load(tensor, terms), "tile")
