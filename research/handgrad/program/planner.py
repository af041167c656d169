"""Cuts a recording into stages. It follows fixed rules, and neither searches nor rewrites.

1. A product starts a stage of its own, after all the stages so far. Its operands are in memory.
2. Elementwise work on what a stage holds in registers stays in that stage: it is the product's *ending*.
3. A sum along a row stays in registers too if the row fits one tile. Any other sum is written in parts, which a
   later stage adds up as it reads them.
4. Elementwise work that depends only on memory belongs to no stage: whichever stage needs it computes it.
5. What a later stage needs from an earlier one's registers is stored: the value that forward saved, if it follows
   from one, or else the value itself.

On a target that does not fuse, products and sums always go to memory, so rules 2 and 5 never apply.
"""

from dataclasses import dataclass
from typing import Generic, Literal

from handgrad.precision import Precision
from handgrad.program import arena
from handgrad.program.plan import Buffer, Plan, Stage, StageKind, Target, Tensor, TilingT, Write
from handgrad.program.recorder import ELEMENTWISE, MOVES, ROW_REDUCTIONS, VIEWS, Recording, Shape, Value

# A saved value of this many columns or more is held in the operand type. A narrower one costs little in fp32, and
# has too few columns for its rounding errors to average out.
_WIDE = 64
_ROW_ALIGNMENT = 16  # elements; the rows of our own buffers start where vector loads can


@dataclass(frozen=True)
class _Copy:
    tensor: Tensor
    level: int  # the first level that can read it


def plan(recording: Recording, precision: Precision, target: Target[TilingT], split: bool) -> Plan[TilingT]:
    """The plan of a whole step, or if `split`, of a forward and a backward pass that run apart."""
    return _Planner(recording, precision, target).run(split)


class _Planner(Generic[TilingT]):
    def __init__(self, recording: Recording, precision: Precision, target: Target[TilingT]) -> None:
        self.recording, self.target, self.operand = recording, target, precision.operand
        self.stages: list[Stage[TilingT]] = []
        self.floor = 0  # the lowest level open to new work
        self.copies: dict[Value, list[_Copy]] = {}
        self.homes: dict[Value, Stage[TilingT]] = {}  # the stage whose registers hold a value
        self.levels: dict[Value, int] = {}  # the first level that can compute an elementwise value or a row's sum
        self.from_parts: set[Value] = set()  # values that add up parts each time they are computed
        self.scratch_count = 0
        self.inputs = {
            name: self._dense(name, name, "fp32" if name == "y" else self.operand, value.shape)
            for name, value in recording.inputs.items()
        }
        self.outputs = {"loss": recording.loss, **recording.grads}
        self.results = {
            name: self._dense(name if name == "loss" else f"d{name}", "results", "fp32", value.shape)
            for name, value in self.outputs.items()
        }
        for name, value in recording.inputs.items():
            self.copies[value] = [_Copy(self.inputs[name], 0)]

    def run(self, split: bool) -> Plan[TilingT]:
        for value in self.recording.forward:
            self._place(value)
        if split:
            self._store_results(["loss"])
        backward_level = self.floor = self._next_level() if split else 0
        for value in self.recording.backward:
            self._place(value)
        self._store_results(list(self.recording.grads if split else self.outputs))
        # Last to first, since a stage may ask an earlier one to store a value.
        for stage in sorted(self.stages, key=lambda stage: -stage.level):
            for write in stage.writes:
                self._include(stage, write.value)
        stages = sorted((stage for stage in self.stages if stage.writes), key=lambda stage: stage.level)
        forward = [stage for stage in stages if stage.level < backward_level]
        results = {name: tensor.buffer for name, tensor in self.results.items()}
        return Plan(
            phases={"forward": forward, "backward": stages[len(forward) :]} if split else {"step": stages},
            inputs={name: tensor.buffer for name, tensor in self.inputs.items()},
            results=results,
            arena_bytes=arena.place_by_lifetime(arena.lifetimes(stages, backward_level)),
            results_bytes=arena.place_in_order(results.values()),
        )

    # Giving each op call its place

    def _place(self, value: Value) -> None:
        """Views and joins need no place: they take one when something reads them."""
        if value.op in ELEMENTWISE:
            self._place_elementwise(value)
        elif value.op in ROW_REDUCTIONS or value.op == "column_sum":
            self._place_sum(value)
        elif value.op == "product" and value.detail == 0:
            siblings = [v for v in value.recorder.calls.values() if v.op == "product" and v.args == value.args]
            self._place_products("product", siblings, depth=value.args[0].shape[1])
        elif value.op == "group_dot":
            self._place_products("group_dot", [value], depth=value.args[1].shape[1])
        elif value.op == "group_outer":
            self._place_group_outer(value)

    def _place_elementwise(self, value: Value) -> None:
        levels = [self.floor]
        for arg in value.args:
            if arg.shape != value.shape and not self.target.fuses and self._adds_parts(arg):
                levels.append(self._in_memory(arg, "fp32").level)  # add up once, not again for every element
                continue
            levels.append(self._level(arg))
            if self._adds_parts(arg):
                self.from_parts.add(value)
        level = max(levels)
        homes = list({self.homes[arg] for arg in value.args if arg in self.homes and self.homes[arg].level == level})
        if len(homes) == 1 and value.shape in (homes[0].shape, (homes[0].shape[0], 1)):
            self.homes[value] = homes[0]
        elif homes:
            level += 1
        self.levels[value] = level

    def _place_sum(self, value: Value) -> None:
        stage = self._stage_for(value.args[0])
        if value.op == "column_sum":
            self._write_parts(stage, value.op, value.args[0], value, stage.tiling.row_blocks)
        elif self.target.fuses and stage.tiling.column_blocks == 1:
            self.homes[value], self.levels[value] = stage, stage.level
        else:
            self._write_parts(stage, value.op, value.args[0], value, stage.tiling.column_blocks)

    def _place_products(self, kind: StageKind, values: list[Value], depth: int) -> None:
        dtypes = (self.operand, "fp32" if kind == "group_outer" else self.operand)
        operands = [self._in_memory(arg, dtypes[index % 2]).tensor for index, arg in enumerate(values[0].args)]
        stage = self._new_stage(kind, self._next_level(), values[0].shape, depth, len(values))
        for value, a, b in zip(values, operands[0::2], operands[1::2], strict=True):
            stage.products[value] = (a, b)
            result = next((self.results[name] for name, output in self.outputs.items() if output is value), None)
            if self._takes_ending(stage):
                self.homes[value], self.levels[value] = stage, stage.level
            elif result and stage.tiling.depth_blocks == 1:
                self._write(stage, "store", value, value, result)
            else:
                self._write_parts(stage, "store", value, value, stage.tiling.depth_blocks)

    def _place_group_outer(self, value: Value) -> None:
        """It joins the stage that made dz if that stage still holds the same groups of x whole."""
        x, dz = value.args
        stage = self.homes.get(dz)
        if (
            stage is not None
            and stage.kind == "group_dot"
            and stage.level >= self.floor
            and dz.shape == stage.shape
            and next(iter(stage.products)).args[0] is x
            and stage.tiling.depth >= stage.depth
        ):
            self._write_parts(stage, "group_outer", dz, value, stage.tiling.row_blocks)
        else:
            self._place_products("group_outer", [value], depth=x.shape[0])

    def _store_results(self, names: list[str]) -> None:
        """Results that only need adding up all wait for the last level, which makes them one launch."""
        pieces = [piece for name in names for piece in _pieces(self.outputs[name], self.results[name])]
        pieces = [(v, tensor) for v, tensor in pieces if all(c.tensor != tensor for c in self.copies.get(v, []))]
        last = max((self._level(value) for value, _ in pieces if value not in self.homes), default=0)
        for value, tensor in pieces:
            self._stage_for(value, last).writes.append(Write("store", value, tensor))

    # Stages

    def _next_level(self) -> int:
        return max([self.floor, *(stage.level + 1 for stage in self.stages)])

    def _new_stage(self, kind: StageKind, level: int, shape: Shape, depth: int = 1, count: int = 0) -> Stage[TilingT]:
        self.stages.append(Stage(kind, level, shape, depth, self.target.tile(kind, shape, depth, count)))
        return self.stages[-1]

    def _takes_ending(self, stage: Stage[TilingT]) -> bool:
        return self.target.fuses and stage.kind in ("product", "group_dot") and stage.tiling.depth_blocks == 1

    def _stage_for(self, value: Value, earliest: int = 0) -> Stage[TilingT]:
        """The stage that is to store `value` or sum it."""
        if value in self.homes and self.homes[value].level >= self.floor:
            return self.homes[value]
        level = max(self._level(value), self.floor, earliest)
        for stage in self.stages:
            if (stage.level, stage.shape) == (level, value.shape) and (not stage.products or self._takes_ending(stage)):
                return stage
        return self._new_stage("rowwise", level, value.shape)

    def _level(self, value: Value) -> int:
        if value in self.levels:
            return self.levels[value]
        return self._in_memory(value.args[0] if value.op in MOVES else value).level

    def _adds_parts(self, value: Value) -> bool:
        if value in self.copies:
            return all(copy.tensor.combine for copy in self.copies[value])
        return self._adds_parts(value.args[0]) if value.op in VIEWS else value in self.from_parts

    # Memory

    def _in_memory(self, value: Value, whole_as: str | None = None) -> _Copy:
        """A copy of `value`, stored now if there is none. With `whole_as`, it has that type and is not in parts."""
        for copy in self.copies.get(value, []):
            if whole_as is None or (copy.tensor.buffer.dtype == whole_as and not copy.tensor.combine):
                return copy
        if value.op in VIEWS:
            source = self._in_memory(value.args[0], whole_as)
            return _Copy(_viewed(value, source.tensor), source.level)
        tensor, level = self._scratch(value.shape, whole_as or "fp32"), 0
        for piece, place in _pieces(value, tensor):
            stage = self._stage_for(piece)
            stage.writes.append(Write("store", piece, place))
            level = max(level, stage.level + 1)
        self.copies.setdefault(value, []).append(_Copy(tensor, level))
        return self.copies[value][-1]

    def _write(self, stage: Stage[TilingT], how: str, source: Value, result: Value, tensor: Tensor) -> None:
        stage.writes.append(Write(how, source, tensor))
        self.copies.setdefault(result, []).append(_Copy(tensor, stage.level + 1))

    def _write_parts(self, stage: Stage[TilingT], how: str, source: Value, result: Value, parts: int) -> None:
        tensor = self._scratch(result.shape, "fp32", parts, "max" if how == "row_max" else "sum")
        self._write(stage, how, source, result, tensor)

    def _scratch(
        self, shape: Shape, dtype: str, parts: int = 1, combine: Literal["sum", "max"] | None = None
    ) -> Tensor:
        rows, columns = shape
        pitch = 1 if columns == 1 else -(-columns // _ROW_ALIGNMENT) * _ROW_ALIGNMENT
        self.scratch_count += 1
        buffer = Buffer(f"t{self.scratch_count}", "arena", dtype, parts * rows * pitch)
        return Tensor(buffer, shape, (pitch, 1), parts=parts, part_step=rows * pitch, combine=combine)

    @staticmethod
    def _dense(name: str, home: str, dtype: str, shape: Shape) -> Tensor:
        return Tensor(Buffer(name, home, dtype, shape[0] * shape[1]), shape, (shape[1], 1))

    # Filling in what each stage loads and computes

    def _include(self, stage: Stage[TilingT], value: Value) -> None:
        if value in stage.body:
            return
        home = self.homes.get(value)
        if home and home is not stage and not self._readable(value, stage) and not self._follows(value, stage):
            dtype = self.operand if value in self.recording.saved and value.shape[1] >= _WIDE else "fp32"
            self._write(home, "store", value, value, self._scratch(value.shape, dtype))
        if tensor := self._readable(value.args[0] if value.op in MOVES else value, stage):
            stage.loads[value] = tensor
        elif value not in stage.products:
            for arg in value.args:
                self._include(stage, arg)
        stage.body.append(value)

    def _follows(self, value: Value, stage: Stage[TilingT]) -> bool:
        """Whether `stage` can compute an unsaved `value` from memory and from saved values."""
        if value in self.recording.saved or value.op not in ELEMENTWISE:
            return False
        return all(
            arg not in self.homes
            or arg in self.recording.saved
            or self._readable(arg, stage)
            or self._follows(arg, stage)
            for arg in value.args
        )

    def _readable(self, value: Value, stage: Stage[TilingT]) -> Tensor | None:
        """The best copy of `value` that exists when `stage` runs: whole before parts, fp32 before 16 bits."""
        if value.op in VIEWS:
            source = self._readable(value.args[0], stage)
            return source and _viewed(value, source)
        ready = [copy.tensor for copy in self.copies.get(value, []) if copy.level <= stage.level]
        return min(ready, key=lambda tensor: (bool(tensor.combine), tensor.buffer.dtype != "fp32"), default=None)


def _viewed(view: Value, source: Tensor) -> Tensor:
    return source.T if view.op == "transpose" else source.cut(*view.detail)


def _pieces(value: Value, tensor: Tensor) -> list[tuple[Value, Tensor]]:
    """What to store where, so that `tensor` holds `value`. Joins and transposes move the destination instead."""
    if value.op == "transpose":
        return _pieces(value.args[0], tensor.T)
    if value.op != "join":
        return [(value, tensor)]
    pieces, start = [], 0
    for piece in value.args:
        ranges = [range(size) for size in piece.shape]
        ranges[value.detail] = range(start, start + piece.shape[value.detail])
        pieces += _pieces(piece, tensor.cut(*ranges))
        start += piece.shape[value.detail]
    return pieces
