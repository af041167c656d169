"""Prints stages into the Triton templates. Sizes and strides are printed too, so only ragged edges get masks."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from handgrad.backends.printers.expressions import Slots, arithmetic, value_names
from handgrad.precision import Precision
from handgrad.program.plan import Plan, Stage, Tensor, Write
from handgrad.program.recorder import ROW_REDUCTIONS, Value
from handgrad_kernels.source import Kernel, render
from handgrad_kernels.tiles import Tiles
from handgrad_native.words import Slot

_FUNCTIONS = {
    "exp": "tl.exp({})",
    "log": "tl.log({})",
    "abs": "tl.abs({})",
    "sigmoid": "sigmoid({})",
    "tanh": "tanh({})",
    "if_positive": "tl.where({} > 0, {}, {})",
}
_TYPES = {"fp32": "tl.float32", "fp16": "tl.float16", "bf16": "tl.bfloat16"}
_PARTS_IN_FLIGHT = 4096  # elements; the most that a block loads at once when it adds up parts


@dataclass(frozen=True)
class _Axis:
    """A vector of indices in a template."""

    name: str
    tile: int  # how many it holds at once
    mask: str | None  # which of them are inside the matrix, if not all are

    @staticmethod
    def over(name: str, size: int, tile: int, block: int) -> "_Axis":
        return _Axis(name, tile, f"({name} < {size})" if size % block else None)


@dataclass(frozen=True)
class _Sum:
    """A sum over a block's rows, which the template accumulates and then stores."""

    name: str
    term: str
    width: int
    store: Callable[[str], str]


def print_plan(plan: Plan[Tiles], precision: Precision) -> dict[str, list[tuple[Kernel, list[Slot]]]]:
    """Each phase's launches, with their arguments. The row-wise stages of a level share one launch."""
    slots = Slots(plan)
    launches: dict[str, list[tuple[Kernel, list[Slot]]]] = {}
    for phase, stages in plan.phases.items():
        launches[phase] = []
        for _, group in itertools.groupby(stages, key=lambda stage: stage.level):
            level = list(group)
            together = [[stage] for stage in level if stage.products] + [[s for s in level if not s.products]]
            launches[phase] += [_print_launch(members, slots, precision) for members in together if members]
    return launches


def _print_launch(stages: list[Stage[Tiles]], slots: Slots, precision: Precision) -> tuple[Kernel, list[Slot]]:
    printed, blocks = [], 0
    parameters: dict[str, tuple[str, Slot]] = {}
    for index, stage in enumerate(stages):
        printer, name = _StagePrinter(stage, slots, precision), f"stage_{index}"
        source, first, blocks = printer.source(name), blocks, blocks + stage.tiling.blocks
        printed.append(
            {"name": name, "source": source, "parameters": ", ".join(printer.parameters), "first": first, "end": blocks}
        )
        parameters |= printer.parameters
    name, tiles = stages[0].kind, stages[0].tiling
    source = render("module", name=name, stages=printed, parameters=", ".join(parameters))
    signature = tuple((parameter, kind) for parameter, (kind, _) in parameters.items())
    return Kernel(name, source, signature, blocks, tiles.warps, tiles.stages), [slot for _, slot in parameters.values()]


def _both(masks: Sequence[str | None]) -> str | None:
    return " & ".join(dict.fromkeys(mask for mask in masks if mask)) or None


class _StagePrinter:
    def __init__(self, stage: Stage[Tiles], slots: Slots, precision: Precision) -> None:
        self.stage, self.slots, self.precision, self.names = stage, slots, precision, value_names(stage)
        self.parameters: dict[str, tuple[str, Slot]] = {}
        tiles = stage.tiling
        self.rows = _Axis.over("rows", stage.shape[0], tiles.rows, tiles.block_rows)
        self.columns = _Axis.over("columns", stage.shape[1], tiles.columns, tiles.columns)

    def source(self, name: str) -> str:
        stage = self.stage
        products = [self._product(value) for value in stage.products if value in self.names]
        body = [
            f"{self.names[value]} = {self._expression(value)}" for value in stage.body if value not in stage.products
        ]
        body += [self._row_write(write) for write in stage.writes if write.how in ("store", *ROW_REDUCTIONS)]
        column_sums = [self._column_sum(i, write) for i, write in enumerate(stage.writes) if write.how == "column_sum"]
        group_sums = [self._group_sum(i, write) for i, write in enumerate(stage.writes) if write.how == "group_outer"]
        # 32-bit offsets are faster, and do while no buffer, with a tile's overhang, reaches 2³¹ elements.
        huge = any(tensor.buffer.elements >= 2**30 for tensor in stage.tensors())
        return render(
            "rowwise" if stage.kind == "group_dot" else stage.kind,
            name=name,
            parameters=", ".join(self.parameters),
            tiles=stage.tiling,
            widen=".to(tl.int64)" if huge else "",
            input_precision="tf32" if self.precision.name == "tf32" else "ieee",
            products=products,
            body=body,
            column_sums=column_sums,
            group_sums=group_sums,
        )

    # Memory

    def _pointer(self, tensor: Tensor, terms: Sequence[tuple[str, int]]) -> str:
        """The addresses `Σ index × step` in `tensor`."""
        buffer = tensor.buffer
        self.parameters[f"{buffer.name}_"] = (f"*{buffer.dtype}", self.slots.address(buffer))
        offsets = [index if step == 1 else f"{index} * {step}" for index, step in terms]
        return f"{buffer.name}_ + ({' + '.join([*offsets, str(tensor.offset)] if tensor.offset else offsets)})"

    def _load(self, tensor: Tensor, terms: Sequence[tuple[_Axis, int]]) -> str:
        pointer = self._pointer(tensor, [(axis.name, step) for axis, step in terms])
        mask = _both([axis.mask for axis, _ in terms])
        return f"tl.load({pointer}, {mask}, 0.0)" if mask else f"tl.load({pointer})"

    def _store(self, tensor: Tensor, terms: Sequence[tuple[_Axis, int]], part: str, text: str) -> str:
        offsets = [(axis.name, step) for axis, step in terms] or [("origin", 1)]
        pointer = self._pointer(tensor, offsets + [(part, tensor.part_step)] * (tensor.parts > 1))
        mask = _both([axis.mask for axis, _ in terms])
        if tensor.buffer.dtype != "fp32":
            text = f"narrow({text}, {_TYPES[tensor.buffer.dtype]})"
        return f"tl.store({pointer}, {text}, {mask})"

    def _load_value(self, value: Value, tensor: Tensor) -> str:
        rows = self.rows
        if value.op == "shift":
            moved = f"(rows - {value.detail})"
            rows = _Axis(moved, rows.tile, _both([rows.mask, f"({moved} >= 0)", f"({moved} < {tensor.shape[0]})"]))
        elif value.op == "roll":
            moved = f"((rows - {value.detail} * columns + {tensor.shape[0]}) % {tensor.shape[0]})"
            rows = _Axis(moved, rows.tile * self.columns.tile, _both([rows.mask, self.columns.mask]))
        terms = [(rows, tensor.steps[0])] * (tensor.shape[0] > 1 or rows is not self.rows)
        terms += [(self.columns, tensor.steps[1])] * (tensor.shape[1] > 1)
        terms = terms or [(_Axis("origin", 1, None), 1)]
        if tensor.parts == 1:
            return f"{self._load(tensor, terms)}.to(tl.float32)"
        elements = min(terms[0][0].tile * (terms[1][0].tile if terms[1:] else 1), self.rows.tile * self.columns.tile)
        at_once = min(1 << (tensor.parts - 1).bit_length(), max(1, _PARTS_IN_FLIGHT // elements))
        pointer = self._pointer(tensor, [(axis.name, step) for axis, step in terms])
        mask = _both([axis.mask for axis, _ in terms]) or "origin == 0"
        return f"{tensor.combine}_parts({pointer}, {mask}, {tensor.parts}, {tensor.part_step}, {at_once})"

    # Products

    def _product(self, value: Value) -> dict[str, str]:
        stage, tiles = self.stage, self.stage.tiling
        a, b = stage.products[value]
        if stage.kind == "product":
            across, down = (
                _Axis.over(name, stage.depth, tiles.depth, tiles.block_depth) for name in ("across", "down")
            )
            a_terms = [(self.rows, a.steps[0]), (across, a.steps[1])]
            b_terms = [(down, b.steps[0]), (self.columns, b.steps[1])]
        else:
            samples, groups, members = self._group_axes()
            size = stage.depth if stage.kind == "group_dot" else stage.shape[1]
            a_terms = [(samples, a.steps[0]), (groups, size * a.steps[1]), (members, a.steps[1])]
            b_axes = (groups, members) if stage.kind == "group_dot" else (samples, groups)
            b_terms = list(zip(b_axes, b.broadcast_steps, strict=True))
        return {"name": self.names[value], "a": self._load(a, a_terms), "b": self._load(b, b_terms)}

    def _group_axes(self) -> tuple[_Axis, _Axis, _Axis]:
        """The axes of x as [samples, groups, members]."""
        tiles = self.stage.tiling
        names = ("samples", "groups", "members") if self.stage.kind == "group_dot" else ("groups", "members", "samples")
        sides, blocks = (tiles.rows, tiles.columns, tiles.depth), (tiles.block_rows, tiles.columns, tiles.block_depth)
        axes = {name: _Axis.over(name, *sizes) for name, *sizes in zip(names, tiles.whole, sides, blocks, strict=True)}
        return axes["samples"], axes["groups"], axes["members"]

    # Row-wise work

    def _expression(self, value: Value) -> str:
        if tensor := self.stage.loads.get(value):
            return self._load_value(value, tensor)
        if value.op in ROW_REDUCTIONS:
            return self._along_row(value.op, value.args[0])
        if value.op == "number":
            return repr(float(value.detail))
        if value.op == "column_index":
            return "columns.to(tl.float32)"
        if value.op == "dropout_keep":
            site, threshold = value.detail
            self.parameters[f"key_{site}"] = ("u64", self.slots.key(site))
            return f"dropout_keep(rows, columns, key_{site}, {threshold})"
        return arithmetic(value, self.names, _FUNCTIONS)

    def _inside(self, value: Value, axes: Sequence[_Axis], outside: str = "0.0") -> str:
        """`value` with the tile's overhang blanked. The overhang holds what the formula makes of zeros, as σ(0) = ½."""
        mask = _both([axis.mask for axis in axes])
        return f"tl.where({mask}, {self.names[value]}, {outside})" if mask else self.names[value]

    def _along_row(self, op: str, value: Value) -> str:
        function, outside = ("tl.sum", "0.0") if op == "row_sum" else ("tl.max", '-float("inf")')
        return f"{function}({self._inside(value, [self.columns], outside)}, 1, keep_dims=True)"

    def _column_terms(self, write: Write) -> list[tuple[_Axis, int]]:
        """None if the value is one column of a wider stage."""
        return [(self.columns, write.tensor.steps[1])] * (write.value.shape[1] == self.stage.shape[1])

    def _row_write(self, write: Write) -> str:
        rows = [(self.rows, write.tensor.steps[0])]
        if write.how == "store":
            return self._store(write.tensor, rows + self._column_terms(write), "depth_block", self.names[write.value])
        return self._store(write.tensor, rows, "column_block", self._along_row(write.how, write.value))

    def _column_sum(self, index: int, write: Write) -> _Sum:
        terms = self._column_terms(write)
        store = self._store(write.tensor, terms, "row_block", "{}")
        width = self.columns.tile if terms else 1
        return _Sum(f"sum{index}", self._inside(write.value, [self.rows]), width, store.format)

    def _group_sum(self, index: int, write: Write) -> _Sum:
        _, groups, members = self._group_axes()
        store = self._store(
            write.tensor, list(zip((groups, members), write.tensor.steps, strict=True)), "row_block", "{}"
        )
        return _Sum(f"sum{index}", self._inside(write.value, [self.rows]), self.columns.tile, store.format)
