"""Compiles and checks side by side, and then times one step at a time while every other worker is idle."""

import contextlib
import functools
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from handgrad.bench.check.agreement import reference_bytes, require_room_for_reference
from handgrad.bench.check.schedule import Subject
from handgrad.bench.pool import ProgressBar, no_progress
from handgrad.bench.suite import trial
from handgrad.bench.suite.ceilings import measure_ceilings
from handgrad.bench.suite.entries import Contender
from handgrad.bench.timing.bench import failure_fields, shared_fields
from handgrad.bench.timing.clock import SAMPLES
from handgrad.bench.timing.measure import require_backend, save_workload
from handgrad.bench.timing.record import TimingRecord
from handgrad.errors import HandgradError
from handgrad.system.hardware.gpu import find_gpu
from handgrad.system.hardware.host import cpu_count, free_memory
from handgrad.system.workers import Worker, job_environment

# Against 1 for the rest. It decides their shares of the workers.
_COMPILE_COST = {"torch": 0, "jax-autodiff": 2, "torch-compile": 4}
# On a shared host, a CPU can run at half speed for some seconds. Taking turns spreads that over all the contenders.
_ROUNDS = {"cpu": 5, "gpu": 1}
_CARD_BYTES = 5 * 2**30  # what a worker may hold while it checks one of the standard shapes


@dataclass(frozen=True)
class SuiteRecord(TimingRecord):
    """Only the step is timed."""

    shape: str = ""
    floor_ms: float | None = None
    ceilings: dict[str, float] | None = None
    workspace_bytes: int | None = None
    call_ms: list[float] | None = None  # the same step through `value_and_grad`


class _Lanes:
    """Workers that each take their calls in order. A case always goes to the same one."""

    def __init__(self, count: int, environment: dict[str, str], stack: contextlib.ExitStack) -> None:
        self._queues = [ThreadPoolExecutor(1) for _ in range(count)]
        self._workers = [stack.enter_context(Worker(environment)) for _ in range(count)]
        for queue in self._queues:
            stack.callback(queue.shutdown, wait=False, cancel_futures=True)

    def submit(self, case: int, job: Callable[..., Any], *args: Any) -> Future[Any]:
        lane = case % len(self._workers)
        return self._queues[lane].submit(job, self._workers[lane], *args)

    def close(self) -> None:
        for worker in self._workers:
            worker.close()


def _lanes(backends: set[str], device: str, stack: contextlib.ExitStack) -> dict[str, _Lanes]:
    """On a CPU each worker has all the threads, since the worker that compiles a case also times it."""
    card = find_gpu() if device == "gpu" else None
    room = min(cpu_count(), free_memory() // (4 * 2**30), card.memory_bytes // _CARD_BYTES if card else cpu_count())
    costs = {name: _COMPILE_COST.get(name, 1) for name in backends}
    environment = job_environment(1 if card else cpu_count(), device) | {"TORCHINDUCTOR_COMPILE_THREADS": "1"}
    counts = {name: max(1, round(room * cost / max(1, sum(costs.values())))) for name, cost in costs.items()}
    return {name: _Lanes(count, environment, stack) for name, count in counts.items()}


def run_suite(
    subjects: Sequence[Subject],
    contenders: Sequence[Contender],
    timeout: float,
    progress: ProgressBar = no_progress,
) -> Iterator[SuiteRecord]:
    """One record for each contender in each case. `advance` is called twice for each, and `timeout` is for a call."""
    for subject in subjects:
        require_room_for_reference(subject.net, subject.batch)
    device, precision = contenders[0].runner.device, contenders[0].runner.precision
    with (
        contextlib.ExitStack() as stack,
        progress("Checking, then timing", 2 * len(subjects) * len(contenders)) as advance,
    ):
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="handgrad-")))
        lanes = _lanes({"torch", *(contender.runner.backend for contender in contenders)}, device, stack)
        largest = 2**30 + max(reference_bytes(subject.net, subject.batch) for subject in subjects)
        count = max(1, min(cpu_count(), len(subjects), free_memory() // (2 * largest)))
        references = _Lanes(count, job_environment(max(1, cpu_count() // count), "cpu"), stack)

        def prepare(worker: Worker, index: int) -> Path:
            subject, path = subjects[index], folder / str(index)
            worker.call(save_workload, subject.net, subject.batch, precision, path, timeout=timeout)
            return path

        workloads = [references.submit(index, prepare, index) for index in range(len(subjects))]

        def attempt(worker: Worker, job: Callable[..., Any], index: int, contender: Contender) -> dict[str, Any]:
            subject = subjects[index]
            try:
                worker.call(require_backend, subject.net, contender.runner, timeout=timeout)
                path = workloads[index].result()
                return {"status": "ok", **worker.call(job, subject, contender, path, timeout=timeout)}
            except HandgradError as error:
                return failure_fields(error)

        def submit(job: Callable[..., Any], index: int, contender: Contender) -> Future[dict[str, Any]]:
            return lanes[contender.runner.backend].submit(index, attempt, job, index, contender)

        entries = [(index, contender) for index in range(len(subjects)) for contender in contenders]
        checks = {entry: submit(trial.check, *entry) for entry in entries}
        for (index, contender), check in checks.items():
            advance(f"{subjects[index].net}, {contender.runner.backend}: check {check.result()['status']}")
        references.close()

        measure = functools.partial(Worker.call, timeout=timeout)
        ceilings = lanes["torch"].submit(0, measure, measure_ceilings, device, precision).result()
        rounds = _ROUNDS[device]
        time_step = functools.partial(trial.time_step, samples=SAMPLES // rounds)
        for index, subject in enumerate(subjects):
            outcomes = {contender: checks[index, contender].result() for contender in contenders}
            for contender in rounds * list(contenders):
                if outcomes[contender]["status"] == "ok":
                    outcomes[contender] = _with_round(outcomes[contender], submit(time_step, index, contender).result())
            floor_ms = ceilings.floor_ms(subject.net, subject.batch, precision)
            for contender, fields in outcomes.items():
                advance(f"{subject.net}, {contender.runner.backend}: timing {fields['status']}")
                fields |= shared_fields(subject.net, subject.batch) | vars(contender.runner)
                yield SuiteRecord(**fields, shape=subject.size, floor_ms=floor_ms, ceilings=vars(ceilings))


def _with_round(so_far: dict[str, Any], latest: dict[str, Any]) -> dict[str, Any]:
    """Samples add up, and a failure in any round drops them all."""
    fields = so_far | latest
    for name in so_far.keys() & {"step_ms", "call_ms"}:
        fields[name] = so_far[name] + latest[name] if latest["status"] == "ok" else None
    if "calls_per_sample" in so_far:
        fields["calls_per_sample"] = min(
            so_far["calls_per_sample"], fields["calls_per_sample"], key=lambda c: c["step"]
        )
    return fields
