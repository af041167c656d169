"""What runs in a worker. It keeps each back end from its check to its timing, so nothing compiles twice."""

import functools
import gc
import pickle
import sys
from pathlib import Path

from handgrad.backends import BACKENDS, Backend, out_of_memory_as_error
from handgrad.backends.compiled import CompiledBackend
from handgrad.bench.check.cases import Case
from handgrad.bench.check.schedule import Subject
from handgrad.bench.config import Cell
from handgrad.bench.pool import Fields
from handgrad.bench.suite import calls
from handgrad.bench.suite.entries import WAYS, Contender
from handgrad.bench.timing.measure import Workload, check_workload, make_workload, open_cell
from handgrad.bench.timing.sampling import Prepared, phase_sampler, release
from handgrad.model import Layer

_opened = functools.cache(open_cell)
_AS_BACKENDS = {name for name, way in WAYS.items() if name == "step" or way.of_layers}  # a layer's run our public calls


def save_workload(subject: Subject, precision: str, path: Path) -> Path:
    """The workloads of all the cases would not fit in memory together."""
    with path.open("wb") as file:
        pickle.dump(make_workload(subject.net, subject.batch, precision), file, pickle.HIGHEST_PROTOCOL)
    return path


@functools.lru_cache(1)
def _workload(path: Path) -> Workload:
    with path.open("rb") as file:
        return pickle.load(file)


def load_workload(path: Path) -> None:
    """The workers of a case do this side by side, before they are prepared one at a time."""
    _workload(path)


def _backend(cell: Cell, contender: Contender) -> Backend:
    backend = _opened(cell, in_jax=contender.way == "layer-fn")
    if contender.graph is not None or WAYS[contender.way].of_layers:
        backend.replays_graphs = contender.graph or contender.way == "module-graph"
    return backend


def check(cell: Cell, contender: Contender, workload_path: Path) -> Fields:
    """Afterwards it frees the memory, which the other workers need."""
    workload = _workload(workload_path)
    with out_of_memory_as_error(cell.net, cell.batch):
        if contender.way in _AS_BACKENDS:
            fields = _check_step(cell, _backend(cell, contender), workload)
        elif contender.way == "scan":
            from handgrad.bench.suite import scan

            fields = scan.check(cell, workload.checked)
        else:
            fields = calls.check(cell, contender.way, workload.checked)
    release()
    return fields


def _check_step(cell: Cell, backend: Backend, workload: Workload) -> Fields:
    fields = check_workload(cell, backend, workload, passes=False)
    # A baseline is timed with its own dropout masks, which is another program to compile.
    if backend.net.dropout_sites and not BACKENDS[cell.backend].by_hand:
        phases = backend.phases(backend.place(workload.timed.params, workload.timed.x, workload.timed.y), None)
        with phases.settings():
            phases.wait(phases.step())
    return fields


def prepare(cell: Cell, contender: Contender, workload_path: Path) -> Prepared:
    case = _workload(workload_path).timed
    if contender.way == "scan":
        from handgrad.bench.suite import scan

        return scan.prepare(cell, case)
    if contender.way not in _AS_BACKENDS:
        return calls.prepare(cell, contender.way, case)
    backend = _backend(cell, contender)
    step, fields = phase_sampler(backend, case, ("step",)), {}
    compiled = isinstance(backend, CompiledBackend) or cell.backend == "torch-compile"
    compiled |= contender.way == "module" and backend.by_hand
    if backend.device == "gpu" and compiled and not contender.graph:
        fields["workspace_bytes"] = _workspace_bytes(backend, case)
    return fields, step


def _workspace_bytes(backend: Backend, case: Case) -> int | None:
    """A step's peak in PyTorch's allocator, less its inputs and a network's gradients. None for JAX's."""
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
    if isinstance(backend.net, Layer):
        return peak - before
    returned = result[1] if result[0] is not None else phases.read(*result)[1].values()
    return peak - before - sum(grad.nbytes for grad in returned)
