"""Lets each output take over the memory of the input that it is aliased to."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from handgrad.compiler.gpu.plan import Factors, Stage, Target, Tensor, TilingT, Write
from handgrad.errors import HandgradError
from handgrad.model import MOVES, Value


def overwrite_inputs(
    stages: list[Stage[TilingT]], pairs: Mapping[str, tuple[Tensor, Tensor]], target: Target[TilingT]
) -> dict[str, Tensor]:
    """`pairs` has each such output's input and place. Returns the new places, and changes the stages to suit them.

    A stage that nothing waits for is put off until its inputs have been read. Otherwise a last stage copies the output.
    """
    olds = {new.buffer: old.buffer for old, new in pairs.values()}
    for stage in sorted(stages, key=lambda stage: stage.level):
        written = {write.tensor.buffer for write in stage.writes}
        if overwritten := {olds[buffer] for buffer in written & olds.keys()}:
            reads = [(other.level, t.buffer) for other in stages if other is not stage for t in other.reads()]
            if not any(buffer in written for _, buffer in reads):
                stage.level = max([stage.level, *(level + 1 for level, buffer in reads if buffer in overwritten)])
    places, copies, last = {}, [], max(stage.level for stage in stages) + 1
    for name, (old, new) in pairs.items():
        if old.buffer.dtype != new.buffer.dtype:
            raise HandgradError(f"the output {name} cannot take over the memory of an input in {old.buffer.dtype}")
        if _can_overwrite(old, new, stages):
            new.buffer.home, places[name] = old.buffer.home, new
            continue
        new.buffer.home, places[name] = "arena", replace(old, buffer=replace(old.buffer))
        value, tiling = Value("input", (), new.shape, name), target.tile("rowwise", new.shape, 1, Factors())
        writes = [Write("store", value, places[name])]
        copies.append(Stage("rowwise", last, new.shape, 1, tiling, body=[value], loads={value: new}, writes=writes))
    stages += copies
    return places


def _can_overwrite(old: Tensor, new: Tensor, stages: Sequence[Stage[Any]]) -> bool:
    """Whether `old` is last read before `new` is written, or else only at the very place that is then written."""
    writes = [(stage, write.tensor) for stage in stages for write in stage.writes if write.tensor.buffer is new.buffer]
    for stage in (stage for stage in stages if stage.level >= min(writer.level for writer, _ in writes)):
        if reads := [tensor for tensor in stage.reads() if tensor.buffer is old.buffer]:
            in_place = [v for v, tensor in stage.loads.items() if tensor == old and v.op not in MOVES]
            if writes != [(stage, new)] or stage.shape != old.shape or len(in_place) != len(reads):
                return False
    return True
