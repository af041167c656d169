"""What runs in a worker to time a back end."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from handgrad.backends import BACKENDS, Backend, out_of_memory_as_error
from handgrad.bench.check.cases import Case
from handgrad.bench.config import Cell
from handgrad.bench.pool import Fields
from handgrad.bench.timing.clock import SAMPLES, take_samples
from handgrad.bench.timing.measure import Workload, check_workload, open_cell
from handgrad.bench.timing.record import PHASES
from handgrad.compiler.cost import step_cost

_FAR_PAST_ANY_CACHE = 2**30  # bytes


def check_and_time(cell: Cell, workload: Workload) -> Fields:
    """The job of `bench` and `sweep`."""
    backend = open_cell(cell)
    cost = step_cost(backend.net, cell.batch, backend.precision)
    flops = cost.flops if BACKENDS[cell.backend].by_hand else workload.autodiff_flops
    with out_of_memory_as_error(backend.net, cell.batch):
        fields = check_workload(cell, backend, workload) | time_phases(backend, workload.timed)
    return fields | {"step_flops": flops, "step_bytes": cost.least_bytes}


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
