"""Generates a plan's launches. The stages of a level share a launch where they can, since each costs microseconds."""

import itertools
import math
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import replace

from handgrad.compiler.codegen.triton.chain import ChainGenerator
from handgrad.compiler.codegen.triton.module import KernelModule
from handgrad.compiler.codegen.triton.stage import CallbackGenerator, is_whole_window
from handgrad.compiler.gpu.plan import Plan, Slots, Stage, Tensor
from handgrad.errors import BackendUnavailableError
from handgrad.model import SUMS, Precision, Value
from handgrad_kernels.source import TritonKernel
from handgrad_kernels.tiles import Tiles
from handgrad_native.blocks import Limits
from handgrad_native.words import Slot

Launches = list[tuple[TritonKernel, list[Slot]]]  # each kernel, with the slot of each of its parameters

# Every CTA of a launch takes the shared memory of its largest stage. So only row-wise work of at most this many
# elements rides along with a matmul: more would want several CTAs on each multiprocessor.
_LIGHT = 2**20
_MOST_TENSORS = 200  # of the row-wise work in one launch, whose arguments may take 4 KiB in all
_HEADER = """from collections import namedtuple

import triton
import triton.language as tl

from handgrad_kernels.device import *
from handgrad_kernels.interface import Addend, Callbacks, KernelConfig
from handgrad_kernels.matmul import MatmulOptions, matmul
from handgrad_kernels.matmul_chain import matmul_chain
from handgrad_kernels.rowwise import group_outer, rowwise
from handgrad_kernels.stationary_matmul import stationary_matmul
from handgrad_kernels.thin_matmul import thin_matmul

Args = namedtuple("Args", "{}")"""


def generate_plan(
    plan: Plan[Tiles],
    precision: Precision,
    limits: Limits,
    shared_bytes: Callable[[list[TritonKernel]], list[int]] | None = None,
) -> dict[str, Launches]:
    """With `shared_bytes`, which says what kernels take once compiled, any that takes too much gets shorter pipelines.

    The tile rules only estimate that. Triton 3.9, for one, may not let two stages of a launch share the same memory.
    """
    slots = Slots(plan)
    phases: dict[str, Launches] = {}
    for phase, stages in plan.phases.items():
        groups = [[piece for stage in group for piece in _pieces(stage)] for group in by_launch(stages, limits)]
        while phase not in phases:
            launches = [_generate_launch(group, slots, precision, limits) for group in groups]
            taken = shared_bytes([kernel for kernel, _ in launches]) if shared_bytes else []
            too_large = [group for group, nbytes in zip(groups, taken, strict=False) if nbytes > limits.shared_bytes]
            for group in too_large:
                _shorten_a_pipeline(group)
            if not too_large:
                phases[phase] = launches
    for retry in plan.tries[1:]:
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
    alone += [stage for stage in level if stage.kind == "matmul_chain" or stage.tiling.resident]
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
        only_stores = all(w.how == "store" for w in stage.writes) and not any(v.op in SUMS for v in _computed(stage))
        if wide and only_stores and len(stage.matmuls) == 1:
            if _has_plain_tiles(stage, wide) and (tiles := stage.tiling.stationary(len(wide), limits)):
                return replace(stage, tiling=tiles)
            is_crowded = sum(other.tiling.ctas for other in level if other.matmuls) > limits.multiprocessors
            return replace(stage, tiling=stage.tiling.loading_fp32(len(wide), is_crowded))
        moved = [t for t in (*stage.loads.values(), *(w.tensor for w in stage.writes)) if t.shape == stage.shape]
        if len(moved) > 1 or any(write.how == "exp_sum" for write in stage.writes):
            stage = replace(stage, tiling=_for_long_epilogue(stage, len(moved), level, limits))
        held = sum(width > 1 for width in widths) + sum(value.shape == stage.shape for value in stage.loads)
        return replace(stage, tiling=stage.tiling.holding(held))
    has_sums = widths or any(write.how == "square_sum" for write in stage.writes)
    return replace(stage, tiling=stage.tiling.one_each()) if stage.kind == "rowwise" and not has_sums else stage


def _for_long_epilogue(stage: Stage[Tiles], moved: int, level: list[Stage[Tiles]], limits: Limits) -> Tiles:
    """The epilogue loads and stores `moved` whole tiles."""
    tiles, count = stage.tiling, len(stage.matmuls)
    is_by_column = not (stage.side_sums or any(value.op in SUMS for value in _computed(stage))) and all(
        write.how in ("store", "column_sum") and write.value.shape == stage.shape for write in stage.writes
    )
    if any(value.shape == stage.shape for value in stage.loads):
        return tiles.in_subtiles(count) if is_by_column and moved > 2 else tiles
    operands = [operand for pair in stage.matmuls.values() for operand in pair]
    is_plain = all(isinstance(each, Tensor) and each.window and not each.is_rearranged for each in operands)
    if not is_plain or tiles.apart or stage.side_sums or stage.addends:
        return tiles
    if count == 2 and operands[0] == operands[2]:
        tiles = tiles.sharing_a(limits)
    stores = [write.tensor for write in stage.writes if write.tensor.shape == stage.shape]
    by_tma = all(is_whole_window(tensor) and tensor.buffer.dtype != "fp32" for tensor in stores)
    if by_tma and sum(bool(other.matmuls) for other in level) == 1:
        tiles = tiles.overlapping(count, not is_by_column, limits)
    return tiles.in_subtiles(count) if is_by_column and count == 1 and not tiles.resident else tiles


def _has_plain_tiles(stage: Stage[Tiles], loaded: list[Tensor]) -> bool:
    """Whether TMA can move the operands and the epilogue's `loaded` matrices as they lie, and nothing else is loaded
    that the stage overwrites."""
    operands = [a for pair in stage.matmuls.values() for a in pair if isinstance(a, Tensor) and a.window]
    is_plain = len(operands) == 2 and not any([*(a.is_rearranged for a in operands), stage.side_sums, stage.addends])
    others = replace(stage, loads={value: tensor for value, tensor in stage.loads.items() if tensor not in loaded})
    return is_plain and all(map(is_whole_window, loaded)) and not others.overwrites


def _computed(stage: Stage[Tiles]) -> list[Value]:
    return [value for value in stage.body if value not in stage.loads]


def _stores_twice(stage: Stage[Tiles]) -> bool:
    """Whether it stores a value in two types, as an update does with a weight. A resumed run rounds the one to get the
    other. Triton may compute the value once for each store, and an FMA in only one of those would change its bits."""
    stored = {(write.value, write.tensor.buffer.dtype) for write in stage.writes if write.how == "store"}
    return stage.overwrites and len(stored) > len(dict(stored))


def _pieces(stage: Stage[Tiles]) -> list[Stage[Tiles]]:
    """Splits off each matmul that has CTAs of its own, and then any narrow edge. The edge takes no sums along K."""
    if stage.kind != "matmul" or stage.tiling.resident:
        return [stage]
    if stage.tiling.apart and len(stage.matmuls) > 1:
        return [piece for single in stage.one_matmul_each() for piece in _pieces(single)]
    rest, *edges = stage.tiling.with_narrow_edge()
    body = [value for value in stage.body if value not in stage.side_sums]
    writes = [write for write in stage.writes if write.how != "side_sum"]
    narrow = [replace(stage, tiling=edge, side_sums={}, body=body, writes=writes) for edge in edges]
    return [replace(stage, tiling=rest), *narrow]


def _generate_launch(
    stages: list[Stage[Tiles]], slots: Slots, precision: Precision, limits: Limits
) -> tuple[TritonKernel, list[Slot]]:
    """The stages do not depend on each other, and each runs on its own range of CTAs."""
    module, body, ctas = KernelModule(slots), "", 0
    for stage in stages:
        generator = ChainGenerator if stage.kind == "matmul_chain" else CallbackGenerator
        call = generator(stage, module, precision).kernel_call(f"pid - {ctas}" if ctas else "pid")
        test = f"{'elif' if ctas else 'if'} pid < {ctas + stage.tiling.launched}:"
        body += f"\n{test}\n{textwrap.indent(call, '    ')}" if len(stages) > 1 else f"\n{call}"
        ctas += stage.tiling.launched
    if verdict := slots.only_if_nan:
        body = f"\nverdict = {module.load_number(verdict)}\nif verdict == verdict:\n    return{body}"
    name, names = f"{stages[0].kind}_kernel", [parameter.name for parameter in module.parameters]
    body = "pdl_wait()\n" * limits.overlaps_launches + f"args = Args({', '.join(names)})\npid = tl.program_id(0){body}"
    entry = f"@triton.jit\ndef {name}({', '.join(names)}):\n{textwrap.indent(body, '    ')}\n"
    source = "\n\n\n".join([_HEADER.format(" ".join(names)), *module.functions.values(), entry])
    warps = stages[0].tiling.warps if stages[0].matmuls else max(stage.tiling.warps for stage in stages)
    kernel = TritonKernel(name, source, tuple(module.parameters), ctas, warps, not any(map(_stores_twice, stages)))
    return kernel, list(module.parameters.values())
