"""Prints row-wise stages as C++ structs, which serve the CPU and CUDA alike, and lists the words that fill them.

No size, stride or non-trivial number is printed. Those are the struct's fields, so one build serves many sizes.
"""

from dataclasses import dataclass

from handgrad.backends.printers.expressions import Slots, arithmetic, value_names
from handgrad.precision import DTYPES
from handgrad.program.plan import Plan, Stage, Tensor
from handgrad.program.recorder import MOVES, Value
from handgrad_native.tiling import Grid
from handgrad_native.words import Word, float_word

_FUNCTIONS = {name: f"op::{name}({{}})" for name in ("exp", "log", "abs", "sigmoid", "tanh")} | {
    "if_positive": "op::if_positive({}, {}, {})"
}
_PARTS = {None: "Parts::kOne", "sum": "Parts::kSum", "max": "Parts::kMax"}


@dataclass(frozen=True)
class Call:
    """A printed stage, or with `operands`, one of the hand-written products."""

    kernel: str
    grid: Grid
    words: list[Word]
    operands: tuple[Tensor, Tensor] | None = None


def print_plan(plan: Plan[Grid], header: str) -> tuple[str, dict[str, list[Call]]]:
    """The source of all the plan's row-wise stages, and the calls of each phase."""
    slots, structs = Slots(plan), [f'#include "{header}"\n']
    calls: dict[str, list[Call]] = {}
    for phase, stages in plan.phases.items():
        calls[phase] = []
        for stage in stages:
            if stage.products:
                calls[phase] += _product_calls(stage, slots)
            else:
                printer = _StagePrinter(stage, slots)
                name = f"rowwise_{len(structs)}"
                structs.append(printer.source(name))
                calls[phase].append(Call(name, stage.tiling, printer.words))
    return "\n".join(structs), calls


def _tensor_words(tensor: Tensor, slots: Slots) -> list[Word]:
    start = slots.address(tensor.buffer, tensor.offset * DTYPES[tensor.buffer.dtype].itemsize)
    return [start, *tensor.broadcast_steps, tensor.parts, tensor.part_step]


def _product_calls(stage: Stage[Grid], slots: Slots) -> list[Call]:
    calls = []
    for write in stage.writes:
        a, b = stage.products[write.value]
        assert isinstance(a, Tensor)
        tensors = [word for tensor in (a, b, write.tensor) for word in _tensor_words(tensor, slots)]
        calls.append(Call(stage.kind, stage.tiling, [*stage.tiling.whole, *stage.tiling.block, *tensors], (a, b)))
    return calls


def _columns(tensor: Tensor) -> str:
    return {0: "Columns::kOne", 1: "Columns::kAdjacent"}.get(tensor.broadcast_steps[1], "Columns::kStrided")


class _StagePrinter:
    def __init__(self, stage: Stage[Grid], slots: Slots) -> None:
        self.stage, self.slots, self.names = stage, slots, value_names(stage)
        self.fields = ["Grid grid;"]
        self.words: list[Word] = [*stage.tiling.whole, *stage.tiling.block]

    def source(self, name: str) -> str:
        writes = self.stage.writes
        row_sums = [write for write in writes if write.how in ("row_sum", "row_max")]
        sums = row_sums + [write for write in writes if write.how == "column_sum"]
        self.fields.append(f"Tensor<float> sums[{len(sums) or 1}];")
        self.words += [word for write in sums for word in _tensor_words(write.tensor, self.slots)] or [0] * 5
        lines = [f"const Lanes {self.names[value]} = {self._expression(value)};" for value in self.stage.body]
        lines += [f"terms[{index}] = {self.names[write.value]};" for index, write in enumerate(sums)]
        lines += [
            f"store<{_columns(write.tensor)}>({self._tensor(write.tensor)}, at, {self.names[write.value]});"
            for write in writes
            if write.how == "store"
        ]
        maxima = sum(1 << index for index, write in enumerate(row_sums) if write.how == "row_max")
        return "\n".join(
            [
                f"struct Stage_{name} {{",
                f"    static constexpr int kRowSums = {len(row_sums)}, kColumnSums = {len(sums) - len(row_sums)};",
                f"    static constexpr unsigned kRowMaxima = {maxima};",
                *(f"    {field}" for field in self.fields),
                "\n    DEVICE void compute(Place at, Lanes* terms) const {",
                *(f"        {line}" for line in lines),
                "    }\n};",
                f"static_assert(sizeof(Stage_{name}) == 8 * {len(self.words)});",
                f"ROWWISE_KERNEL({name}, Stage_{name})\n",
            ]
        )

    def _field(self, kind: str, stem: str, words: list[Word]) -> str:
        name = f"{stem}_{len(self.fields)}"
        self.fields.append(f"{kind} {name};")
        self.words += words
        return name

    def _tensor(self, tensor: Tensor) -> str:
        buffer = tensor.buffer
        kind = "Tensor<float>" if buffer.dtype == "fp32" else "Tensor<Operand>"
        return self._field(
            kind, "scratch" if buffer.home == "arena" else buffer.name, _tensor_words(tensor, self.slots)
        )

    def _expression(self, value: Value) -> str:
        if tensor := self.stage.loads.get(value):
            arguments = [self._tensor(tensor), "at"]
            if value.op in MOVES:
                arguments += [
                    self._field("Index", "by", [value.detail]),
                    self._field("Index", "rows", [tensor.shape[0]]),
                ]
            function = {"shift": "load_shifted", "roll": "load_rolled"}.get(value.op, "load")
            return f"{function}<{_columns(tensor)}, {_PARTS[tensor.combine]}>({', '.join(arguments)})"
        if value.op == "number":
            if isinstance(value.detail, int) and abs(value.detail) <= 2:
                return f"splat({value.detail})"
            return f"splat({self._field('alignas(8) float', 'number', [float_word(value.detail)])})"
        if value.op == "column_index":
            return "column_index(at)"
        if value.op == "dropout_keep":
            site, threshold = value.detail
            star = "*" * self.slots.keys_in_memory
            key = star + self._field(f"alignas(8) DropoutKey{star}", "key", [self.slots.key(site)])
            return f"dropout_keep(at, {key}, {self._field('Index', 'threshold', [threshold])})"
        return arithmetic(value, self.names, _FUNCTIONS)
