"""Generates the class `CpuModel` for a network, over the kernels of src/cpu."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from handgrad.compiler.codegen.cpp.method import LoopBody, Method, class_lines, matmul_headers
from handgrad.compiler.codegen.cpp.shapes import functions_used, indented, size_text
from handgrad.compiler.codegen.equations import Names
from handgrad.compiler.codegen.infix import number
from handgrad.compiler.cpu.general import General
from handgrad.compiler.cpu.listing import CodeSection, Listing, Loop, View, is_narrow
from handgrad.model import Symbol, Value
from handgrad.model.primitives import MOVES, Function, Shape


def cpu_headers(listings: Mapping[str, Listing]) -> list[str]:
    matmuls = matmul_headers(listings, "cpu/matmul.hpp", "cpu/groups.hpp")
    return ["cpu/functions.hpp", "cpu/batch.hpp", "cpu/rowwise.hpp", *matmuls]


def generate_cpu_model(general: General, listings: Mapping[str, Listing]) -> str:
    names = Names(general)
    methods = [line for phase in listings for line in _CpuMethod(general, listings[phase], names, phase).lines()]
    saved = [f"Matrix {names[value]}_;" for listing in listings.values() for value in listing.saved]
    public = ["explicit CpuModel(ThreadPool& pool) : team(pool) {}", "", *methods]
    private = ["Team team;", "Batch batch_;", "Scratch saved_;", *saved]
    functions = [_on_each_lane(row) for row in functions_used(general) if not row.is_vectorized]
    return "\n".join([*functions, *class_lines("CpuModel", public, private)])


def _on_each_lane(row: Function) -> str:
    loop = ["for (int lane = 0; lane < kLanes; ++lane)", f"    x[lane] = {row.c.format('x[lane]')};", "return x;"]
    return "\n".join([f"INLINE Lanes {row.name}(Lanes x) {{", *indented(loop), "}", ""])


def _sum_text(terms: Sequence[Any]) -> str:
    """Like terms are counted, and numbers added up."""
    symbols = Counter(term for term in terms if isinstance(term, Symbol))
    parts = [size_text(s) if k == 1 else f"{k} * {number(s, cpp=True).within()}" for s, k in symbols.items()]
    constant = sum(term for term in terms if not isinstance(term, Symbol))
    return " + ".join([*parts, str(constant)] if constant or not parts else parts)


class _CpuMethod(Method):
    gradients_type = "Matrix"

    def __init__(self, general: General, listing: Listing, names: Names, phase: str) -> None:
        super().__init__(general, listing, names, phase)
        self._for_the_blocks: list[str] = []

    def _in_block(self, shape: Shape) -> bool:
        return self.general.batch in shape

    def _dimensions(self, shape: Shape) -> str:
        return ", ".join("rows" if size is self.general.batch else size_text(size) for size in shape)

    def new_matrix(self, view: View) -> str:
        layout = "matrix" if view.adjacent[1] else "columns"
        if view.home == "saved":
            return f"saved_.{layout}({', '.join(map(size_text, view.shape))})"
        return "Matrix(&loss_value, 1, 1)" if view.name else f"team.scratch.{layout}({self._dimensions(view.shape)})"

    def declare(self, view: View, name: str, text: str) -> None:
        """What outlives a block of rows is declared before the blocks."""
        if self._in_block(view.shape):
            lines, text = self.code[CodeSection.ROWS], f"block.rows_of({text})" if view.is_given else text
        elif view.is_given:
            lines = self.opening
        else:
            lines = self._for_the_blocks if self.section == CodeSection.ROWS else self.code[self.section]
        lines.append(f"const Matrix {name} = {text};")

    def _output(self, view: View) -> str:
        is_batch_sum = self.section == CodeSection.ROWS and not self._in_block(view.shape)
        return f"block.sum({self.text(view)})" if is_batch_sum else self.text(view)

    def matmul(self, value: Value) -> str:
        left, right = (self.text(self.listing.views[arg]) for arg in value.args)
        if value.op == "matmul" and self.section == CodeSection.ROWS and not self._in_block(value.args[1].shape):
            right = f"block.weights({right})"
        return f"{value.op}(team, {left}, {right}, {self._output(self.listing.views[value])});"

    def loop(self, loop: Loop, read: list[Value], computed: list[Value]) -> list[str]:
        down = is_narrow(loop.shape) and not any(value.op in MOVES | {"dropout_keep"} for value in computed)
        body = LoopBody(loop, 0 if down else 1, self.names, self.variable, self.listing.views)
        lines = body.lines(read, computed, "first_row" if self.section == CodeSection.ROWS else "0")
        sums = "".join(f", {write.how}({self._output(write.view)})" for write in loop.sums)
        start = f"rowwise<{'kDown' if down else 'kAcross'}>(team, {self._dimensions(loop.shape)}, [=](Place at) {{"
        return [start, *indented(lines), f"}}{sums});"]

    def body(self) -> list[str]:
        shared, row = self.listing.floats(self.general.batch)
        first_row = ", first_row = block.top" * any("first_row" in line for line in self.code[CodeSection.ROWS])
        block = [
            "Team& team = *block.team;",
            f"const Index rows = block.rows{first_row};",
            *self.code[CodeSection.ROWS],
        ]
        gives_loss = self.phase != "backward"
        inputs = (self.listing.views[value] for value in self.general.program.inputs.values())
        source = next((self._origin(view, view.name) for view in inputs if self._in_block(view.shape)), "")
        blocks = [
            *self._for_the_blocks,
            f"const Index shared_floats = {_sum_text(shared)}, row_floats = {_sum_text(row)};",
            f"batch_.for_each_block(team, {source}, shared_floats, row_floats, [&](Block& block) {{",
            *indented(block),
            "});",
        ]
        return [
            "const Scratch::Scope scope(team.scratch);",
            *["saved_.clear();"] * (self.phase == "forward"),
            *["float loss_value = 0;"] * gives_loss,
            *self.opening,
            *self.code[CodeSection.WEIGHTS],
            "",
            *blocks * bool(self.code[CodeSection.ROWS]),
            *self.code[CodeSection.TOTALS],
            *["return loss_value;"] * gives_loss,
        ]
