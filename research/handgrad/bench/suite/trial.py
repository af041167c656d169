"""What runs in a worker. It keeps each back end from its check to its timing, so nothing compiles twice."""

import contextlib
import functools
import gc
import pickle
import sys
from collections.abc import Iterator
from pathlib import Path

from handgrad.backends import BACKENDS, Backend, arrays, out_of_memory_as_error
from handgrad.backends.compiled import CompiledBackend
from handgrad.backends.step import step_on
from handgrad.bench.check.cases import Case
from handgrad.bench.check.schedule import Subject
from handgrad.bench.config import Cell
from handgrad.bench.pool import Fields
from handgrad.bench.timing.clock import RepeatedCall
from handgrad.bench.timing.measure import Workload, check_workload, make_workload, open_cell
from handgrad.bench.timing.sampling import Prepared, in_turn, phase_sampler, release

_opened = functools.cache(open_cell)


def save_workload(subject: Subject, precision: str, path: Path) -> Path:
    """The workloads of all the cases would not fit in memory together."""
    with path.open("wb") as file:
        pickle.dump(make_workload(subject.net, subject.batch, precision), file, pickle.HIGHEST_PROTOCOL)
    return path


def _load_workload(path: Path) -> Workload:
    with path.open("rb") as file:
        return pickle.load(file)


def _backend(cell: Cell, graph: bool | None) -> Backend:
    backend = _opened(cell)
    if graph is not None:
        backend.replays_graphs = graph
    return backend


@contextlib.contextmanager
def _using(cell: Cell, graph: bool | None) -> Iterator[Backend]:
    """Afterwards it frees the memory, which the other workers need."""
    with out_of_memory_as_error(cell.net, cell.batch):
        yield _backend(cell, graph)
    release()


def check(cell: Cell, graph: bool | None, workload_path: Path) -> Fields:
    workload = _load_workload(workload_path)
    with _using(cell, graph) as backend:
        fields = check_workload(cell, backend, workload, passes=False)
        # A baseline is timed with its own dropout masks, which is another program to compile.
        if backend.net.dropout_sites and not BACKENDS[cell.backend].by_hand:
            phases = backend.phases(backend.place(workload.timed.params, workload.timed.x, workload.timed.y), None)
            with phases.settings():
                phases.wait(phases.step())
    return fields


def prepare_step(cell: Cell, graph: bool | None, workload_path: Path) -> Prepared:
    backend, case = _backend(cell, graph), _load_workload(workload_path).timed
    step, fields = phase_sampler(backend, case, ("step",)), {}
    compiled = isinstance(backend, CompiledBackend) or cell.backend == "torch-compile"
    if backend.device == "gpu" and compiled and not graph:
        fields["workspace_bytes"] = _workspace_bytes(backend, case)
    if not isinstance(backend, CompiledBackend):
        return fields, step
    call = _public_call(backend, case)
    return fields, lambda count: step(count) | {"call_ms": call.take_samples(count)[0]}


def _public_call(backend: Backend, case: Case) -> RepeatedCall:
    """The public `step` in a loop, on arrays that are on the device. On a GPU, their addresses change every call."""
    step, copies = step_on(backend), [backend.place(case.params, case.x, case.y) for _ in range(2)]
    labels = arrays.like(case.y, copies[0].x, "labels") if backend.net.target == "labels" else None
    call = in_turn([functools.partial(step, c.params, c.x, c.y if labels is None else labels) for c in copies])
    wait = backend.phases(copies[0], None).wait
    wait(call())
    return RepeatedCall(call, wait)


def _workspace_bytes(backend: Backend, case: Case) -> int | None:
    """A step's peak in PyTorch's allocator, less its inputs and the gradients that it returns. None for JAX's."""
    inputs = backend.place(case.params, case.x, case.y)
    if not hasattr(inputs.x, "is_cuda"):
        return None
    cuda, phases = sys.modules["torch"].cuda, backend.phases(inputs, None)
    gc.collect(1)
    before = cuda.memory_allocated()
    cuda.reset_peak_memory_stats()
    with phases.settings():
        result = phases.step()
    peak = cuda.max_memory_allocated()
    returned = result[1] if result[0] is not None else phases.read(*result)[1].values()
    return peak - before - sum(grad.nbytes for grad in returned)
