"""Lets a stage store a matrix over one that it is the last to load, such as a gradient over a saved activation."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from handgrad.compiler.gpu.plan import Buffer, Plan, Stage, Tensor, TilingT
from handgrad.model import MOVES


def in_place(plan: Plan[TilingT], donated: Collection[str] = ()) -> Plan[TilingT]:
    """Takes a plan of one phase, which `with_outputs_apart` must then lay out. The old plan is spoilt.

    The caller gives up the `donated` inputs. Once one has been read, its memory may hold scratch or an output.
    """
    (stages,) = plan.phases.values()
    kept = {*plan.results.values(), *(buffer for name, buffer in plan.inputs.items() if name not in donated)}
    for stage in stages:
        olds = [
            tensor for tensor in stage.loads.values() if tensor.buffer not in kept and _ends_in(stage, tensor, stages)
        ]
        for new in (write.tensor for write in stage.writes if write.how == "store" and write.tensor.buffer not in kept):
            if _starts_in(stage, new, stages) and (old := next((each for each in olds if _is_alike(each, new)), None)):
                new.buffer.over = old.buffer.over or old.buffer
                olds.remove(old)
    spare = [plan.inputs[name] for name in donated]
    for output in (buffer for buffer in plan.results.values() if buffer.home == "results"):
        alike = (each for each in spare if (each.dtype, each.elements) == (output.dtype, output.elements))
        if host := next((each for each in alike if max(_levels(each, stages)) < min(_levels(output, stages))), None):
            output.home, output.offset = host.home, 0
            spare.remove(host)
    return replace(plan, donated=tuple(donated))


def _levels(buffer: Buffer, stages: Sequence[Stage[Any]]) -> list[int]:
    """Returns those that need it, or what is stored over it."""
    return [s.level for s in stages if any(buffer in (t.buffer, t.buffer.over) for t in s.tensors())] or [-1]


def _is_alike(one: Tensor, other: Tensor) -> bool:
    return one.strides == other.strides and one.buffer.nbytes == other.buffer.nbytes


def _is_whole(stage: Stage[Any], tensor: Tensor) -> bool:
    """Whether each of its elements belongs to one CTA."""
    return stage.kind in ("matmul", "rowwise") and (tensor.shape, tensor.offset, tensor.partials) == (stage.shape, 0, 1)


def _ends_in(stage: Stage[Any], old: Tensor, stages: Sequence[Stage[Any]]) -> bool:
    """Whether its last use is one plain load in this stage."""
    reads = [t for each in stages if each.level >= stage.level for t in each.reads() if t.buffer is old.buffer]
    is_moved = any(value.op in MOVES for value, tensor in stage.loads.items() if tensor is old)
    return _is_whole(stage, old) and len(reads) == 1 and not is_moved


def _starts_in(stage: Stage[Any], new: Tensor, stages: Sequence[Stage[Any]]) -> bool:
    return _is_whole(stage, new) and sum(w.tensor.buffer is new.buffer for each in stages for w in each.writes) == 1
