"""Generates one phase as a C++ method, and the bodies of its loops, for the CPU and the GPU alike."""

import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Mapping

from handgrad.compiler.codegen.cpp.shapes import indented, size_copies
from handgrad.compiler.codegen.equations import Names, cpp_cuts, formula, numpy_cuts
from handgrad.compiler.codegen.infix import Infix, binary, call, negated, number
from handgrad.compiler.cpu.general import General
from handgrad.compiler.cpu.listing import CodeSection, Listing, Loop, LoopWrite, View
from handgrad.model import ARITHMETIC, MOVES, VIEWS, Symbol, Value

_PURPOSES = {
    "forward": "The loss. What backward needs stays in the model.",
    "backward": "Every parameter's gradient, from what the last forward saved.",
    "step": "Forward and backward in one pass over the batch.",
}


def matmul_headers(listings: Mapping[str, Listing], for_matrices: str, for_groups: str) -> list[str]:
    """Returns those of the two headers that the listings' matmuls need."""
    ops = {step.op for listing in listings.values() for step in listing.matmuls()}
    return [header for header, used in ((for_matrices, "matmul" in ops), (for_groups, ops - {"matmul"})) if used]


def class_lines(name: str, public: list[str], private: list[str]) -> list[str]:
    return [f"class {name} {{", "  public:", *indented(public), "  private:", *indented(private), "};", ""]


class Method(ABC):
    """A subclass says how memory is taken and how a step starts. Each matrix is declared just before its first use."""

    gradients_type: str

    def __init__(self, general: General, listing: Listing, names: Names, phase: str) -> None:
        self.general, self.listing, self.names, self.phase = general, listing, names, phase
        self.code: dict[CodeSection, list[str]] = {section: [] for section in CodeSection}
        self.section = CodeSection.WEIGHTS  # the one being generated
        self.opening: list[str] = []
        self._declared: dict[View, str] = {}

    @abstractmethod
    def new_matrix(self, view: View) -> str:
        """Returns an expression that takes memory for a matrix whose home is "scratch" or "saved", or for the loss."""

    @abstractmethod
    def declare(self, view: View, name: str, text: str) -> None:
        """Puts the declaration where it belongs."""

    @abstractmethod
    def matmul(self, value: Value) -> str: ...

    @abstractmethod
    def loop(self, loop: Loop, read: list[Value], computed: list[Value]) -> list[str]: ...

    @abstractmethod
    def body(self) -> list[str]:
        """Puts the opening and the sections' code together."""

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
        gradients = "" if self.phase == "forward" else f", const {self.gradients_type}* gradients"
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


class LoopBody:
    """What a loop does at one place. The lanes of a matrix `h` are `h_ij`, of a column `h_i`, and of a row `h_j`."""

    def __init__(
        self, loop: Loop, axis: int | None, names: Names, variable: Callable[[View], str], views: Mapping[Value, View]
    ) -> None:
        """The lanes run along `axis`. With None there is one lane, so it does not matter how a matrix lies."""
        self.loop, self.axis, self.names, self.variable, self.views = loop, axis, names, variable, views
        self.lanes: dict[Value, Infix] = {}
        self.code: list[str] = []

    def lines(self, read: list[Value], computed: list[Value], top: str) -> list[str]:
        for value in read:
            view = self.views[value]
            is_repeated = self.axis is not None and value.shape[self.axis] == 1
            how = "repeat" if is_repeated else "load" if self._is_adjacent(view) else "gather"
            self._define(value, self.variable(view), call(how, self.variable(view), "at"))
        uses = Counter([*(arg for value in computed for arg in value.args), *(w.term for w in self.loop.writes)])
        for value in computed:
            self.lanes[value] = self._expression(value, top)
            if value.op != "number" and (value in self.names or uses[value] > 1):
                self._define(value, self.names[value], self._vector(value))
        self.code += map(self._store, (write for write in self.loop.writes if write.how == "store"))
        terms = [str(self._vector(write.term)) for write in self.loop.sums]
        return [*self.code, f"return Terms<{len(terms)}>{{{', '.join(terms)}}};"] if terms else self.code

    def _is_adjacent(self, view: View) -> bool:
        return self.axis is None or view.adjacent[self.axis] or view.shape[self.axis] == 1

    def _define(self, value: Value, name: str, text: Infix) -> None:
        subscript = "".join(letter for letter, size in zip("ij", value.shape, strict=True) if size != 1) or "0"
        self.lanes[value] = Infix(self.names.claim((value, "lanes"), f"{name}_{subscript}"))
        self.code.append(f"const Lanes {self.lanes[value]} = {text};")

    def _store(self, write: LoopWrite) -> str:
        how = "store" if self._is_adjacent(write.view) else "scatter"
        return f"{call(how, self.variable(write.view), 'at', self._vector(write.term))};"

    def _vector(self, value: Value) -> Infix:
        """An operator takes a float beside a vector, and a function does not."""
        return call("splat", self.lanes[value]) if value.op == "number" else self.lanes[value]

    def _expression(self, value: Value, top: str) -> Infix:
        if value.op in ("+", "-", "*", "/"):
            return binary(value.op, *(self.lanes[arg] for arg in value.args))
        if value.op == "negate":
            return negated(self.lanes[value.args[0]])
        if value.op in ARITHMETIC:
            return call(value.op, *map(self._vector, value.args))
        if value.op in MOVES:
            function = "shift_rows" if value.op == "shift" else "roll_columns"
            return call(function, self.variable(self.views[value.args[0]]), "at", number(value.detail, cpp=True))
        if value.op == "dropout_keep":
            return call(value.op, f"key{value.detail[0]}", f"{value.detail[1]:#x}u", top, "at")
        if value.op == "column_index":
            return call(value.op, "at")
        if isinstance(value.detail, Symbol):
            return call("float", number(value.detail, cpp=True))
        literal = number(float(value.detail))
        return Infix(f"{literal}f", literal.rank)
