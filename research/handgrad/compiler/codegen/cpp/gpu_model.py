"""Generates the class `GpuModel` for a network, over the kernels of src/cuda. Each step takes the whole batch."""

import itertools
from collections.abc import Mapping

from handgrad.compiler.codegen.cpp.method import LoopBody, Method, class_lines, matmul_headers
from handgrad.compiler.codegen.cpp.shapes import functions_used, indented, size_text
from handgrad.compiler.codegen.equations import Names
from handgrad.compiler.cpu.general import General
from handgrad.compiler.cpu.listing import Listing, Loop, View
from handgrad.model import Value


def gpu_headers(listings: Mapping[str, Listing]) -> list[str]:
    matmuls = matmul_headers(listings, "export/launch_matmul.cuh", "export/launch_groups.cuh")
    return ["export/launch_rowwise.cuh", *matmuls]


def generate_gpu_model(general: General, listings: Mapping[str, Listing]) -> str:
    names = Names(general)
    operands = {
        listing.views[arg].memory.value
        for listing in listings.values()
        for matmul in listing.matmuls()
        for arg in matmul.args[: 1 if matmul.op == "group_outer" else 2]
    }
    generators = [_GpuMethod(general, listings[phase], names, phase, operands) for phase in listings]
    methods = [line for generator in generators for line in generator.lines()]
    backward = generators[-1]
    saved = [f"{backward.type_of(backward.listing.views[v])} {names[v]}_;" for v in backward.listing.saved]
    private = ["Workspace forward_memory_, backward_memory_;", *saved]
    bodies = [line for generator in generators for line in generator.bodies]
    functions = [
        f"DEVICE float {row.name}(float x) {{ return {(row.cuda or row.c).format('x')}; }}\n"
        for row in functions_used(general)
    ]
    return "\n".join([*functions, *bodies, *class_lines("GpuModel", methods, private)])


def _is_row_major(view: View) -> bool:
    return view.source is None or _is_row_major(view.source) == bool(view.cuts)


class _GpuMethod(Method):
    gradients_type = "Matrix<float>"

    def __init__(
        self, general: General, listing: Listing, names: Names, phase: str, operands: set[Value | None]
    ) -> None:
        super().__init__(general, listing, names, phase)
        self._operands = operands
        self.bodies: list[str] = []  # nvcc takes no device lambda without a flag, so each loop's body is a struct

    def _element(self, view: View) -> str:
        memory = view.memory
        is_narrow = memory.name != "y" if memory.home == "input" else not memory.name and memory.value in self._operands
        return "Operand" if is_narrow else "float"

    def type_of(self, view: View) -> str:
        return f"Matrix<{self._element(view)}>"

    def new_matrix(self, view: View) -> str:
        return f"memory.matrix<{self._element(view)}>({', '.join(map(size_text, view.shape))})"

    def declare(self, view: View, name: str, text: str) -> None:
        lines = self.opening if view.is_given else self.code[self.section]
        lines.append(f"const {self.type_of(view)} {name} = {text};")

    def matmul(self, value: Value) -> str:
        views = [self.listing.views[matrix] for matrix in (*value.args, value)]
        layouts = ", ".join("kRowMajor" if _is_row_major(view) else "kColumnMajor" for view in views[:2])
        function = f"matmul<{layouts}>" if value.op == "matmul" else f"start_{value.op}"
        return f"{function}(memory, {', '.join(map(self.text, views))});"

    def loop(self, loop: Loop, read: list[Value], computed: list[Value]) -> list[str]:
        fields: dict[str, str] = {}

        def field(view: View) -> str:
            fields[self.variable(view)] = self.type_of(view)
            return self.variable(view)

        lines = LoopBody(loop, None, self.names, field, self.listing.views).lines(read, computed, "0")
        fields |= {size.name: "Index" for size in self.general.sizes_in(lines)}
        fields |= {f"key{value.detail[0]}": "DropoutKey" for value in computed if value.op == "dropout_keep"}
        name = self.names.claim(loop, f"Make_{self.variable(loop.writes[0].view.memory)}")
        fields = dict(sorted(fields.items(), key=lambda named: ("Matrix" not in named[1], named[1])))
        runs = itertools.groupby(fields, fields.get)
        operator = f"DEVICE {f'Terms<{len(loop.sums)}>' if loop.sums else 'void'} operator()(Place at) const {{"
        members = [*(f"{kind} {', '.join(run)};" for kind, run in runs), "", operator, *indented(lines), "}"]
        sums = "".join(f", {write.how}({self.text(write.view)})" for write in loop.sums)
        comments = [f"// {equation}" for equation in self.equations(loop, read, computed)]
        self.bodies += [*comments, f"struct {name} {{", *indented(members), "};", ""]
        return [f"rowwise(memory, {', '.join(map(size_text, loop.shape))}, {name}{{{', '.join(fields)}}}{sums});"]

    def body(self) -> list[str]:
        start = f"Workspace& memory = {self.phase}_memory_.rewound();"
        last = ["return download(loss)[0];"] if self.phase == "forward" else []
        return [start, *self.opening, *itertools.chain(*self.code.values()), *last]
