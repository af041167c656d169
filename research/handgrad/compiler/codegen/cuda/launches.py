"""Generates the kernels of stages. The row-wise stages of a level share a launch, since each costs microseconds."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from handgrad.compiler.codegen.cuda.stage import StageGenerator
from handgrad.compiler.gpu.plan import Slots, Stage
from handgrad_native.blocks import Limits
from handgrad_native.tiling import Grid
from handgrad_native.words import TensorMap, Word

_MOST_WORDS = 511  # of a launch's stages. Its arguments may take 512, and a second try adds one


@dataclass(frozen=True)
class Kernel:
    name: str
    source: str
    blocks: int
    threads: int
    shared_bytes: int
    words: list[Word | TensorMap]


def grouped(stages: Sequence[Stage[Grid]]) -> list[list[Stage[Grid]]]:
    """Returns the stages of each launch, in order. Matmuls that share no epilogue get blocks of their own."""
    groups: list[list[Stage[Grid]]] = []
    for _, level in itertools.groupby(stages, key=lambda stage: stage.level):
        rowwise: list[list[Stage[Grid]]] = []
        for stage in level:
            if stage.matmuls:
                groups.append(stage.one_matmul_each())
            elif rowwise and sum(map(_most_words, (*rowwise[-1], stage))) <= _MOST_WORDS:
                rowwise[-1].append(stage)
            else:
                rowwise.append([stage])
        groups += rowwise
    return groups


def _most_words(stage: Stage[Grid]) -> int:
    """Counts its first block and its grid, its tensors, and two words for a value such as a number or a shift."""
    return 7 + 5 * len(list(stage.tensors())) + 2 * sum(value.detail is not None for value in stage.body)


def generate_kernel(stages: Sequence[Stage[Grid]], slots: Slots, limits: Limits) -> Kernel:
    """Each stage runs on its own range of blocks."""
    name, grid = f"{stages[0].kind}_kernel", stages[0].tiling
    headers: list[str] = []
    maps: list[TensorMap] = []
    words: list[Word] = []
    structs, fields, calls, blocks, opening = [], [], [], 0, ["    pdl_wait();"]
    if slots.only_if_nan:
        fields.append("    const float* verdict;")
        words.append(slots.start(slots.only_if_nan))
        opening.append("    if (*p.verdict == *p.verdict)\n        return;")
    for index, stage in enumerate(stages):
        generator = StageGenerator(stage, slots, limits)
        structs.append(generator.source(f"Stage{index}"))
        fields.append(f"    Index first{index};\n    Stage{index} stage{index};")
        arguments = [f"blockIdx.x - p.first{index}", *(f"map{len(maps) + k}" for k in range(len(generator.maps)))]
        calls.append(f"if (blockIdx.x >= p.first{index})\n        p.stage{index}.run({', '.join(arguments)});")
        headers, maps, words = headers + generator.headers, maps + generator.maps, [*words, blocks, *generator.words]
        blocks += generator.grid.ctas
    parameters = [*(f"TensorMap map{k}" for k in range(len(maps))), "Stages p"]
    least_blocks = "" if grid.tiling else ", 2"  # on a multiprocessor, so that one computes while another waits
    clusters = "__cluster_dims__(2) " * bool(maps)
    lines = [
        *(f'#include "cuda/{header}.cuh"' for header in dict.fromkeys(headers)),
        "",
        *structs,
        "struct Stages {",
        *fields,
        "};\n",
        f'extern "C" __global__ void {clusters}__launch_bounds__({grid.threads}{least_blocks})',
        f"{name}({', '.join(f'const __grid_constant__ {parameter}' for parameter in parameters)}) {{",
        *opening,
        "    " + "\n    else ".join(reversed(calls)),
        "}\n",
    ]
    return Kernel(name, "\n".join(lines), blocks, grid.threads, grid.shared_bytes, [*maps, *words])
