"""Prints one phase as a C++ method. A subclass says how memory is taken and how a step is started."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping

from handgrad.compiler.codegen.cpp.shapes import indented, size_copies
from handgrad.compiler.codegen.equations import Names, cpp_cuts, formula, numpy_cuts
from handgrad.compiler.cpu.general import General
from handgrad.compiler.cpu.listing import Listing, Loop, Section, View
from handgrad.model.ir import Value
from handgrad.model.primitives import VIEWS

_PURPOSES = {
    "forward": "The loss. What backward needs stays in the model.",
    "backward": "Every parameter's gradient, from what the last forward saved.",
    "step": "Forward and backward in one pass over the batch.",
}


def matmul_headers(listings: Mapping[str, Listing], for_matrices: str, for_groups: str) -> list[str]:
    """Those of the two that the listings' matmuls need."""
    ops = {step.op for listing in listings.values() for step in listing.matmuls()}
    return [header for header, used in ((for_matrices, "matmul" in ops), (for_groups, ops - {"matmul"})) if used]


def class_lines(name: str, public: list[str], private: list[str]) -> list[str]:
    return [f"class {name} {{", "  public:", *indented(public), "  private:", *indented(private), "};", ""]


class Method(ABC):
    """Each matrix is declared just before the step that first uses it."""

    gradients_type: str

    def __init__(self, general: General, listing: Listing, names: Names, phase: str) -> None:
        self.general, self.listing, self.names, self.phase = general, listing, names, phase
        self.code: dict[Section, list[str]] = {section: [] for section in Section}
        self.section = Section.WEIGHTS  # the one being printed
        self.opening: list[str] = []
        self._declared: dict[View, str] = {}

    @abstractmethod
    def new_matrix(self, view: View) -> str:
        """An expression that takes memory for a matrix whose home is "scratch" or "saved", or for the loss."""

    @abstractmethod
    def declare(self, view: View, name: str, text: str) -> None:
        """Puts the declaration where it belongs."""

    @abstractmethod
    def matmul(self, value: Value) -> str: ...

    @abstractmethod
    def loop(self, loop: Loop, read: list[Value], computed: list[Value]) -> list[str]: ...

    @abstractmethod
    def body(self) -> list[str]:
        """The opening and the sections' code, put together."""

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
        return [
            *map(self._equation, dict.fromkeys(shown)),
            *(f"{self._place(write.view)} = {self._in_numpy(write.term)}" for write in copies),
        ]

    def _in_numpy(self, value: Value) -> str:
        return str(formula(value, self.names)) if value.op in VIEWS else self.names[value]

    def _equation(self, value: Value) -> str:
        text, view = formula(value, self.names), self.listing.views.get(value)
        is_piece = view and view.source and value not in self.general.names
        return f"{self._place(view) if view and is_piece else self.names[value]} = {text}"

    def _place(self, view: View) -> str:
        """In NumPy's notation."""
        if view.source is None:
            return self.variable(view)
        return self._place(view.source) + (numpy_cuts(view.cuts, view.source.shape) if view.cuts else ".T")

    def text(self, view: View) -> str:
        """An expression for the view."""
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
