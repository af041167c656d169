"""Fills one stage's template."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from handgrad.compiler.codegen.expressions import Slots, value_names
from handgrad.compiler.codegen.triton.addresses import TYPES, Addresses, Axis, Terms, mask_of, with_padding
from handgrad.compiler.codegen.triton.formulas import elementwise
from handgrad.compiler.codegen.triton.operands import LoopGenerator
from handgrad.compiler.gpu.plan import Prologue, Stage, Tensor, Write
from handgrad.model.precision import Precision
from handgrad.model.recorder import MOVES, ROW_REDUCTIONS, Value
from handgrad_kernels.source import render
from handgrad_kernels.tiles import Tiles


@dataclass(frozen=True)
class _Sum:
    """A sum over a block's rows, which the template accumulates and then stores."""

    name: str
    term: str
    width: int
    store: Callable[[str], str]


class StageGenerator:
    def __init__(self, stage: Stage[Tiles], slots: Slots, precision: Precision) -> None:
        self.stage, self.precision, self.names = stage, precision, value_names(stage)
        self.memory = Addresses(slots)
        tiles = stage.tiling
        self.rows = Axis.over("rows", stage.shape[0], tiles.rows, tiles.block_rows)
        self.columns = Axis.over("columns", stage.shape[1], tiles.columns, tiles.columns)
        # 32-bit offsets are faster, and do while no buffer, with a tile's overhang, reaches 2³¹ elements.
        self.widen = ".to(tl.int64)" if any(tensor.buffer.elements >= 2**30 for tensor in stage.tensors()) else ""

    def source(self, name: str) -> str:
        stage = self.stage
        gaps = {"matmul": self._matmul, "thin_matmul": self._thin_matmul}.get(stage.kind, self._groups)()
        computed = [value for value in stage.body if value not in stage.matmuls and value not in stage.side_sums]
        lines = {value: f"{self.names[value]} = {self._expression(value)}" for value in computed}
        fixed = [value for value in computed if value.shape[0] == 1 < stage.shape[0]]  # the same for every row
        writes = [self._row_write(write) for write in stage.writes if write.how not in ("column_sum", "outer")]
        column_sums = [self._column_sum(i, write) for i, write in enumerate(stage.writes) if write.how == "column_sum"]
        outer_sums = [self._outer_sum(i, write) for i, write in enumerate(stage.writes) if write.how == "outer"]
        return render(
            "rowwise" if stage.kind == "group_dot" else stage.kind,
            name=name,
            parameters=", ".join(parameter.name for parameter in self.memory.parameters),
            descriptors=self.memory.descriptors,
            tiles=stage.tiling,
            widen=self.widen,
            operand=TYPES[self.precision.operand],
            fixed=[lines[value] for value in fixed],
            body=[line for value, line in lines.items() if value not in fixed] + writes,
            column_sums=column_sums,
            outer_sums=outer_sums,
            **gaps,
        )

    # Matmuls

    def _matmul(self) -> dict[str, Any]:
        stage, tiles = self.stage, self.stage.tiling
        loop, ahead, side = (
            LoopGenerator(stage, self.memory, self.precision.operand, self.widen, role)
            for role in ("", "next_", "side_")
        )
        on_chip = any(isinstance(a, Prologue) or a.is_rearranged for a, _ in stage.matmuls.values())
        lefts = ahead if tiles.looks_ahead and on_chip else loop
        matmuls = [
            {"name": self.names[value], "a": lefts.left(a), "b": loop.right(b)}
            for value, (a, b) in stage.matmuls.items()
            if value in self.names
        ]
        side_sums = [
            {"name": self.names[value], **(loop if tiles.computes_once else side).side_term(value, formula)}
            for value, formula in stage.side_sums.items()
            if value in self.names
        ]
        left = next(iter(stage.matmuls.values()))[0]
        return {
            "matmuls": matmuls,
            "side_sums": side_sums,
            "loop_lines": loop.lines,
            "ahead_lines": ahead.lines,
            "side_lines": side.lines,
            "side_rows": tiles.side_rows if side.lines else tiles.rows,
            "reads_tiles": loop.reads_tiles or ahead.reads_tiles,
            "over_batch": left.value.op == "transpose" if isinstance(left, Prologue) else left.is_column_major,
            "input_precision": "tf32" if self.precision.name == "tf32" else "ieee",
        }

    def _only_matmul(self) -> tuple[str, Tensor, Tensor]:
        ((value, (a, b)),) = self.stage.matmuls.items()
        assert isinstance(a, Tensor)
        return self.names[value], a, b

    def _thin_matmul(self) -> dict[str, Any]:
        (name, x, w), stage, tiles = self._only_matmul(), self.stage, self.stage.tiling
        samples = Axis.over("samples", stage.shape[0], tiles.rows, tiles.block_rows)
        inputs = Axis.over("inputs", stage.size_k, tiles.size_k, tiles.size_k)
        return {
            "name_of_matmul": name,
            "x": self.memory.load(x, [(samples, x.strides[0]), (inputs, 1)]),
            "w": self.memory.load(w, self._weight_terms(w)),
        }

    def _weight_terms(self, tensor: Tensor) -> Terms:
        """Of the weights of a thin matmul, or their gradient."""
        stage, tiles = self.stage, self.stage.tiling
        sources = Axis.over("sources", stage.size_k, tiles.size_k, tiles.size_k)
        units = Axis.over("units", stage.shape[1], tiles.columns, tiles.columns)
        return list(zip((sources, units), tensor.strides, strict=True))

    def _groups(self) -> dict[str, Any]:
        stage = self.stage
        if not stage.matmuls:
            return {"matmul": None}
        (name, x, other), (samples, groups, members) = self._only_matmul(), self._group_axes()
        size = stage.size_k if stage.kind == "group_dot" else stage.shape[1]
        x_terms = [(samples, x.strides[0]), (groups, size * x.strides[1]), (members, x.strides[1])]
        other_axes = (groups, members) if stage.kind == "group_dot" else (samples, groups)
        other_terms = list(zip(other_axes, other.broadcast_strides, strict=True))
        return {"matmul": {"name": name, "a": self.memory.load(x, x_terms), "b": self.memory.load(other, other_terms)}}

    def _group_axes(self) -> tuple[Axis, Axis, Axis]:
        """The axes of x as [samples, groups, members]."""
        tiles = self.stage.tiling
        names = ("samples", "groups", "members") if self.stage.kind == "group_dot" else ("groups", "members", "samples")
        sides, blocks = (tiles.rows, tiles.columns, tiles.size_k), (tiles.block_rows, tiles.columns, tiles.block_k)
        axes = {name: Axis.over(name, *sizes) for name, *sizes in zip(names, tiles.whole, sides, blocks, strict=True)}
        return axes["samples"], axes["groups"], axes["members"]

    # Row-wise work

    def _expression(self, value: Value) -> str:
        if tensor := self.stage.loads.get(value):
            return self._load_value(value, tensor)
        if value.op in ROW_REDUCTIONS:
            return self._along_row(value.op, value.args[0])
        return elementwise(value, self.names, self.stage.loads, ("rows", "columns"), self.memory)

    def _descriptor(self, tensor: Tensor) -> str | None:
        """For a whole tile of 16-bit values in a matmul's epilogue, which TMA moves beside other work."""
        stage, tiles = self.stage, self.stage.tiling
        whole = tensor.shape == stage.shape and tensor.buffer.width in (0, tensor.shape[1]) and tensor.window == tensor
        if whole and tensor.buffer.dtype != "fp32" and tiles.descriptors and not tiles.is_small:
            return self.memory.descriptor(tensor, (tiles.rows, tiles.columns))
        return None

    def _load_value(self, value: Value, tensor: Tensor) -> str:
        fits_registers = self.stage.tiling.columns <= 128  # beside the sums, since such a tile arrives all at once
        if value.op not in MOVES and fits_registers and (descriptor := self._descriptor(tensor)):
            return f"{descriptor}.load([top, left]).to(tl.float32)"
        rows, height = self.rows, tensor.shape[0]
        if value.op not in MOVES and tensor.shape == self.stage.shape and self._is_mirrored(tensor):
            # Each vector is loaded as it lies, and then turned round.
            vectors = [(replace(self.columns, name="columns // 8"), -8), (Axis("columns % 8", 8), 1)]
            loaded = self.memory.load(replace(tensor, offset=tensor.offset - 7), [(rows, tensor.strides[0]), *vectors])
            return f"flip_vectors({loaded}).to(tl.float32)"
        if value.op == "shift":
            moved = f"(rows - {value.detail})"
            inside = [rows.mask, f"({moved} >= 0)", f"({moved} < {height})"]
            rows = Axis(moved, rows.tile, " & ".join(filter(None, inside)))
        elif value.op == "roll":
            moved = f"((rows - {value.detail} * columns + {height}) % {height})"
            rows = Axis(moved, rows.tile * self.columns.tile, mask_of([rows, self.columns]))
        terms = [(rows, tensor.strides[0])] * (height > 1 or rows is not self.rows)
        terms += [(with_padding(self.columns, tensor), tensor.strides[1])] * (tensor.shape[1] > 1)
        elements = min(math.prod(axis.tile for axis, _ in terms), self.rows.tile * self.columns.tile)
        return self.memory.load_value(tensor, terms, elements)

    def _is_mirrored(self, tensor: Tensor) -> bool:
        is_whole = (
            tensor.partials == 1 and min(tensor.shape) > 1 and tensor.shape[1] % 8 == 0 and self.columns.tile >= 8
        )
        return is_whole and tensor.strides[1] == -1 and tensor.window is not None

    def _inside(self, value: Value, axes: Sequence[Axis], outside: str = "0.0") -> str:
        """`value` with the tile's overhang blanked. The overhang holds garbage, or what the formula makes of zeros."""
        mask = mask_of(axes)
        return f"tl.where({mask}, {self.names[value]}, {outside})" if mask else self.names[value]

    def _along_row(self, op: str, value: Value) -> str:
        function, outside = ("tl.sum", "0.0") if op == "row_sum" else ("tl.max", '-float("inf")')
        return f"{function}({self._inside(value, [self.columns], outside)}, 1, keep_dims=True)"

    def _column_terms(self, write: Write) -> list[tuple[Axis, int]]:
        """None if the value is one column of a wider stage."""
        columns = with_padding(self.columns, write.tensor)
        return [(columns, write.tensor.strides[1])] * (write.value.shape[1] == self.stage.shape[1])

    def _row_write(self, write: Write) -> str:
        tensor = write.tensor.T if write.how == "side_sum" and write.value.op == "column_sum" else write.tensor
        if write.how == "store" and (descriptor := self._descriptor(tensor)):
            return f"{descriptor}.store([top, left], narrow({self.names[write.value]}, {TYPES[tensor.buffer.dtype]}))"
        rows = [(self.rows, tensor.strides[0])]
        if write.how == "side_sum":
            height = self.rows.tile
            rows = [
                (Axis.over("side_rows", self.stage.shape[0], height, self.stage.tiling.block_rows), tensor.strides[0])
            ]
        if write.how in ROW_REDUCTIONS:
            return self.memory.store(tensor, rows, "column_block", self._along_row(write.how, write.value))
        columns = self._column_terms(write) if write.how == "store" else []
        return self.memory.store(tensor, rows + columns, "k_block", self.names[write.value])

    def _column_sum(self, index: int, write: Write) -> _Sum:
        terms = self._column_terms(write)
        store = self.memory.store(write.tensor, terms, "row_block", "{}")
        width = self.columns.tile if terms else 1
        return _Sum(f"sum{index}", self._inside(write.value, [self.rows]), width, store.format)

    def _outer_sum(self, index: int, write: Write) -> _Sum:
        if self.stage.kind == "thin_matmul":
            terms = self._weight_terms(write.tensor)
        else:
            terms = list(zip(self._group_axes()[1:], write.tensor.strides, strict=True))
        store = self.memory.store(write.tensor, terms, "row_block", "{}")
        return _Sum(f"sum{index}", self._inside(write.value, [self.rows]), self.columns.tile, store.format)
