"""The members of `CpuModel` and `GpuModel` that depend on the network, and the GPU's kernel for each loop."""

import itertools
import re
import textwrap
from collections.abc import Callable, Iterable
from typing import Any

from handgrad.compiler.export.python import rows_of
from handgrad.compiler.export.statements import Loop, Matmul, Statement, Statements, size_text

_WIDTH, _CODE = 120, 72  # of a line, and of the code before a comment


def listed(opening: str, items: Iterable[str], closing: str, indent: int = 4) -> list[str]:
    """Writes a list of C++ items over as many lines as it needs, each under the first."""
    rows = [", ".join(row) for row in rows_of(items, _WIDTH - indent - len(opening) - len(closing) + 2)]
    text = opening + f",\n{' ' * len(opening)}".join(rows) + closing
    return text.splitlines() if rows else []


def _wrapped(expression: str, width: int) -> list[str]:
    """Breaks a line before the sides of a `?:` if that is enough, and else outside short brackets."""
    if len(expression) <= width:
        return [expression]
    sides = re.split(r" (?=: )", expression)
    if all(len(side) + 7 <= width and side.count("(") == side.count(")") for side in sides):
        return [sides[0], *(f"       {side}" for side in sides[1:])]
    whole = re.sub(r"\((?:[^()]|\([^()]*\)){0,60}\)", lambda element: element[0].replace(" ", "\0"), expression)
    lines = textwrap.wrap(whole, width, subsequent_indent=" " * 7, break_long_words=False)
    return [line.replace("\0", " ") for line in lines]


def _loop_lines(loop: Loop, indent: int) -> list[str]:
    indices = ", ".join(f"int {index}" if re.search(rf"\b{index}\b", loop.term) else "int" for index in "ij")
    opening = f"{loop.function}({', '.join(filter(None, (loop.out, loop.count)))}, [&]({indices}) {{"
    if len(line := f"{opening} return {loop.term}; }});") <= _WIDTH - indent:
        return [line]
    return [opening, *(f"    {line}" for line in _wrapped(f"return {loop.term};", _WIDTH - indent - 4)), "});"]


def _commented(statements: list[Statement], lines: Callable[[Any], list[str]]) -> list[str]:
    """Puts each equation beside its code if that is one short line, and else above it."""
    written: list[str] = []
    runs = [list(run) for _, run in itertools.groupby(statements, lambda each: isinstance(each, str))]
    for texts, run in zip(runs[::2], [*runs[1::2], []], strict=False):
        code, equations = [line for each in run for line in lines(each)], list(map(str, texts))
        if len(code) == 1 and len(beside := f"{code[0].ljust(_CODE)} // {equations[-1]}") <= _WIDTH - 8:
            code, equations = [beside], equations[:-1]
        comment = "; ".join(equation.replace(" ", "\0") if len(equation) < 100 else equation for equation in equations)
        written += [f"// {line}".replace("\0", " ") for line in textwrap.wrap(comment, _WIDTH - 11)] + code
    return written


def _layouts(matmul: Matmul) -> str:
    return ", ".join("Transposed" if flag else "AsIs" for flag in matmul.transposed)


def _groups(code: Statements) -> list[list[str]]:
    """Returns the names of the data and the parameters, of the gradients, and of each pass's own matrices."""
    general, parameters = code.step.derivation, list(code.step.net.shapes)
    data = [name for name in general.program.inputs if name not in parameters]
    made = ([each.out for each in part if not isinstance(each, str)] for part in (code.forward, code.backward))
    own = ([name for name in names if name not in general.gradients] for names in made)
    return [data + parameters, list(general.gradients), *own]


def cpu_members(code: Statements) -> dict[str, list[str]]:
    step = code.step
    files = step.files | {f"d{name}": f"d{file}" for name, file in step.files.items()}

    def declared(name: str) -> str:
        return f'{name}{{"{files.get(name, name)}", {", ".join(map(size_text, code.matrices[name]))}}}'

    def lines(statement: Loop | Matmul) -> list[str]:
        if isinstance(statement, Loop):
            return _loop_lines(statement, 8)
        if statement.function != "matmul":
            return [f"{statement.function}({', '.join(statement.operands)}, {statement.out});"]
        return [f"sgemm<{_layouts(statement)}>({', '.join(statement.operands)}, {statement.out});"]

    parameters = (f"{{{name}, d{name}, {size_text(step.net.fan_in(name))}}}" for name in step.net.shapes)
    return {
        "matrices": [line for names in _groups(code) for line in listed("Matrix<Real> ", map(declared, names), ";")],
        "parameters": listed("std::vector<Parameter> parameters{", parameters, "};"),
        "forward": _commented(code.forward, lines),
        "backward": _commented(code.backward, lines),
    }


def _kernel(code: Statements, loop: Loop) -> list[str]:
    opening, body = f"__device__ void {_kernel_name(code, loop)}() {{", _loop_lines(loop, 8)
    if len(body) == 1 and len(line := f"{opening} {body[0]} }}") <= _WIDTH - 4:
        return [line]
    return [opening, *(f"    {line}" for line in body), "}"]


def _kernel_name(code: Statements, loop: Loop) -> str:
    return code.names.claim((loop.out, "kernel"), f"make_{loop.out}")


def gpu_members(code: Statements) -> dict[str, list[str]]:
    rounded: set[str] = set()

    def in_fp16(name: str) -> str:
        """A copy in fp16 is made once, and backward reuses those of forward."""
        function = "half_of" if name in rounded else "to_half"
        rounded.add(name)
        return f"{function}({name})"

    def launch(each: Loop | Matmul) -> list[str]:
        if isinstance(each, Loop):
            return listed(f"launch<&Net::{_kernel_name(code, each)}>({each.out}, {{", each.reads or [""], "});", 8)
        a, b = each.operands
        function = f"tensor_gemm<{_layouts(each)}>" if each.function == "matmul" else each.function
        return [f"{function}({in_fp16(a)}, {b if each.function == 'group_dot' else in_fp16(b)}, {each.out});"]

    forward, backward = ([s for s in part if not isinstance(s, str)] for part in (code.forward, code.backward))
    pairs = (f"{{{name}, d{name}}}" for name in code.step.net.shapes)
    names = [name for group in _groups(code) for name in group]
    return {
        "matrices": listed("GpuMatrix ", (f"{name}{{&cpu.{name}}}" for name in names), ";"),
        "parameters": listed("std::vector<std::pair<GpuMatrix, GpuMatrix>> parameters{", pairs, "};"),
        "kernels": [line for each in forward + backward if isinstance(each, Loop) for line in _kernel(code, each)],
        "forward": [line for each in forward for line in launch(each)],
        "backward": [line for each in backward for line in launch(each)],
    }
