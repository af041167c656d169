"""Prints a network as the C++ class `CpuModel`, whose sizes are arguments. The back end and `export` both use it."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from handgrad.backends.printers.equations import Names, formula
from handgrad.backends.printers.infix import Text, binary, call, negated, number
from handgrad.program.general import Cut, General
from handgrad.program.listing import Listing, Loop, Section, View, Write, is_narrow
from handgrad.program.recorder import ARITHMETIC, MOVES, Value
from handgrad.program.sizes import Symbol

_PURPOSES = {
    "forward": "The loss. What backward needs stays in the model.",
    "backward": "Every parameter's gradient, from what the last forward saved.",
    "step": "Forward and backward in one pass over the batch.",
}


def size_text(size: Any) -> str:
    return str(number(size, cpp=True))


def indented(lines: Iterable[str]) -> list[str]:
    return [f"    {line}" if line else "" for line in lines]


def print_shapes(general: General) -> str:
    """The structs that tell a caller which sizes and parameters there are."""
    derived = [
        f"{'Index' if size.is_whole else 'double'} {size.name} = {number(size, cpp=True, define=True)};"
        for size in general.derived_sizes
    ]
    shapes, y = general.net.matrix_shapes, general.recording.inputs.get("y")
    entries = [f'{{"{name}", {size_text(rows)}, {size_text(columns)}}},' for name, (rows, columns) in shapes.items()]
    members = [
        f"Index {', '.join(general.sizes)};",
        *derived,
        "",
        f"Index y_columns() const {{ return {size_text(y.shape[1]) if y else 0}; }}",
        f"Index x_columns() const {{ return {size_text(general.net.n)}; }}",
        "",
        "std::array<Shape, kParameters> parameter_shapes() const {",
        *indented(["return {{", *indented(entries), "}};"]),
        "}",
    ]
    counts = f"constexpr int kParameters = {len(shapes)}, kDropoutSites = {general.net.dropout_sites};"
    return "\n".join([counts, "", "struct Sizes {", *indented(members), "};", ""])


def headers(listings: Mapping[str, Listing]) -> list[str]:
    products = {step.op for listing in listings.values() for step in listing.products()}
    kernels = {"cpu/product.hpp": "product" in products, "cpu/groups.hpp": bool(products - {"product"})}
    return ["shape.hpp", "cpu/functions.hpp", "cpu/batch.hpp", "cpu/rowwise.hpp", *filter(kernels.get, kernels)]


def print_model(general: General, listings: Mapping[str, Listing]) -> str:
    names = Names(general)
    methods = [line for phase, listing in listings.items() for line in _Method(general, listing, names).lines(phase)]
    saved = [f"{names[value]}_" for value in listings["backward"].saved] if "backward" in listings else []
    members = ["Team team;", "Batch batch_;", *(["Scratch saved_;", f"Matrix {', '.join(saved)};"] if saved else [])]
    public = ["explicit CpuModel(Pool& pool) : team(pool) {}", "", *methods]
    return "\n".join(["class CpuModel {", "  public:", *indented(public), "  private:", *indented(members), "};", ""])


def _cut_text(axis: str, cut: Cut, size: Any) -> str:
    if cut == Cut(0, size):
        return ""
    return "." + str(call(f"cut_{axis}", size_text(cut.first), size_text(cut.length), *[cut.step] * (cut.step != 1)))


class _Method:
    """Each matrix is declared just before its first use, but outside the block if it outlives one."""

    def __init__(self, general: General, listing: Listing, names: Names) -> None:
        self.general, self.listing, self.names, self.batch = general, listing, names, general.batch
        self.code: dict[Section, list[str]] = {section: [] for section in Section}
        self.section = Section.WEIGHTS
        self.declared: dict[Any, str] = {}
        self.opening: list[str] = []
        self.results = {f"d{name}" for name in general.recording.grads}
        self.makes_saved = not listing.saved

    def lines(self, phase: str) -> list[str]:
        for section, steps in self.listing.sections.items():
            self.section = section
            for step in steps:
                self.code[self.section].append("")
                comments, lines = self._loop(step) if isinstance(step, Loop) else self._product(step)
                self.code[self.section] += [f"// {comment}" for comment in comments] + lines
        body = [*self.code[Section.WEIGHTS], "", *self._blocks(), *self.code[Section.TOTALS]]
        sites = [site for site in range(self.general.net.dropout_sites) if any(f"key{site}," in line for line in body)]
        body = [*(f"const DropoutKey key{site} = inputs.keys[{site}];" for site in sites), *self.opening, *body]
        if phase != "backward":
            body = ["float loss_value;", *body, "return loss_value;"]
        if any("saved_." in line for line in body):
            body.insert(0, "saved_.clear();")
        text = "\n".join(line for line in body if not line.strip().startswith("//"))
        sizes = [*self.general.sizes.values(), *self.general.derived_sizes]
        used = [size for size in sizes if re.search(rf"\b{size.name}\b", text)]
        copies = [f"const {'Index' if s.is_whole else 'float'} {s.name} = sizes.{s.name};" for s in used]
        arguments = "const Sizes& sizes, const Inputs& inputs" + ", const Matrix* gradients" * (phase != "forward")
        return [
            f"// {_PURPOSES[phase]}",
            f"{'void' if phase == 'backward' else 'float'} {phase}({arguments}) {{",
            *indented([*copies, "const Scratch::Scope scope(team.scratch);", *body]),
            "}",
            "",
        ]

    def _blocks(self) -> list[str]:
        shared, row = self.listing.floats(self.batch)
        first_row = ", first_row = block.top" * any("first_row" in line for line in self.code[Section.ROWS])
        return [
            f"const Index shared_floats = {_sum_text(shared)}, row_floats = {_sum_text(row)};",
            "batch_.for_each_block(team, inputs.x, shared_floats, row_floats, [&](Block& block) {",
            *indented(
                ["Team& team = *block.team;", f"const Index rows = block.rows{first_row};", *self.code[Section.ROWS]]
            ),
            "});",
        ]

    # Matrices

    def _declare(self, view: View, kind: str, name: str, text: str) -> str:
        is_outside = self.section == Section.ROWS and self.batch not in view.shape
        self.code[Section.WEIGHTS if is_outside else self.section].append(f"const {kind} {name} = {text};")
        return name

    def _dimensions(self, shape: tuple[Any, Any]) -> str:
        return ", ".join("rows" if size is self.batch else size_text(size) for size in shape)

    def _text(self, view: View) -> str:
        """An expression for the view."""
        is_named = view.value and view.value in self.names and self.listing.views.get(view.value) is view
        if view.source is None or is_named:
            return self._variable(view)
        return self._derived(view)

    def _derived(self, view: View) -> str:
        assert view.source is not None
        cuts = "".join(map(_cut_text, ("rows", "columns"), view.cuts, view.source.shape)) if view.cuts else ".T()"
        return self._text(view.source) + cuts

    def _variable(self, view: View) -> str:
        if view not in self.declared:
            self.declared[view] = self._first_use(view)
        return self.declared[view]

    def _first_use(self, view: View) -> str:
        assert view.value is not None
        name = view.name or self.names[view.value]
        if not view.name and self.listing.views.get(view.value) is not view:
            name = self.names.claim(view, f"{name}_place")
        elif not view.name and name in self.results:
            name = self.names.claim((view.value, "source"), f"{name}_source")
        if view.source:
            return self._declare(view, "Matrix", name, self._derived(view))
        layout = "matrix" if view.adjacent[1] else "columns"
        if view.home == "scratch":
            return self._declare(view, "Matrix", name, f"team.scratch.{layout}({self._dimensions(view.shape)})")
        parameters = list(self.general.recording.grads)
        if view.home == "saved":
            whole = f"{name}_"
            if self.makes_saved:
                self.opening.append(f"{whole} = saved_.{layout}({', '.join(map(size_text, view.shape))});")
        elif view.home == "result":
            whole = "Matrix(&loss_value, 1, 1)" if name == "loss" else f"gradients[{parameters.index(name[1:])}]"
        else:
            whole = f"inputs.parameters[{parameters.index(name)}]" if name in parameters else f"inputs.{name}"
        if self.batch in view.shape:
            return self._declare(view, "Matrix", name, f"block.rows_of({whole})")
        self.opening.append(f"const Matrix {name} = {whole};")
        return name

    def _output(self, view: View) -> str:
        is_batch_sum = self.section == Section.ROWS and self.batch not in view.shape
        return f"block.sum({self._text(view)})" if is_batch_sum else self._text(view)

    # Steps

    def _equation(self, value: Value) -> str:
        text = formula(value, self.names)
        return f"{self.names[value]} = {text}"

    def _product(self, value: Value) -> tuple[list[str], list[str]]:
        left, right = (self._text(self.listing.views[arg]) for arg in value.args)
        if value.op == "product" and self.section == Section.ROWS and self.batch not in value.args[1].shape:
            right = f"block.weights({right})"
        line = f"{value.op}(team, {left}, {right}, {self._output(self.listing.views[value])});"
        return [self._equation(value)], [line]

    def _loop(self, loop: Loop) -> tuple[list[str], list[str]]:
        read, computed = self.listing.body(loop)
        down = is_narrow(loop.shape) and not any(value.op in MOVES | {"dropout_keep"} for value in computed)
        body = _Body(loop, down, self.names, self._variable, self.listing.views)
        lines = body.lines(read, computed, "first_row" if self.section == Section.ROWS else "0")
        sums = "".join(f", {write.how}({self._output(write.view)})" for write in loop.writes if write.how != "store")
        shown = [value for value in computed if value in self.names and value.op != "number"]
        shown += [write.result for write in loop.writes if write.result not in read]
        comments = [self._equation(value) for value in dict.fromkeys(shown)] or ["A copy"]
        start = f"rowwise<{'kDown' if down else 'kAcross'}>(team, {self._dimensions(loop.shape)}, [=](Place at) {{"
        return comments, [start, *indented(lines), f"}}{sums});"]


def _sum_text(terms: Iterable[Any]) -> str:
    """Like terms are counted, and numbers added up."""
    symbols = Counter(term for term in terms if isinstance(term, Symbol))
    parts = [
        size_text(symbol) if times == 1 else f"{times} * {number(symbol, True).within(2)}"
        for symbol, times in symbols.items()
    ]
    constant = sum(term for term in terms if not isinstance(term, Symbol))
    return " + ".join([*parts, str(constant)] if constant or not parts else parts)


class _Body:
    """One place of a loop. The lanes of a matrix `h` are `h_ij`, of a column `h_i`, and of a row `h_j`."""

    def __init__(
        self, loop: Loop, down: bool, names: Names, variable: Callable[[View], str], views: Mapping[Value, View]
    ) -> None:
        self.loop, self.names, self.variable, self.views = loop, names, variable, views
        self.axis = 0 if down else 1  # along which the lanes run
        self.lanes: dict[Value, Text] = {}
        self.code: list[str] = []

    def lines(self, read: list[Value], computed: list[Value], top: str) -> list[str]:
        for value in read:
            view = self.views[value]
            how = "repeat" if value.shape[self.axis] == 1 else "load" if view.adjacent[self.axis] else "gather"
            self._define(value, call(how, self.variable(view), "at"))
        uses = Counter([*(arg for value in computed for arg in value.args), *(w.term for w in self.loop.writes)])
        for value in computed:
            self.lanes[value] = self._expression(value, top)
            if value.op != "number" and (value in self.names or uses[value] > 1):
                self._define(value, self._vector(value))
        self.code += map(self._store, (write for write in self.loop.writes if write.how == "store"))
        terms = [str(self._vector(write.term)) for write in self.loop.writes if write.how != "store"]
        return [*self.code, f"return Terms<{len(terms)}>{{{', '.join(terms)}}};"] if terms else self.code

    def _define(self, value: Value, text: Text) -> None:
        subscript = "".join(letter for letter, size in zip("ij", value.shape, strict=True) if size != 1) or "0"
        self.lanes[value] = Text(self.names.claim((value, "lanes"), f"{self.names[value]}_{subscript}"))
        self.code.append(f"const Lanes {self.lanes[value]} = {text};")

    def _store(self, write: Write) -> str:
        how = "store" if write.view.adjacent[self.axis] or write.view.shape[self.axis] == 1 else "scatter"
        return f"{call(how, self.variable(write.view), 'at', self._vector(write.term))};"

    def _vector(self, value: Value) -> Text:
        """An operator takes a float beside a vector, and a function does not."""
        return call("splat", self.lanes[value]) if value.op == "number" else self.lanes[value]

    def _expression(self, value: Value, top: str) -> Text:
        if value.op in ("+", "-", "*", "/"):
            return binary(value.op, *(self.lanes[arg] for arg in value.args))
        if value.op == "negate":
            return negated(self.lanes[value.args[0]])
        if value.op in ARITHMETIC:
            return call(value.op, *map(self._vector, value.args))
        if value.op in MOVES:
            function = "shift_rows" if value.op == "shift" else "roll_columns"
            return call(function, self.variable(self.views[value.args[0]]), "at", size_text(value.detail))
        if value.op == "dropout_keep":
            return call(value.op, f"key{value.detail[0]}", f"{value.detail[1]:#x}u", top, "at")
        if value.op == "column_index":
            return call(value.op, "at")
        if isinstance(value.detail, Symbol):
            return call("float", size_text(value.detail))
        literal = number(float(value.detail))
        return Text(f"{literal}f", literal.rank)
