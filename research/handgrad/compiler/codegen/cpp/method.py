"""Generates one phase as a C++ method, over the kernels of src/cpu."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

from handgrad.compiler.codegen.cpp.loop_body import LoopBody
from handgrad.compiler.codegen.cpp.shapes import indented, size_copies, size_text
from handgrad.compiler.codegen.equations import Names, cpp_cuts, formula, numpy_cuts
from handgrad.compiler.codegen.infix import number
from handgrad.compiler.cpu.general import General
from handgrad.compiler.cpu.listing import CodeSection, Listing, Loop, View, is_narrow
from handgrad.model import MOVES, VIEWS, Shape, Symbol, Value

_PURPOSES = {
    "forward": "The loss. What backward needs stays in the model.",
    "backward": "Every parameter's gradient, from what the last forward saved.",
    "step": "Forward and backward in one pass over the batch.",
}


def _sum_text(terms: Sequence[Any]) -> str:
    """Like terms are counted, and numbers added up."""
    symbols = Counter(term for term in terms if isinstance(term, Symbol))
    parts = [size_text(s) if k == 1 else f"{k} * {number(s, cpp=True).within()}" for s, k in symbols.items()]
    constant = sum(term for term in terms if not isinstance(term, Symbol))
    return " + ".join([*parts, str(constant)] if constant or not parts else parts)


class Method:
    """Each matrix is declared just before its first use."""

    def __init__(self, general: General, listing: Listing, names: Names, phase: str) -> None:
        self.general, self.listing, self.names, self.phase = general, listing, names, phase
        self.code: dict[CodeSection, list[str]] = {section: [] for section in CodeSection}
        self.section = CodeSection.WEIGHTS  # the one being generated
        self.opening: list[str] = []
        self._for_the_blocks: list[str] = []
        self._declared: dict[View, str] = {}

    def lines(self) -> list[str]:
        for section, steps in self.listing.sections.items():
            self.section = section
            for step in steps:
                self.code[section].append("")
                if isinstance(step, Loop):
                    read, computed = self.listing.body(step)
                    lines, equations = self.loop(step, read, computed), self.equations(step, read, computed)
                else:
                    lines, equations = [self.matmul(step)], [self._equation(step)]
                self.code[section] += [f"// {equation}" for equation in equations] + lines
        body = self.body()
        sites = sorted({int(site) for site in re.findall(r"(?<=[ ({]key)[0-9]+\b", "\n".join(body))})
        used = [f"const DropoutKey key{site} = inputs.keys[{site}];" for site in sites]
        gradients = "" if self.phase == "forward" else ", const Matrix* gradients"
        result = "void" if self.phase == "backward" else "float"
        return [
            f"// {_PURPOSES[self.phase]}",
            f"{result} {self.phase}(const Sizes& sizes, const Inputs& inputs{gradients}) {{",
            *indented([*size_copies(self.general, body), *used, *body]),
            "}",
            "",
        ]

    def equations(self, loop: Loop, read: list[Value], computed: list[Value]) -> list[str]:
        shown = [value for value in computed if value in self.names and value.op != "number"]
        shown += [write.result for write in loop.writes if write.result not in read]
        copies = [write for write in loop.writes if write.result in read]
        copied = [f"{self._place(write.view)} = {self._in_numpy(write.term)}" for write in copies]
        return [*map(self._equation, dict.fromkeys(shown)), *copied]

    def _in_numpy(self, value: Value) -> str:
        return str(formula(value, self.names)) if value.op in VIEWS else self.names[value]

    def _equation(self, value: Value) -> str:
        text, view = formula(value, self.names), self.listing.views.get(value)
        is_piece = view and view.source and value not in self.general.names
        return f"{self._place(view) if view and is_piece else self.names[value]} = {text}"

    def _place(self, view: View) -> str:
        """Writes the view in NumPy's notation."""
        if view.source is None:
            return self.variable(view)
        return self._place(view.source) + (numpy_cuts(view.cuts, view.source.shape) if view.cuts else ".T")

    def text(self, view: View) -> str:
        """Writes the view in C++."""
        is_named = view.value and view.value in self.names and self.listing.views.get(view.value) is view
        return self.variable(view) if view.source is None or is_named else self._from_source(view)

    def _from_source(self, view: View) -> str:
        assert view.source is not None
        return self.text(view.source) + (cpp_cuts(view.cuts, view.source.shape) if view.cuts else ".T()")

    def variable(self, view: View) -> str:
        if view not in self._declared:
            name = self._declared[view] = self._name(view)
            self.declare(view, name, self._from_source(view) if view.source else self._origin(view, name))
        return self._declared[view]

    def _name(self, view: View) -> str:
        assert view.value is not None
        if view.name:
            return view.name
        is_own = self.listing.views.get(view.value) is view
        is_named = view.value in self.general.names and view.value not in self.general.gradients.values()
        if is_own and (view.source is None or is_named):
            return self.names[view.value]
        is_read = is_own and view.value.op in VIEWS
        wish = self.names.stem(view.value) if is_read else f"{self.variable(view.memory)}_part"
        return self.names.claim((view.value, "view") if is_own else view, wish)

    def _origin(self, view: View, name: str) -> str:
        parameters = self.general.parameters
        if view.home == "input":
            return f"inputs.parameters[{parameters.index(name)}]" if name in parameters else f"inputs.{name}"
        if view.home == "result" and name != "loss":
            return f"gradients[{list(self.general.gradients).index(name)}]"
        if view.home != "saved":
            return self.new_matrix(view)
        if self.phase == "forward":
            self.opening.append(f"{name}_ = {self.new_matrix(view)};")
        return f"{name}_"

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
