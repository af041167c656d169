"""What runs in a worker to time a back end. The worker holds a sampler, with its inputs, from one turn to the next."""

import gc
import itertools
import sys
from collections.abc import Callable, Sequence
from typing import Any

from handgrad.backends import BACKENDS, Backend, out_of_memory_as_error
from handgrad.bench.check.cases import Case
from handgrad.bench.config import Cell
from handgrad.bench.pool import Fields
from handgrad.bench.timing.allocator import keep_freed_memory, return_freed_memory
from handgrad.bench.timing.clock import RepeatedCall
from handgrad.bench.timing.measure import Workload, check_workload, kept_open
from handgrad.bench.timing.record import PHASES
from handgrad.compiler.cost import step_cost
from handgrad.errors import HandgradError

Sample = Callable[[int], Fields]  # takes a number of samples
Prepared = tuple[Fields, Sample]  # with the fields that are known before any sample
LOST = "its process was ended by the failure of another job"
_FAR_PAST_ANY_CACHE = 2**30  # bytes
_held: dict[int, tuple[Cell, Sample]] = {}


def hold(key: int, prepare: Callable[..., Prepared], cell: Cell, *arguments: Any) -> Fields:
    with out_of_memory_as_error(cell.net, cell.batch):
        fields, sample = prepare(cell, *arguments)
    if cell.device == "cpu":
        keep_freed_memory()
    return_freed_memory()  # what the check used
    _held[key] = cell, sample
    return fields


def rehearse(prepare: Callable[..., Prepared], cell: Cell, *arguments: Any) -> Fields:
    """Prepares a sampler only to fill the compilers' caches. Returns the time of the first call, if that is taken."""
    try:
        return {name: ms for name, ms in hold(0, prepare, cell, *arguments).items() if name == "first_call_ms"}
    finally:
        release()


def sample_held(key: int, count: int) -> Fields:
    if key not in _held:
        raise HandgradError(LOST)
    cell, sample = _held[key]
    try:
        return sample(count)
    except Exception:
        with out_of_memory_as_error(cell.net, cell.batch):  # building the network in every turn would take time
            raise


def release() -> None:
    """Also frees what PyTorch and malloc have cached, which the other workers need."""
    _held.clear()
    if "torch" in sys.modules:
        gc.collect(1)
        sys.modules["torch"].cuda.empty_cache()
    return_freed_memory()


def check_and_prepare(cell: Cell, workload: Workload) -> Prepared:
    """The job of `bench` and `sweep`."""
    backend = kept_open(cell, workload)
    cost = step_cost(backend.net, cell.batch, backend.precision)
    flops = cost.flops if BACKENDS[cell.backend].by_hand else workload.autodiff_flops
    fields = check_workload(cell, backend, workload) | {"step_flops": flops, "step_bytes": cost.least_bytes}
    return fields, phase_sampler(backend, workload.timed)


def copies_of(case: Case, device: str) -> int:
    """On a GPU, calls alternate between two copies of the inputs, or a step would find the last one's x in L2."""
    return 2 if device == "gpu" and case.x.nbytes < _FAR_PAST_ANY_CACHE else 1


def phase_sampler(backend: Backend, case: Case, names: Sequence[str] = PHASES) -> Sample:
    count = copies_of(case, backend.device)
    copies = [backend.phases(backend.place(case.params, case.x, case.y), None) for _ in range(count)]
    first = copies[0]
    with first.settings():
        for name in dict.fromkeys([*["forward"] * ("backward" in names), *names]):
            for phases in copies:
                first.wait(getattr(phases, name)())  # may compile or capture
    calls = {name: RepeatedCall(in_turn([getattr(each, name) for each in copies]), first.wait) for name in names}

    def sample(count: int) -> Fields:
        fields: Fields = {"graph_replay": first.graph_replay, "calls_per_sample": {}}
        with first.settings():
            for name, call in calls.items():
                fields[f"{name}_ms"], fields["calls_per_sample"][name] = call.take_samples(count)
        return fields

    return sample


def in_turn(calls: Sequence[Callable[[], Any]]) -> Callable[[], Any]:
    turns = itertools.cycle(calls)
    return lambda: next(turns)()
