"""Generates the source of a program: the class `CpuModel`, between the kernels of src/cpu and its entry points."""

from collections.abc import Mapping

from handgrad.compiler.codegen.cpp.method import Method
from handgrad.compiler.codegen.cpp.shapes import generate_sizes, indented
from handgrad.compiler.codegen.equations import Names
from handgrad.compiler.cpu.general import General
from handgrad.compiler.cpu.listing import Listing
from handgrad.model.primitives import FUNCTIONS, Function


def generate_source(general: General, listings: Mapping[str, Listing]) -> str:
    names, used = Names(general), {value.op for value in general.program.values}
    methods = [line for phase in listings for line in Method(general, listings[phase], names, phase).lines()]
    saved = [f"Matrix {names[value]}_;" for listing in listings.values() for value in listing.saved]
    lines = [
        *(f'#include "cpu/{header}.hpp"' for header in _headers(listings)),
        "",
        generate_sizes(general),
        *(_on_each_lane(row) for name, row in FUNCTIONS.items() if name in used and not row.is_vectorized),
        "class CpuModel {",
        "  public:",
        *indented(["explicit CpuModel(ThreadPool& pool) : team(pool) {}", "", *methods]),
        "  private:",
        *indented(["Team team;", "Batch batch_;", "Scratch saved_;", *saved]),
        "};",
        "",
        f"constexpr int kFreeSizes = {len(general.sizes)}, kGradients = {len(general.gradients)};",
        f"constexpr bool kHasPasses = {str('forward' in listings).lower()};",
        '#include "cpu/entry.hpp"',
    ]
    return "\n".join([*lines, ""])


def _headers(listings: Mapping[str, Listing]) -> list[str]:
    ops = {step.op for listing in listings.values() for step in listing.matmuls()}
    return ["functions", "batch", "rowwise", *["matmul"] * ("matmul" in ops), *["groups"] * bool(ops - {"matmul"})]


def _on_each_lane(row: Function) -> str:
    loop = ["for (int lane = 0; lane < kLanes; ++lane)", f"    x[lane] = {row.c.format('x[lane]')};", "return x;"]
    return "\n".join([f"INLINE Lanes {row.name}(Lanes x) {{", *indented(loop), "}", ""])
