"""Gives each output of a plan an allocation of its own, for a caller that would have to copy it out of a shared one."""

from dataclasses import replace
from typing import Any

from handgrad.compiler.gpu import arena
from handgrad.compiler.gpu.plan import Plan, TilingT


def with_outputs_apart(plan: Plan[TilingT]) -> Plan[TilingT]:
    """Takes a plan of one phase. Its buffers are moved, so it cannot be used again."""
    outputs = {buffer.offset: buffer for buffer in plan.results.values() if buffer.home == "results"}
    homes = {offset: f"\toutput {place}" for place, offset in enumerate(outputs)}  # no input's name has this form
    sizes = {homes[offset]: buffer.nbytes for offset, buffer in outputs.items()}
    arena_bytes = max(_moved(each, homes, sizes) for each in plan.tries)
    retry = plan.retry and replace(plan.retry, output_homes=tuple(sizes))
    return replace(plan, output_homes=tuple(sizes), arena_bytes=arena_bytes, retry=retry)


def _moved(plan: Plan[Any], homes: dict[int, str], sizes: dict[str, int]) -> int:
    """Returns the new size of the arena. What a back end keeps at its end, past every buffer, still has room there.

    A second try finds the first one's outputs by their offsets.
    """
    (stages,) = plan.phases.values()
    buffers = dict.fromkeys(tensor.buffer for stage in stages for tensor in stage.tensors())
    old_end = max((arena.aligned(b.offset + b.nbytes) for b in buffers if b.home == "arena"), default=0)
    for buffer in (*plan.results.values(), *([plan.only_if_nan.buffer] if plan.only_if_nan else [])):
        if buffer.home == "results" and buffer.offset in homes:
            buffer.home, buffer.offset = homes[buffer.offset], 0
    for buffer in buffers:
        if buffer.home == "results":
            buffer.home = "arena"
    donated = [plan.inputs[name] for name in plan.donated]
    sizes = sizes | {buffer.home: buffer.nbytes for buffer in donated}
    new_end = arena.place_by_lifetime(arena.lifetimes(stages, 0, sizes, donated), sizes) if stages else 0
    for buffer in buffers:
        if buffer.over:
            buffer.home, buffer.offset = buffer.over.home, buffer.over.offset
    return plan.arena_bytes - old_end + new_end
