"""Chooses the cheapest plan that fits a budget."""

import bisect
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

from handgrad.compiler.offload.passes import is_matrix
from handgrad.errors import DoesNotFitError
from handgrad.vram import block_step
from handgrad.vram.amounts import at_least, in_gib
from handgrad.vram.context import context_bytes
from handgrad.vram.footprint import MOMENTS
from handgrad.vram.plan import COPIES, GRADIENTS, OPTIMIZER, UNCUT, WEIGHTS, MemoryPlan, operand_kind
from handgrad.vram.run import IN_BLOCKS, Run

_RESIDENT_SHARE = 0.8  # of the budget; past it, streaming the data is worth its small cost
_BLOCK_COLUMNS = (8192, 2048, 512, 128, 32, 8)
_MOST_BLOCKS = 4096  # of one layer


@dataclass(frozen=True)
class Wishes:
    """What the user or the system has settled. None leaves it to us."""

    streams: bool | None = None
    micro_batch: int | None = None
    most_pinned: int | None = None  # bytes, where the system limits that


def choose(run: Run, budget: int, wishes: Wishes, host_budget: int | None = None) -> MemoryPlan:
    """Raises DoesNotFitError, with the least budget that would do."""
    if plan := cheapest(run, budget, wishes, host_budget):
        return plan
    if wishes.most_pinned is not None and (plan := cheapest(run, budget, replace(wishes, most_pinned=None))):
        raise DoesNotFitError(
            f"to fit {in_gib(budget)} of the GPU, {run.job.net} needs {in_gib(run.pinned_bytes(plan))} of pinned host "
            f"memory, and this system allows {in_gib(wishes.most_pinned)}; outside WSL there is no such limit"
        )
    if host_budget is not None and (plan := cheapest(run, budget, wishes)):
        raise DoesNotFitError(
            f"to fit {in_gib(budget)} of the GPU, {run.job.net} needs {in_gib(run.host_bytes(plan))} of host memory, "
            f"and this machine has {in_gib(host_budget)} free. The plan was: {plan}"
        )
    raise DoesNotFitError(f"{run.job.net} cannot be trained in {in_gib(budget)}: {why_not(run, wishes)}")


def why_not(run: Run, wishes: Wishes) -> str:
    rows = _rows(run, wishes)  # the whole batch needs no sums of gradients, so it can take less than the least piece
    plans = [_with_rows(run, form, size) for form in _forms(run, wishes) for size in {rows[0], rows[-1]}]
    if wishes.streams is None and run.data.stored_bytes is not None:
        plans.append(_with_rows(run, MemoryPlan(streams=False), rows[-1]))
    least = min(run.footprint(plan).total_bytes for plan in plans)
    reason = f"it needs at least {at_least(least)}, of which {in_gib(context_bytes(run.job))} is the CUDA context"
    limits = ["with --no-stream"] if wishes.streams is False else []
    limits += [f"with --micro-batch {wishes.micro_batch}"] if wishes.micro_batch else []
    if not run.may_use_blocks:
        limits.append(f"since only {', '.join(IN_BLOCKS[:-1])} and {IN_BLOCKS[-1]}, on one GPU, can split the weights")
    return ", ".join([reason, *limits])


def cheapest(run: Run, budget: int, wishes: Wishes, host_budget: int | None = None) -> MemoryPlan | None:
    streamed = _cheapest_as_wished(run, budget, wishes, host_budget)
    if wishes.streams is not None or run.data.stored_bytes is None:
        return streamed
    # A stream has three buffers, so where the batch is most of the data, keeping that may even spare the splitting.
    resident = _with_rows(run, MemoryPlan(streams=False), _rows(run, wishes)[-1])
    needs_no_more = streamed is not None and streamed == replace(resident, streams=True)
    fits = run.footprint(resident).total_bytes <= budget * (_RESIDENT_SHARE if needs_no_more else 1)
    return resident if fits and (host_budget is None or run.host_bytes(resident) <= host_budget) else streamed


def _cheapest_as_wished(run: Run, budget: int, wishes: Wishes, host_budget: int | None) -> MemoryPlan | None:
    rows, pool = _rows(run, wishes), budget - context_bytes(run.job)
    best, best_seconds = None, float("inf")
    for form in _forms(run, wishes):
        if block_step.state_footprint(run.job, form.on_host).tensor_bytes > pool and form.splits:
            continue
        if run.step_seconds(_with_rows(run, form, rows[-1])) >= best_seconds:  # smaller pieces are slower still
            continue
        if (plan := _largest_fit(run, form, rows, budget)) is None:
            continue
        if host_budget is not None and run.host_bytes(plan) > host_budget:
            continue
        if wishes.most_pinned is not None and run.pinned_bytes(plan) > wishes.most_pinned:
            continue
        if (seconds := run.step_seconds(plan)) < best_seconds:
            best, best_seconds = plan, seconds
        if not plan.splits:
            break
    return best


def _largest_fit(run: Run, form: MemoryPlan, rows: list[int], budget: int) -> MemoryPlan | None:
    """Memory is nearly linear in the rows, so the line through two large sizes says where to start looking."""

    def total(size: int) -> int:
        return run.footprint(_with_rows(run, form, size)).total_bytes

    if total(rows[-1]) <= budget:
        return _with_rows(run, form, rows[-1])
    if len(rows) == 1 or total(rows[0]) > budget:
        return None
    low, high = rows[max(0, len(rows) - 5)], rows[-2]  # not the whole batch, which may need no sums of gradients
    slope = (total(high) - total(low)) / max(1, high - low)
    most = high + (budget - total(high)) / slope if slope > 0 else high
    place = min(max(bisect.bisect(rows, most) - 1, 0), len(rows) - 2)
    if total(rows[place]) <= budget:
        while total(rows[place + 1]) <= budget:
            place += 1
    while total(rows[place]) > budget:
        place -= 1
    return _with_rows(run, form, rows[place])


def _with_rows(run: Run, form: MemoryPlan, rows: int) -> MemoryPlan:
    return replace(form, micro_batch=rows if rows < run.job.batch else None)


def _rows(run: Run, wishes: Wishes) -> list[int]:
    """The micro-batches that are tried, from the least: about √2 apart, and whole tiles where they are large."""
    batch = run.job.batch
    if wishes.micro_batch:
        return [min(batch, wishes.micro_batch)]
    sizes = {batch, run.devices}
    for pieces in (factor << shift for shift in range(batch.bit_length()) for factor in (2, 3)):
        size = -(-batch // pieces)
        unit = run.devices * (128 if size >= 1024 else 8 if size >= 64 else 1)
        sizes.add(min(batch, -(-size // unit) * unit))
    return sorted(sizes)


def _forms(run: Run, wishes: Wishes) -> Iterator[MemoryPlan]:
    """The plans but for their micro-batch, roughly from the cheapest."""
    plain = MemoryPlan(streams=wishes.streams is not False)
    yield plain
    if not run.may_use_blocks:
        return
    widest = max((shape[1] for shape in run.job.net.matrix_shapes.values() if is_matrix(shape)), default=1)
    widths = [UNCUT, *(columns for columns in _BLOCK_COLUMNS if columns < widest <= _MOST_BLOCKS * columns)]
    moments, copies = (
        [OPTIMIZER] * bool(MOMENTS[run.job.optimizer]),
        [COPIES] * (operand_kind(run.job.precision) == COPIES),
    )
    state = [*moments, WEIGHTS]
    homes = dict.fromkeys(
        map(tuple, ([], moments, state, state + copies, [*state, GRADIENTS], [*state, *copies, GRADIENTS]))
    )
    for on_host, recomputes, columns in itertools.product(homes, (False, True), widths):
        yield replace(plain, block_columns=columns, recomputes=recomputes, on_host=list(on_host))
