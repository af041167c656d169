"""Writes the callbacks of a matmul's main loop. Each loads one tile, or computes it from the tiles that it loads."""

from dataclasses import dataclass, replace

from handgrad.compiler.codegen.triton.formulas import elementwise, variable_names
from handgrad.compiler.codegen.triton.module import Axis, KernelModule, UniqueNames
from handgrad.compiler.gpu.plan import Prologue, Stage, Tensor
from handgrad.model import Value
from handgrad_kernels.tiles import Tiles


@dataclass(frozen=True)
class _Span:
    """These are `tile` neighbouring indices from `start` on."""

    start: str
    tile: int
    bound: str | None  # the test that an index is inside the matrix, if not all are

    @staticmethod
    def over(start: str, size: int, tile: int, block: int) -> "_Span":
        return _Span(start, tile, f"< {size}" if size % block else None)


class OperandLoader:
    """Generates one callback. Its tiles are [height, BLOCK_K], or without a height, [BLOCK_K, BLOCK_N]."""

    def __init__(self, stage: Stage[Tiles], module: KernelModule, widen: str, height: int | None = None) -> None:
        self._stage, self._module, self._widen, tiles = stage, module, widen, stage.tiling
        along_k = _Span.over("off_k", stage.size_k, tiles.block_k, tiles.k_per_cta)
        self._spans = along_k, _Span.over("off_n", stage.shape[1], tiles.block_n, tiles.block_n)
        if height:
            self._spans = _Span.over("off_m", stage.shape[0], height, tiles.rows_per_cta), along_k
        self._variables = UniqueNames()  # by the text that each is set to

    def callback(self, source: Tensor | Prologue, transposed: bool = False) -> str:
        """Returns the callback's name. A prologue gives zeros past the end of K, as a load does."""
        if isinstance(source, Tensor):
            stem, result = f"load_{source.buffer.name}", self._tile(source.T if transposed else source, *self._spans)
        else:
            self._names = variable_names(replace(self._stage, body=_in_order(source.value, source)))
            rows, along_k = map(self._axis, self._spans, (0, 1))
            stem, result = "prologue", self._evaluate(source.value, source, transposed, (rows.name, along_k.name))
            result = f"tl.where({along_k.mask}, {result}, 0.0)" if along_k.mask else result
        lines = [f"{name} = {text}" for text, name in self._variables.items()]
        return self._module.function(stem, ", ".join(span.start for span in self._spans), [*lines, f"return {result}"])

    def _evaluate(self, value: Value, formula: Prologue, transposed: bool, at: tuple[str, str]) -> str:
        if tensor := formula.loads.get(value):
            tensor = tensor.T if transposed else tensor
            if min(tensor.shape) > 1:
                loaded = self._tile(tensor, *self._spans)
            else:
                axes = map(self._axis, self._spans, (0, 1))
                terms = [(axis, step) for axis, step in zip(axes, tensor.broadcast_strides, strict=True) if step]
                loaded = self._module.load(tensor, terms)
            return self._variables.of(f"{loaded}.to(tl.float32)", self._names[value])
        if value.op == "transpose":
            return self._evaluate(value.args[0], formula, not transposed, at)
        names = {arg: self._evaluate(arg, formula, transposed, at) for arg in value.args}
        text = elementwise(value, names, formula.loads, at[::-1] if transposed else at, self._module)
        return text if value.op == "number" else self._variables.of(text, self._names[value])

    def _axis(self, span: _Span, dimension: int) -> Axis:
        along, stem = (("[:, None]", "rows"), ("[None, :]", "columns"))[dimension]
        name = self._variables.of(f"{span.start} + tl.arange(0, {span.tile}){along}{self._widen}", stem)
        return Axis(name, span.tile, span.bound and f"({name} {span.bound})")

    def _tile(self, tensor: Tensor, rows: _Span, columns: _Span) -> str:
        """Loads rows as they lie in memory, and then transposes, mirrors or splits the tile on the chip."""
        window, width = tensor.window, tensor.shape[1]
        if window and tensor.strides[0 if tensor.is_column_major else 1] == -1:
            lines, along = (columns, rows) if tensor.is_column_major else (rows, columns)
            start = f"{window.shape[1] - along.tile} - {along.start}"
            tile = self._tile(window, lines, replace(along, start=start, bound=along.bound and ">= 0"))
            return f"mirrored({tile}.T, 0)" if tensor.is_column_major else f"mirrored({tile}, 1)"
        if tensor.is_column_major:
            return f"{self._tile(tensor.T, columns, rows)}.T"
        if window and tensor.strides[1] == 2:
            both = _Span(f"2 * {columns.start}", 2 * columns.tile, columns.bound and f"< {2 * width}")
            pairs = f"{self._tile(window, rows, both)}.reshape({rows.tile}, {columns.tile}, 2)"
            return f"tl.split({pairs})[{tensor.offset % 2}]"
        if window and self._stage.tiling.uses_tma and tensor.buffer.dtype != "fp32":  # that is rounded on its way
            return f"{self._module.descriptor(window, (rows.tile, columns.tile))}.load([{rows.start}, {columns.start}])"
        terms = list(zip((self._axis(rows, 0), self._axis(columns, 1)), tensor.strides, strict=True))
        return self._module.load(tensor, terms)


def _in_order(value: Value, formula: Prologue) -> list[Value]:
    """Lists the values of a prologue, each after its arguments."""
    before = [] if value in formula.loads else [earlier for arg in value.args for earlier in _in_order(arg, formula)]
    return list(dict.fromkeys([*before, value]))
