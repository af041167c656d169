"""Cuts a program into passes that need one block of a wide layer's columns at a time.

A matrix of weights is held in blocks of columns, and any other value whole. A value follows such blocks, or those of a
wide matmul, along its sharding axis. A pass computes its targets window by window along that axis.
These values are stored, and each is the target of one pass. All others are computed inside the pass that needs them.

1. What forward saved, and what is asked for.
2. The left operand of a matmul, since every block needs all of it.
3. A sum or a matmul that runs over a sharding axis. It is added up window by window.
4. A value whose sharding axis the next op cannot follow.
5. A sum or a matmul that would otherwise be computed twice.
"""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from handgrad.compiler.lowering import scoring_program, step_program
from handgrad.compiler.offload.windows import OUTPUTS, SUMMED, Axis, Window, blocks_of, length, operand_axes
from handgrad.model import MATMULS, SUMS, Network, Precision, Program, Shape, Value, base, needed


@dataclass
class Pass:
    width: int | None  # of the sharding axis; with None, the pass is one task on whole values
    targets: list[Window] = field(default_factory=list)
    body: dict[Window, None] = field(default_factory=dict)  # what it computes, each after its operands
    reads: dict[Window, None] = field(default_factory=dict)  # inputs, and the targets of earlier passes
    frees: list[Value] = field(default_factory=list)  # stored values that no later pass reads


@dataclass(frozen=True)
class Passes:
    passes: list[Pass]
    rows: int
    columns: int  # of a block
    cut_names: frozenset[str]  # the parameters of more than one block
    narrow: frozenset[Value]  # stored in the type of operands, where all else is fp32
    rescaled: frozenset[Value]  # in fp16, the gradients that a matmul scales to their own size before it rounds them

    def blocks(self, width: int | None) -> list[range]:
        return blocks_of(width or 1, self.columns)

    def is_cut(self, value: Value) -> bool:
        """Whether it is a parameter of several blocks, or the gradient of one."""
        return value.op in ("input", "total") and value.detail in self.cut_names

    def is_block(self, value: Value, axis: Axis) -> bool:
        """Whether this window is an array of its own."""
        return axis == 1 and self.is_cut(value)

    def needed_blocks(self, value: Value, axis: Axis, task: int) -> range:
        """Returns the blocks of a parameter, or of its gradient, that a task of a pass needs for this window."""
        if self.is_block(value, axis):
            return range(task, task + 1)
        return range(-(-value.shape[1] // self.columns) if self.is_cut(value) else 1)


def is_matrix(shape: Shape) -> bool:
    """A vector of weights is small, so it stays whole, and on the GPU."""
    return min(shape) > 1


def block_width(shape: Shape, columns: int) -> int:
    return min(columns, shape[1]) if is_matrix(shape) else shape[1]


def step_passes(net: Network, rows: int, precision: Precision, columns: int, recomputes: bool) -> Passes:
    """Returns the passes of a step, whose totals are "loss" and each parameter's gradient."""
    program = step_program(net, rows, precision)
    dropped = _dropped(program) if recomputes else set()
    shared = {*program.inputs.values(), *(set(program.saved) - dropped if dropped else program.forward)}
    copies: dict[Value, Value] = {}

    def in_backward(value: Value) -> Value:
        """Backward works on copies of what forward has dropped. Each copy is made when it is first needed."""
        if value not in shared and value not in copies:
            copies[value] = replace(value, args=tuple(map(in_backward, value.args)))
        return copies.get(value, value)

    for value in program.backward:
        in_backward(value)
    totals = [_output("total", "loss", program.outputs["loss"])]
    totals += [_output("total", name, in_backward(program.outputs[name])) for name in net.shapes]
    saved = {*program.saved, *(copies.get(value, value) for value in program.saved)}
    values = _needed([*program.forward, *copies.values()], totals)
    for_loss = set(needed(program.values, [program.outputs["loss"]]))
    gradients = {copies.get(value, value) for value in program.values if value.args and value not in for_loss}
    tied = program.tied | {copies.get(value, value) for value in program.tied}
    return _Cutter(net, values, saved, rows, columns).run(gradients if precision.operand == "fp16" else set(), tied)


def scoring_passes(net: Network, rows: int, columns: int) -> Passes:
    """Returns the passes of scoring, whose results are each row's "losses", and the network's "out"."""
    program = scoring_program(net, rows)
    results = [_output("result", name, value) for name, value in program.outputs.items()]
    return _Cutter(net, _needed(program.values, results), set(), rows, columns).run(set(), program.tied)


def _output(op: str, name: str, value: Value) -> Value:
    return Value(op, (value,), value.shape, name)


def _needed(values: Iterable[Value], outputs: list[Value]) -> list[Value]:
    """Returns the values that the outputs depend on, in order, with each output right after its operand."""
    return needed((each for value in values for each in (value, *(o for o in outputs if o.args[0] is value))), outputs)


def _dropped(program: Program) -> set[Value]:
    """Of L saved matrices, every √L-th is kept, and so is the last stretch, which backward needs at once."""
    wide = [value for value in program.forward if value in program.saved and value.shape[1] > 1]
    stretch = math.isqrt(max(len(wide) - 1, 0)) + 1
    last_start = (len(wide) - 1) // stretch * stretch
    return {value for place, value in enumerate(wide[:last_start], start=1) if place % stretch}


class _Cutter:
    def __init__(self, net: Network, values: list[Value], saved: set[Value], rows: int, columns: int) -> None:
        self.values, self.rows, self.columns = values, rows, columns
        self.cut_names = {name for name, shape in net.matrix_shapes.items() if is_matrix(shape) and shape[1] > columns}
        self.lefts = {base(value.args[0]) for value in values if value.op == "matmul"}
        self.stored = {v for v in values if v in saved or v in self.lefts or v.op in OUTPUTS or v.op == "input"}
        self.shard_axes: dict[Value, Axis] = {}

    def run(self, rescaled: set[Value], tied: set[Value]) -> Passes:
        while True:
            for value in self.values:
                self.shard_axes[value] = self._shard_axis(value)
            passes = self._grouped()
            if not (repeated := self._repeated(passes)):
                break
            self.stored.add(repeated)
        last_readers = {value: each for each in passes for value, _ in (*each.targets, *each.reads)}
        for value, reader in last_readers.items():
            if value.op != "input" and value.op not in OUTPUTS:
                reader.frees.append(value)
        narrow = {v for v in self.lefts - rescaled - tied if v.op != "input" and self.shard_axes[v] != SUMMED}
        return Passes(
            passes, self.rows, self.columns, frozenset(self.cut_names), frozenset(narrow), frozenset(rescaled)
        )

    def _shard_axis(self, value: Value) -> Axis:
        """Finds the value's sharding axis, and stores what sums over it or cannot follow it (rules 3 and 4)."""
        is_cut = value.op in ("input", "total") and value.detail in self.cut_names
        args = value.args
        shard_axes = [self.shard_axes[arg] if arg.op == "input" or arg not in self.stored else None for arg in args]
        if any(shard_axis is not None for shard_axis in shard_axes):
            for axis in (1,) if is_cut else (1, 0, SUMMED):
                axes = operand_axes(value, axis)
                if axes and all(has in (None, needs) for has, needs in zip(shard_axes, axes, strict=True)):
                    if axis == SUMMED:
                        self.stored.add(value)
                    return axis
            self.stored.update(arg for arg, shard_axis in zip(args, shard_axes, strict=True) if shard_axis is not None)
        return 1 if is_cut or (value.op == "matmul" and value.shape[1] > self.columns) else None

    def _grouped(self) -> list[Pass]:
        """A target joins the pass before it, if it has that width and needs none of its targets."""
        passes: list[Pass] = []
        for value in self.values:
            if value in self.stored and value.op != "input":
                axis = self.shard_axes[value]
                own = Pass(None if axis is None else length(value, axis), [(value, axis)])
                self._include(own, value, axis)
                last = passes[-1] if passes else None
                if last and last.width == own.width and not {v for v, _ in last.targets} & {v for v, _ in own.reads}:
                    last.targets += own.targets
                    last.body |= own.body
                    last.reads |= own.reads
                else:
                    passes.append(own)
        return passes

    def _include(self, into: Pass, value: Value, axis: Axis) -> None:
        axes = operand_axes(value, axis)
        for window in [(value, None)] if axes is None else zip(value.args, axes, strict=True):
            if window[0] in self.stored and window[0] is not value:
                into.reads[window] = None
            elif window not in into.body:
                self._include(into, *window)
        into.body[value, axis] = None

    def _repeated(self, passes: list[Pass]) -> Value | None:
        """Returns the last sum or matmul that is computed twice. Once it is stored, earlier ones may not repeat."""
        times: Counter[Value] = Counter()
        for each in passes:
            for value, axis in each.body:
                if value.op in MATMULS | SUMS and value not in self.stored and operand_axes(value, axis):
                    times[value] += 2 if each.width and axis is None else 1
        return next((value for value in reversed(self.values) if times[value] > 1), None)
