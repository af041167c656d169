"""The one allocation in which XLA places all the temporaries of a program."""

import bisect
import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from handgrad.compiler.gpu.arena import aligned
from handgrad.vram.footprint import Footprint
from handgrad.vram.xla_fusion import FusedKernel, fused
from handgrad.vram.xla_graph import Op
from handgrad.vram.xla_schedule import last_readers, maybe_kept, schedules
from handgrad_native.blocks import Limits


@dataclass(eq=False, slots=True)
class _Buffer:
    """Time counts allocations and releases."""

    nbytes: int
    role: str
    start: int
    end: int = 0


def temporaries(roots: Sequence[Op], limits: Limits, in_worst_order: bool, with_padding: bool = False) -> Footprint:
    """Its reserve is what a less likely order would need more, or an epoch's last batch whose sums need no padding."""
    orders = schedules(fused(roots, limits))
    needs = [_need(order) for order in (orders if in_worst_order else maybe_kept(orders))]
    if with_padding:
        needs.insert(0, _need(maybe_kept(schedules(fused(roots, limits, with_padding)))[0]))
    worst = max(needs, key=lambda need: need.tensor_bytes)
    return worst if in_worst_order else needs[0] + Footprint(reserve=worst.tensor_bytes - needs[0].tensor_bytes)


def _need(order: list[FusedKernel]) -> Footprint:
    """Whether a kernel may overwrite its operand turns on details of fusion, and either way can need the most."""
    both = (_allocation(_lifetimes(order, in_place)) for in_place in (False, True))
    return max(both, key=lambda need: need.tensor_bytes)


def _lifetimes(order: list[FusedKernel], in_place: bool) -> list[_Buffer]:
    last, clock = last_readers(order), itertools.count()
    results: dict[Op, _Buffer] = {}
    scratches = []
    reusable = {kernel.results[0] for kernel in order if in_place and len(kernel.results) == 1}
    for kernel in order:
        made = [op for op in kernel.results if op.kind != "update"]
        dying = [op for op in kernel.reads if last[op] is kernel]
        for op in made:
            if spent := next((read for read in dying if read in reusable and _may_overwrite(op, read)), None):
                dying.remove(spent)
                results[op] = results.pop(spent)
            else:
                results[op] = _Buffer(aligned(op.nbytes), op.role, next(clock))
            if op.scratch:
                scratches.append(_Buffer(aligned(op.scratch), "workspace", next(clock), next(clock)))
        for op in dying + [op for op in made if op not in last]:
            results[op].end = next(clock)
    return [*results.values(), *scratches]


def _may_overwrite(result: Op, operand: Op) -> bool:
    is_elementwise = {result.kind, operand.kind} <= {"loop", "stored"} and operand.role != "batch"
    return is_elementwise and (result.elements, result.itemsize) == (operand.elements, operand.itemsize)


def _allocation(buffers: list[_Buffer]) -> Footprint:
    """XLA places the largest first or the longest-lived first, whichever ends lower. Gaps count as workspace."""
    by_size = sorted(buffers, key=lambda buffer: (-buffer.nbytes, buffer.start - buffer.end))
    by_life = sorted(buffers, key=lambda buffer: (buffer.start - buffer.end, -buffer.nbytes))
    alive, moment = _peak(buffers)
    roles = Counter(workspace=min(_heap_bytes(by_size), _heap_bytes(by_life)) - alive)
    for buffer in buffers:
        roles[buffer.role] += buffer.nbytes * (buffer.start <= moment < buffer.end)
    return Footprint(**roles)


def _peak(buffers: list[_Buffer]) -> tuple[int, int]:
    """The most bytes alive, and when."""
    changes = sorted(change for b in buffers for change in ((b.start, b.nbytes), (b.end, -b.nbytes)))
    return max(zip(itertools.accumulate(nbytes for _, nbytes in changes), itertools.count(), strict=False))


def _heap_bytes(buffers: list[_Buffer]) -> int:
    """Each in turn takes the smallest gap that is free for all of its life, or else goes on top."""
    placed: list[tuple[int, int, int, int]] = []  # bottom, top, start, end
    for buffer in buffers:
        nbytes, start, end = buffer.nbytes, buffer.start, buffer.end
        floor, gaps = 0, []
        for bottom, top, since, until in placed:
            if since < end and start < until:
                if bottom - floor >= nbytes:
                    gaps.append((bottom - floor, floor))
                floor = max(floor, top)
        offset = min(gaps)[1] if gaps else floor
        bisect.insort(placed, (offset, offset + nbytes, start, end))
    return max(top for _, top, _, _ in placed)
