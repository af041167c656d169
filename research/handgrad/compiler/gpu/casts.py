"""Lets a plan take its inputs in the types that a caller has, such as float32 weights for a step in bf16.

Each input has the values that a cast before the call would have given it. There are three ways, and the first that
applies is taken:

1. The kernels load it in its own type, if they wanted fp32 and only load it for elementwise work.
2. The kernels round it as they load it, if it is fp32 and they can all do that. This is done for x, which it saves a
   pass over memory, and for the other inputs if it saves a launch.
3. A launch before the others copies it into the arena. That one launch serves all such inputs. If the plan opens with
   row-wise work that can round what it loads, the copies share that work's launch.
"""

import itertools
import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from handgrad.compiler.gpu.arena import place_in_order
from handgrad.compiler.gpu.plan import Buffer, Factors, Plan, Stage, Target, Tensor, TilingT, Write
from handgrad.model import Value

FLOATS, LABELS = ("fp16", "bf16", "fp32", "fp64"), ("i32", "i64")  # the types that an input may have
_ROW = 1024  # a copy treats its input as rows of at most this many elements
_MOST_COPIES = 32  # of one stage, whose arguments must fit in a launch


def with_casts(
    plan: Plan[TilingT],
    types: Mapping[str, str],
    target: Target[TilingT],
    can_round: Callable[[Stage[TilingT], Buffer], bool],
) -> Plan[TilingT]:
    """The plan's buffers are changed, so it cannot be used again. No output may overwrite an input of another type."""
    readers: dict[str, list[tuple[Stage[TilingT], Buffer]]] = {name: [] for name in plan.inputs}
    for stage in (stage for each in plan.tries for stages in each.phases.values() for stage in stages):
        for buffer in (tensor.buffer for tensor in stage.reads() if tensor.buffer.home in readers):
            readers[buffer.home].append((stage, buffer))
    others = {name: types[name] for name, buffer in plan.inputs.items() if types.get(name) not in (None, buffer.dtype)}
    wanted = {name: plan.inputs[name].dtype for name in others}
    inputs = plan.inputs | {name: replace(plan.inputs[name], dtype=dtype) for name, dtype in others.items()}

    exact = [name for name in others if wanted[name] == "fp32" and others[name] != "fp64"]
    loaded = {name for name in exact if all(itertools.starmap(is_only_loaded, readers[name]))}
    rounded = {name for name in others if others[name] == "fp32" and all(itertools.starmap(can_round, readers[name]))}
    if others.keys() - loaded - rounded:
        rounded &= {"x"}
    for name in loaded | rounded:
        for _, buffer in readers[name]:
            buffer.dtype, buffer.rounded_to = others[name], wanted[name] * (name in rounded)

    copied = [name for name in others if name not in loaded | rounded and readers[name]]
    copies = {name: replace(plan.inputs[name], home="arena") for name in copied}
    room = place_in_order(copies.values())
    _make_room(plan, room)
    first, stages = next(iter(plan.phases.items()))
    opening = [stage for stage in stages if stage.level == stages[0].level]
    needs = [(name, stage, buffer) for name in copied for stage, buffer in readers[name] if stage in opening]
    shares_launch = all(stage.kind == "rowwise" for stage in opening) and all(
        others[name] == "fp32" and can_round(stage, buffer) for name, stage, buffer in needs
    )
    for name, stage, buffer in needs * shares_launch:
        original = replace(inputs[name], rounded_to=wanted[name])
        stage.loads |= {v: replace(t, buffer=original) for v, t in stage.loads.items() if t.buffer is buffer}
    for name, copy in copies.items():
        for _, buffer in readers[name]:
            buffer.home, buffer.offset = copy.home, copy.offset
    level = stages[0].level - (not shares_launch)
    phases = plan.phases | {first: _copying([(inputs[n], copies[n]) for n in copies], target, level) + stages}
    retry = plan.retry and replace(plan.retry, inputs=inputs)
    return replace(plan, phases=phases, inputs=inputs, arena_bytes=plan.arena_bytes + room, retry=retry)


def is_only_loaded(stage: Stage[Any], buffer: Buffer) -> bool:
    """Whether the stage reads it for elementwise work alone, and not in the loop of a matmul."""
    return all(tensor.buffer is not buffer for tensor in replace(stage, loads={}).reads())


def _make_room(plan: Plan[Any], nbytes: int) -> None:
    """The copies start the arena, since they must outlast every phase and every try."""
    stages = (stage for each in plan.tries for stages in each.phases.values() for stage in stages)
    for buffer in {tensor.buffer for stage in stages for tensor in stage.tensors()}:
        buffer.offset += nbytes * (buffer.home == "arena")


def _copying(pairs: list[tuple[Buffer, Buffer]], target: Target[TilingT], level: int) -> list[Stage[TilingT]]:
    """Inputs of one size share a stage."""
    stages: list[Stage[TilingT]] = []
    for source, copy in sorted(pairs, key=lambda pair: -pair[0].elements):
        width = math.gcd(source.elements, _ROW)
        shape = source.elements // width, width
        if not stages or stages[-1].shape != shape or len(stages[-1].writes) == _MOST_COPIES:
            stages.append(Stage("rowwise", level, shape, 1, target.tile("rowwise", shape, 1, Factors())))
        stage, value = stages[-1], Value("input", (), shape, source.name)
        stage.body.append(value)
        stage.loads[value] = Tensor(source, shape, (width, 1))
        stage.writes.append(Write("store", value, Tensor(copy, shape, (width, 1))))
    return stages
