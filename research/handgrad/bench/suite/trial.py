"""What runs in a worker. It keeps each back end from its check to its timing, so nothing compiles twice."""

import functools
import gc
import itertools
import sys
from pathlib import Path
from typing import Any

from handgrad.backends import BACKENDS, arrays, open_backend
from handgrad.backends.base import Backend, out_of_memory_as_error
from handgrad.backends.compiled import CompiledBackend
from handgrad.backends.step import step_on
from handgrad.bench.check.agreement import bound_for
from handgrad.bench.check.cases import Case
from handgrad.bench.check.schedule import Runner, Subject
from handgrad.bench.suite.entries import Contender
from handgrad.bench.timing.clock import take_samples
from handgrad.bench.timing.measure import check_phases, load_workload, time_phases


@functools.cache
def _opened(subject: Subject, runner: Runner) -> Backend:
    return open_backend(runner.backend, subject.net, runner.precision, runner.device)


def _backend(subject: Subject, contender: Contender) -> Backend:
    backend = _opened(subject, contender.runner)
    if contender.graph is not None:
        backend.replays_graphs = contender.graph
    return backend


def _free_the_card() -> None:
    """The other workers need the room."""
    if "torch" in sys.modules:
        gc.collect(1)
        sys.modules["torch"].cuda.empty_cache()


def check(subject: Subject, contender: Contender, workload_path: Path) -> dict[str, Any]:
    workload, backend = load_workload(workload_path), _backend(subject, contender)
    info = BACKENDS[contender.runner.backend]
    bound = bound_for(info, backend.precision)
    with out_of_memory_as_error(subject.net, subject.batch):
        fields = check_phases(backend, workload.checked, workload.reference, bound, passes=False)
        if (
            subject.net.dropout_sites and not info.by_hand
        ):  # with its own masks, a baseline is another program to compile
            _first_step(backend, workload.timed)
    _free_the_card()
    return fields | {"error_bound": bound}


def _first_step(backend: Backend, case: Case) -> None:
    phases = backend.phases(backend.place(case.params, case.x, case.y), None)
    with phases.settings():
        phases.wait(phases.step())


def time_step(subject: Subject, contender: Contender, workload_path: Path, samples: int) -> dict[str, Any]:
    case, backend = load_workload(workload_path).timed, _backend(subject, contender)
    with out_of_memory_as_error(subject.net, subject.batch):
        fields = time_phases(backend, case, ("step",), samples)
        compiled = isinstance(backend, CompiledBackend) or contender.runner.backend == "torch-compile"
        if backend.device == "gpu" and compiled and not contender.graph:
            fields["workspace_bytes"] = _workspace_bytes(backend, case)
        if isinstance(backend, CompiledBackend):
            fields["call_ms"] = _call_samples(backend, case, samples)
    _free_the_card()
    return fields


def _call_samples(backend: Backend, case: Case, samples: int) -> list[float]:
    """The public `step` in a loop, on arrays that are on the device. On a GPU, their addresses change every call."""
    step, turns = step_on(backend), itertools.cycle([backend.place(case.params, case.x, case.y) for _ in range(2)])
    first = next(turns)
    labels = arrays.like(case.y, first.x, "labels") if backend.net.target == "labels" else None

    def call() -> Any:
        inputs = next(turns)
        return step(inputs.params, inputs.x, inputs.y if labels is None else labels)

    wait = backend.phases(first, None).wait
    wait(call())
    return take_samples(call, wait, samples)[0]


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
