"""Runs comparisons side by side in worker processes. A back end that crashes or hangs costs its own row."""

import contextlib
import functools
import math
import queue
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass, field, replace
from threading import Event
from typing import Any

from handgrad.backends import BACKENDS
from handgrad.backends.step import value_and_grad
from handgrad.bench.check.agreement import (
    REFERENCES,
    Reference,
    bound_for,
    compute_reference,
    reference_bytes,
    require_room_for_reference,
)
from handgrad.bench.check.cases import PROBES, Case, Probe, draw_case
from handgrad.bench.check.diagnosis import diagnose
from handgrad.bench.check.patterns import Finding
from handgrad.bench.check.schedule import STEPS, Comparison, Runner
from handgrad.bench.pool import ProgressBar, no_progress
from handgrad.errors import BackendUnavailableError, HandgradError
from handgrad.model.networks.base import Network
from handgrad.model.precision import PRECISIONS
from handgrad.system.hardware.gpu import find_gpu
from handgrad.system.hardware.host import cpu_count, free_memory
from handgrad.system.workers import Worker, job_environment

_WORKER_BYTES = 2 * 2**30  # JAX, PyTorch and their contexts, on the host and on the GPU alike


@dataclass(frozen=True)
class CheckRecord:
    step: str
    network: str
    title: str
    size: str
    batch: int
    probe: str | None
    backend: str
    device: str
    precision: str
    against: str
    bound: float
    status: str  # ok, failed or skipped
    reason: str = ""
    error: float | None = None  # the largest over the loss and the gradients; None unless it is finite
    tensor: str = ""  # where it is largest
    diagnosis: list[Finding] = field(default_factory=list)  # in the first failed record of a wrong derivation


@functools.lru_cache(1 + len(PROBES))
def _case(net: Network, batch: int, precision: str, probe: Probe | None, against: str) -> tuple[Case, Reference]:
    case = draw_case(net, batch, PRECISIONS[precision], probe)
    return case, compute_reference(net, case, against)


_step = functools.lru_cache(1)(value_and_grad)


def measure(comparison: Comparison) -> tuple[str, float]:
    """The tensor that is furthest from the reference, and its error."""
    net, runner = comparison.subject.net, comparison.runner
    step = _step(net, runner.backend, runner.precision, runner.device)
    case, reference = _case(net, comparison.subject.batch, runner.precision, comparison.probe, comparison.against)
    return reference.worst(*step(case.params, case.x, case.y, case.seed))


def _record(comparison: Comparison, **outcome: Any) -> CheckRecord:
    subject, runner = comparison.subject, comparison.runner
    return CheckRecord(
        step=comparison.step,
        network=subject.label,
        title=str(subject.net),
        size=subject.size,
        batch=subject.batch,
        probe=comparison.probe,
        backend=runner.backend,
        device=runner.device,
        precision=runner.precision,
        against=REFERENCES[comparison.against],
        bound=_bound(runner),
        **outcome,
    )


def _bound(runner: Runner) -> float:
    return bound_for(BACKENDS[runner.backend], PRECISIONS[runner.precision])


def judge(comparison: Comparison, tensor: str, error: float) -> CheckRecord:
    if not math.isfinite(error):
        return _record(comparison, status="failed", reason=f"{tensor} is NaN, infinite or misshapen", tensor=tensor)
    if error > (bound := _bound(comparison.runner)):
        reason = f"{tensor} is off by {error:.1e}, and the bound is {bound:.0e}"
        return _record(comparison, status="failed", reason=reason, error=error, tensor=tensor)
    return _record(comparison, status="ok", error=error, tensor=tensor)


def _worker_count(comparisons: Sequence[Comparison]) -> int:
    subjects = {comparison.subject for comparison in comparisons}
    for subject in subjects:
        require_room_for_reference(subject.net, subject.batch)
    each = _WORKER_BYTES + 2 * max(reference_bytes(subject.net, subject.batch) for subject in subjects)
    card = find_gpu() if any(comparison.runner.device == "gpu" for comparison in comparisons) else None
    return max(1, min(cpu_count(), 16, free_memory() // each, card.memory_bytes // _WORKER_BYTES if card else 16))


def _batches(comparisons: Sequence[Comparison]) -> list[list[Comparison]]:
    """Those that share their cases go to one worker."""
    batches: dict[object, list[Comparison]] = {}
    for comparison in comparisons:
        batches.setdefault((comparison.subject, comparison.runner.precision), []).append(comparison)
    return list(batches.values())


def _held_back(comparisons: Sequence[Comparison], label: str) -> dict[Comparison, CheckRecord]:
    later = [each for each in comparisons if each.subject.label == label and each.step != STEPS[0]]
    reason = f"The other back ends, until {label} is put right"
    return {each: _record(each, status="skipped", reason=reason) for each in later}


def run_comparisons(
    comparisons: Sequence[Comparison],
    timeout: float,
    progress: ProgressBar = no_progress,
    measure: Callable[[Comparison], tuple[str, float]] = measure,
) -> list[CheckRecord]:
    """One record for each comparison, in the order of STEPS. `timeout` is for each one, in seconds.

    A derivation that disagrees with autodiff is diagnosed, and its later steps are skipped: they would agree with it.
    """
    count = min(len(_batches(comparisons)), _worker_count(comparisons))
    workers = [Worker(job_environment(threads=max(1, cpu_count() // count))) for _ in range(count)]
    idle: queue.LifoQueue[Worker] = queue.LifoQueue()
    for worker in workers:
        idle.put(worker)
    records: dict[Comparison, CheckRecord] = {}
    stopped = Event()

    def run_one(worker: Worker, comparison: Comparison) -> CheckRecord:
        try:
            return judge(comparison, *worker.call(measure, comparison, timeout=timeout))
        except HandgradError as error:
            status = "skipped" if isinstance(error, BackendUnavailableError) else "failed"
            return _record(comparison, status=status, reason=str(error))

    def run_batch(batch: list[Comparison]) -> None:
        worker = idle.get()
        for comparison in batch:
            if not stopped.is_set():
                records[comparison] = run_one(worker, comparison)
                advance(f"{comparison.subject.net}, {comparison.runner.backend}, {comparison.runner.precision}")
        idle.put(worker)

    def run_all(some: Sequence[Comparison]) -> None:
        for done in as_completed([pool.submit(run_batch, batch) for batch in _batches(some)]):
            done.result()

    with ThreadPoolExecutor(count) as pool, progress("Checking", len(comparisons)) as advance:
        try:
            run_all(first := [comparison for comparison in comparisons if comparison.step == STEPS[0]])
            failed = {
                c.subject.label: c for c in reversed(first) if records[c].status == "failed" and records[c].tensor
            }
            for label, comparison in failed.items():
                with contextlib.suppress(HandgradError):  # then the failures stand unexplained
                    if findings := workers[0].call(diagnose, comparison.subject.net, timeout=timeout):
                        records[comparison] = replace(records[comparison], diagnosis=findings)
                        records |= _held_back(comparisons, label)
            run_all([comparison for comparison in comparisons if comparison not in records])
        finally:
            stopped.set()
            for worker in workers:
                worker.close()
    return sorted((records[comparison] for comparison in comparisons), key=lambda record: STEPS.index(record.step))
