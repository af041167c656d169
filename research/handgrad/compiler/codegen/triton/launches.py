"""Generates a plan's launches. The stages of a level share a launch where they can, since each costs microseconds."""

import itertools
import math
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import replace

from handgrad.compiler.codegen.triton.chain import ChainGenerator
from handgrad.compiler.codegen.triton.module import KernelModule
from handgrad.compiler.codegen.triton.specialized import specialized_call, specializes
from handgrad.compiler.codegen.triton.stage import (
    CallbackGenerator,
    has_plain_operands,
    has_sums,
    is_by_column,
    is_whole_window,
    moved_tiles,
)
from handgrad.compiler.gpu.plan import Plan, Slots, Stage, Tensor
from handgrad.errors import BackendUnavailableError
from handgrad.model import Precision
from handgrad_kernels.source import TritonKernel
from handgrad_kernels.tiles import Tiles
from handgrad_native.blocks import Limits
from handgrad_native.words import Slot

Launches = list[tuple[TritonKernel, list[Slot]]]  # each kernel, with the slot of each of its parameters

# Every CTA of a launch takes the shared memory of its largest stage. So only row-wise work of at most this many
# elements rides along with a matmul: more would want several CTAs on each multiprocessor.
_LIGHT = 2**20
_MOST_TENSORS = 200  # of the row-wise work in one launch, whose arguments may take 4 KiB in all
_IMPORTS = """import triton
import triton.language as tl

from handgrad_kernels.device import *
from handgrad_kernels.interface import Addend, Callbacks, KernelConfig
from handgrad_kernels.matmul import MatmulOptions, matmul
from handgrad_kernels.matmul_chain import matmul_chain
from handgrad_kernels.rowwise import group_outer, rowwise
from handgrad_kernels.stationary_matmul import stationary_matmul
from handgrad_kernels.thin_matmul import thin_matmul"""
_GLUON_IMPORTS = """import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from handgrad_kernels.device import *
from handgrad_kernels.interface import Callbacks, KernelConfig
from handgrad_kernels.specialized_matmul import Job, specialized_matmuls"""


def generate_plan(
    plan: Plan[Tiles],
    precision: Precision,
    limits: Limits,
    shared_bytes: Callable[[list[TritonKernel]], list[int]] | None = None,
    has_gluon: bool = False,
) -> dict[str, Launches]:
    """With `shared_bytes`, which says what kernels take once compiled, any that takes too much gets shorter pipelines.

    The tile rules only estimate that. Triton 3.9, for one, may not let two stages of a launch share the same memory.
    Without `has_gluon`, as in the interpreter, every launch takes the plain kernels.
    """
    slots = Slots(plan)
    phases: dict[str, Launches] = {}
    for phase, stages in plan.phases.items():
        groups = by_launch(stages, limits)
        in_gluon = [has_gluon and specializes(group, limits) for group in groups]
        groups = [group if as_is else _in_pieces(group) for group, as_is in zip(groups, in_gluon, strict=True)]
        while phase not in phases:
            launches = [
                _generate_launch(*each, slots, precision, limits) for each in zip(groups, in_gluon, strict=True)
            ]
            taken = shared_bytes([kernel for kernel, _ in launches]) if shared_bytes else []
            too_large = [group for group, nbytes in zip(groups, taken, strict=False) if nbytes > limits.shared_bytes]
            for group in too_large:
                _shorten_a_pipeline(group)
            if not too_large:
                phases[phase] = launches
    for retry in plan.tries[1:]:  # it seldom runs, so it keeps the plain kernels
        phases["step"] += generate_plan(retry, precision, limits, shared_bytes)["step"]
    return phases


def by_launch(stages: Sequence[Stage[Tiles]], limits: Limits) -> list[list[Stage[Tiles]]]:
    levels = (list(level) for _, level in itertools.groupby(stages, key=lambda stage: stage.level))
    return [group for level in levels for group in _grouped([_refitted(each, level, limits) for each in level], limits)]


def _shorten_a_pipeline(group: list[Stage[Tiles]]) -> None:
    def held(index: int) -> int:
        tiles = group[index].tiling
        return (tiles.stages - 1) * (tiles.block_m + tiles.block_n) * tiles.block_k

    if not held(largest := max(range(len(group)), key=held)):
        raise BackendUnavailableError("Triton's kernels for this size exceed the GPU's shared memory; use wmma or jax")
    tiles = group[largest].tiling
    group[largest] = replace(group[largest], tiling=replace(tiles, stages=tiles.stages - 1))


def _grouped(level: list[Stage[Tiles]], limits: Limits) -> list[list[Stage[Tiles]]]:
    """A persistent matmul fills the GPU and its shared memory, so no launch has two. Some stages share with none."""
    groups: dict[int, list[Stage[Tiles]]] = {}
    alone = [stage for stage in level if stage.kind == "matmul" and stage.tiling.tiles_per_cta > 1][1:]
    alone += [stage for stage in level if stage.kind == "matmul_chain"]
    alone += [stage for stage in level if stage not in alone and _would_be_crowded(stage, level, limits)]
    for stage in _longest_first(level, limits):
        if stage.matmuls and stage not in alone:
            groups.setdefault(stage.tiling.warps, []).append(stage)
    rowwise, *more = _in_launches([stage for stage in level if stage.kind == "rowwise"])
    light = sum(math.prod(stage.shape) * stage.size_k for stage in rowwise) <= _LIGHT
    groups.setdefault(max(groups, default=0) if light else 0, []).extend(rowwise)
    return [members for members in groups.values() if members] + [[stage] for stage in alone] + more


def _would_be_crowded(stage: Stage[Tiles], level: list[Stage[Tiles]], limits: Limits) -> bool:
    """Whether its many CTAs are to share multiprocessors, which another stage's shared memory would prevent."""

    def fills_multiprocessor(tiles: Tiles) -> bool:
        return 4 * tiles.stages * (tiles.block_m + tiles.block_n) * tiles.block_k > limits.shared_bytes

    others = (other.tiling for other in level if other.kind == "matmul" and other.tiling.warps == stage.tiling.warps)
    is_many = stage.kind == "matmul" and stage.tiling.ctas > 4 * limits.multiprocessors
    return is_many and not fills_multiprocessor(stage.tiling) and any(map(fills_multiprocessor, others))


def _longest_first(level: list[Stage[Tiles]], limits: Limits) -> list[Stage[Tiles]]:
    """CTAs start in order. If there are several waves, the short ones then fill the gaps that the long ones leave."""
    if sum(stage.tiling.ctas for stage in level if stage.matmuls) <= 2 * limits.multiprocessors:
        return level
    return sorted(level, key=lambda stage: -stage.tiling.k_per_cta - sum(a.shape[1] for a, _ in stage.addends))


def _in_launches(rowwise: list[Stage[Tiles]]) -> list[list[Stage[Tiles]]]:
    groups: list[list[Stage[Tiles]]] = [[]]
    for stage in rowwise:
        if groups[-1] and sum(len(list(each.tensors())) for each in (*groups[-1], stage)) > _MOST_TENSORS:
            groups.append([])
        groups[-1].append(stage)
    return groups


def _refitted(stage: Stage[Tiles], level: list[Stage[Tiles]], limits: Limits) -> Stage[Tiles]:
    """Tiles are chosen before it is known what a stage loads and sums."""
    widths = [write.value.shape[1] for write in stage.writes if write.how == "column_sum"]
    if stage.kind == "matmul":
        stage = replace(stage, tiling=stage.tiling.loading_together(stage.overwrites))
        wide = [t for v, t in stage.loads.items() if v.shape == stage.shape and t.buffer.dtype == "fp32"]
        only_stores = all(w.how == "store" for w in stage.writes) and not has_sums(stage)
        if wide and only_stores and len(stage.matmuls) == 1:
            if _has_plain_tiles(stage, wide) and (tiles := stage.tiling.stationary(len(wide), limits)):
                return replace(stage, tiling=tiles)
            is_crowded = sum(other.tiling.ctas for other in level if other.matmuls) > limits.multiprocessors
            return replace(stage, tiling=stage.tiling.loading_fp32(len(wide), is_crowded))
        if len(moved_tiles(stage)) > 1:
            stage = replace(stage, tiling=_for_long_epilogue(stage, limits))
        held = sum(width > 1 for width in widths) + sum(value.shape == stage.shape for value in stage.loads)
        return replace(stage, tiling=stage.tiling.holding(held))
    sums_rows = widths or any(write.how == "square_sum" for write in stage.writes)
    return replace(stage, tiling=stage.tiling.one_each()) if stage.kind == "rowwise" and not sums_rows else stage


def _for_long_epilogue(stage: Stage[Tiles], limits: Limits) -> Tiles:
    tiles, count = stage.tiling, len(stage.matmuls)
    if any(value.shape == stage.shape for value in stage.loads):
        return tiles.in_subtiles(count) if is_by_column(stage) and len(moved_tiles(stage)) > 2 else tiles
    if not has_plain_operands(stage) or tiles.apart or stage.side_sums or stage.addends:
        return tiles
    lefts = [left for left, _ in stage.matmuls.values()]
    if count == 2 and lefts[0] == lefts[1]:
        tiles = tiles.sharing_a(limits)
    return tiles.in_subtiles(count) if is_by_column(stage) and count == 1 else tiles


def _has_plain_tiles(stage: Stage[Tiles], loaded: list[Tensor]) -> bool:
    """Whether TMA can move the operands and the epilogue's `loaded` matrices as they lie, and nothing else is loaded
    that the stage overwrites."""
    is_plain = has_plain_operands(stage) and not (stage.side_sums or stage.addends)
    others = replace(stage, loads={value: tensor for value, tensor in stage.loads.items() if tensor not in loaded})
    return is_plain and all(map(is_whole_window, loaded)) and not others.overwrites


def _stores_twice(stage: Stage[Tiles]) -> bool:
    """Whether it stores a value in two types, as an update does with a weight. A resumed run rounds the one to get the
    other. Triton may compute the value once for each store, and an FMA in only one of those would change its bits."""
    stored = {(write.value, write.tensor.buffer.dtype) for write in stage.writes if write.how == "store"}
    return stage.overwrites and len(stored) > len(dict(stored))


def _in_pieces(group: list[Stage[Tiles]]) -> list[Stage[Tiles]]:
    return [piece for stage in group for piece in _pieces(stage)]


def _pieces(stage: Stage[Tiles]) -> list[Stage[Tiles]]:
    """Splits off each matmul that has CTAs of its own, and then any narrow edge. The edge takes no sums along K."""
    if stage.kind != "matmul":
        return [stage]
    if stage.tiling.apart and len(stage.matmuls) > 1:
        return [piece for single in stage.one_matmul_each() for piece in _pieces(single)]
    rest, *edges = stage.tiling.with_narrow_edge()
    body = [value for value in stage.body if value not in stage.side_sums]
    writes = [write for write in stage.writes if write.how != "side_sum"]
    narrow = [replace(stage, tiling=edge, side_sums={}, body=body, writes=writes) for edge in edges]
    return [replace(stage, tiling=rest), *narrow]


def _plain_calls(stages: list[Stage[Tiles]], module: KernelModule, precision: Precision) -> tuple[str, int]:
    """Returns the statements that run each stage on its own range of CTAs, and the number of CTAs."""
    body, ctas = "pid = tl.program_id(0)", 0
    for stage in stages:
        generator = ChainGenerator if stage.kind == "matmul_chain" else CallbackGenerator
        call = generator(stage, module, precision).kernel_call(f"pid - {ctas}" if ctas else "pid")
        test = f"{'elif' if ctas else 'if'} pid < {ctas + stage.tiling.ctas}:"
        body += f"\n{test}\n{textwrap.indent(call, '    ')}" if len(stages) > 1 else f"\n{call}"
        ctas += stage.tiling.ctas
    return body, ctas


def _generate_launch(
    stages: list[Stage[Tiles]], in_gluon: bool, slots: Slots, precision: Precision, limits: Limits
) -> tuple[TritonKernel, list[Slot]]:
    """The stages do not depend on each other."""
    module = KernelModule(slots, in_gluon)
    body, ctas = (
        specialized_call(stages, module, precision, limits) if in_gluon else _plain_calls(stages, module, precision)
    )
    if verdict := slots.only_if_nan:
        body = f"verdict = {module.load_number(verdict)}\nif verdict == verdict:\n    return\n{body}"
    name, names = f"{stages[0].kind}_kernel", [parameter.name for parameter in module.parameters]
    body = "pdl_wait()\n" * limits.overlaps_launches + f"args = Args({', '.join(names)})\n{body}"
    imports, language = (_GLUON_IMPORTS, "gluon") if in_gluon else (_IMPORTS, "triton")
    header = f'from collections import namedtuple\n\n{imports}\n\nArgs = namedtuple("Args", "{" ".join(names)}")'
    entry = f"@{language}.jit\ndef {name}({', '.join(names)}):\n{textwrap.indent(body, '    ')}\n"
    source = "\n\n\n".join([header, *module.functions.values(), entry])
    warps = stages[0].tiling.warps if stages[0].matmuls else max(stage.tiling.warps for stage in stages)
    uses_fma = not any(map(_stores_twice, stages))
    kernel = TritonKernel(name, source, tuple(module.parameters), ctas, warps, uses_fma, in_gluon)
    return kernel, list(module.parameters.values())
