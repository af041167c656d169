"""What runs in a worker: preparing a workload once, and checking and timing one back end on it."""

import itertools
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from handgrad.backends import BACKENDS, Backend, open_backend, out_of_memory_as_error
from handgrad.bench.check.agreement import Reference, bound_for, compute_reference
from handgrad.bench.check.cases import Case, draw_case
from handgrad.bench.config import Cell
from handgrad.bench.pool import Fields
from handgrad.bench.timing.clock import SAMPLES, take_samples
from handgrad.bench.timing.record import PHASES
from handgrad.compiler.cost import step_cost
from handgrad.errors import WrongResultError
from handgrad.model import DTYPES, PRECISIONS, Network, roles

_FAR_PAST_ANY_CACHE = 2**30  # bytes


@dataclass(frozen=True)
class Workload:
    checked: Case
    reference: Reference
    timed: Case  # the same, unless the checked rows are repeats: a GPU runs faster on regular data
    autodiff_flops: int

    @property
    def nbytes(self) -> int:
        """An upper limit, since the two cases may share their arrays."""
        held = (self.checked.x, self.timed.x, self.checked.y, self.timed.y, *self.checked.params.values())
        return sum(array.nbytes for array in (*held, *self.reference.values.values()) if array is not None)


def make_workload(net: Network, batch: int, precision: str, against: str = "jax-autodiff") -> Workload:
    from handgrad.bench.timing.arithmetic import autodiff_flops

    checked = timed = draw_case(net, batch, PRECISIONS[precision])
    if any(roles.kinks(net.traced.predict)):
        timed = Case(checked.params, *net.sample(batch))
    reference, operand = compute_reference(net, checked, against), DTYPES[PRECISIONS[precision].operand]
    params = {name: values.astype(operand, copy=False) for name, values in checked.params.items()}
    narrow = {id(case): replace(case, params=params, x=case.x.astype(operand, copy=False)) for case in (checked, timed)}
    return Workload(narrow[id(checked)], reference, narrow[id(timed)], autodiff_flops(net, batch))


def open_cell(cell: Cell) -> Backend:
    return open_backend(cell.backend, cell.net, cell.precision, cell.device)


def require_backend(cell: Cell) -> None:
    open_cell(cell)


def check_workload(cell: Cell, backend: Backend, workload: Workload, passes: bool = True) -> Fields:
    bound = bound_for(BACKENDS[cell.backend], backend.precision)
    return {"error_bound": bound} | check_phases(backend, workload.checked, workload.reference, bound, passes)


def check_and_time(cell: Cell, workload: Workload) -> Fields:
    """The job of `bench` and `sweep`."""
    backend = open_cell(cell)
    cost = step_cost(backend.net, cell.batch, backend.precision)
    flops = cost.flops if BACKENDS[cell.backend].by_hand else workload.autodiff_flops
    with out_of_memory_as_error(backend.net, cell.batch):
        fields = check_workload(cell, backend, workload) | time_phases(backend, workload.timed)
    return fields | {"step_flops": flops, "step_bytes": cost.least_bytes}


def check_phases(
    backend: Backend, case: Case, reference: Reference, bound: float, passes: bool = True
) -> dict[str, float]:
    """Checks all that will be timed: the step, and with `passes`, forward and then a backward pass that is repeated."""
    phases = backend.phases(backend.place(case.params, case.x, case.y), case.seed)
    with phases.settings():
        start = time.perf_counter()
        result = phases.step()
        phases.wait(result)
        first_call_ms = 1000 * (time.perf_counter() - start)
        worst = {"the step": reference.worst(*phases.read(*result))}
        if passes:
            loss = phases.forward()
            phases.backward()
            worst["backward"] = reference.worst(*phases.read(loss, phases.backward()))
    for phase, (tensor, error) in worst.items():
        if not error <= bound:
            raise WrongResultError(f"after {phase}, {tensor} is off by {error:.1e}, and the bound is {bound:.0e}")
    return {"first_call_ms": first_call_ms, "max_error": max(error for _, error in worst.values())}


def time_phases(backend: Backend, case: Case, names: Sequence[str] = PHASES, count: int = SAMPLES) -> Fields:
    """On a GPU, calls take turns on two copies of the inputs, or a step would find the last one's x in L2."""
    copies = 2 if backend.device == "gpu" and case.x.nbytes < _FAR_PAST_ANY_CACHE else 1
    turns = [backend.phases(backend.place(case.params, case.x, case.y), None) for _ in range(copies)]
    fields: Fields = {"graph_replay": turns[0].graph_replay, "calls_per_sample": {}}
    with turns[0].settings():
        for name in names:
            calls = [getattr(phases, name) for phases in turns]
            for call in calls:
                turns[0].wait(call())  # may compile or capture
            fields[f"{name}_ms"], fields["calls_per_sample"][name] = take_samples(in_turn(calls), turns[0].wait, count)
    return fields


def in_turn(calls: Sequence[Callable[[], Any]]) -> Callable[[], Any]:
    turns = itertools.cycle(calls)
    return lambda: next(turns)()
