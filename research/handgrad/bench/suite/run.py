"""Compiles and checks side by side, and then times each case's contenders in turns."""

import contextlib
import itertools
import math
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from handgrad.bench.check.agreement import distinct_rows, reference_bytes, require_room_for_reference
from handgrad.bench.check.schedule import Subject
from handgrad.bench.config import Cell, cell_of
from handgrad.bench.pool import Fields, Pool, ProgressBar, no_progress, outcome
from handgrad.bench.suite import trial
from handgrad.bench.suite.entries import Contender
from handgrad.bench.suite.record import SuiteRecord
from handgrad.bench.timing.ceilings import Ceilings
from handgrad.bench.timing.measure import require_backend
from handgrad.bench.timing.timer import Entrant, Timer
from handgrad.errors import HandgradError
from handgrad.system.hardware.gpu import find_gpu
from handgrad.system.hardware.host import cpu_count, free_memory
from handgrad.system.words import Note
from handgrad.system.workers import Worker, job_environment

# How long a back end takes to compile, where the others take 2. It decides their shares of the workers.
_COMPILE_COST = {"torch": 0, "torch-compile": 4}
_GPU_BYTES = 5 * 2**30  # what a worker may hold while it checks one of the standard shapes


class _Job(NamedTuple):
    case: int  # the index of its subject
    cell: Cell
    contender: Contender
    worker: Worker  # the same one checks it and times it, so nothing compiles twice


def _home(contender: Contender) -> str:
    """Contenders with one home share workers. The ways in JAX have their own, so none starts it beside PyTorch."""
    is_ours_in_jax = contender.way == "layer-fn" and contender.runner.backend != "jax-autodiff"
    return contender.runner.backend + " in JAX" * (contender.way == "scan" or is_ours_in_jax)


def _worker_counts(homes: set[str], device: str) -> dict[str, int]:
    gpu = find_gpu() if device == "gpu" else None
    room = min(cpu_count(), free_memory() // (4 * 2**30), gpu.memory_bytes // _GPU_BYTES if gpu else cpu_count())
    costs = {home: _COMPILE_COST.get(home, 2) for home in homes}
    return {home: max(1, math.ceil(room * cost / max(1, sum(costs.values())))) for home, cost in costs.items()}


def worker_environment(device: str) -> dict[str, str]:
    """On a CPU each worker has all the threads, since the worker that compiles a case also times it."""
    return job_environment(1 if device == "gpu" else cpu_count(), device) | {"TORCHINDUCTOR_COMPILE_THREADS": "1"}


def run_suite(
    subjects: Sequence[Subject],
    contenders: Sequence[Contender],
    timeout: float,
    note: Note = lambda _: None,
    progress: ProgressBar = no_progress,
) -> Iterator[SuiteRecord]:
    """Yields one record for each contender in each case. `timeout` is for one call of a worker, in seconds."""
    for subject in subjects:
        require_room_for_reference(subject.net, subject.batch)
    device, precision = contenders[0].runner.device, contenders[0].runner.precision
    counts = _worker_counts(set(map(_home, contenders)), device)
    environment = worker_environment(device)
    largest = 2**30 + max(reference_bytes(each.net, distinct_rows(each.net, each.batch)) for each in subjects)
    references_at_once = max(1, min(cpu_count(), len(subjects), free_memory() // (2 * largest)))

    def worker_of(home: str, case: int) -> Worker:
        return pool.worker(environment, name=(home, case % counts.get(home, 1)))

    def job_of(case: int, contender: Contender) -> _Job:
        cell = cell_of(subjects[case].net, subjects[case].batch, contender.runner)
        return _Job(case, cell, contender, worker_of(_home(contender), case))

    def save_workload(case: int) -> Path:
        worker = references.worker(job_environment(max(1, cpu_count() // references_at_once), "cpu"))
        return worker.call(trial.save_workload, subjects[case], precision, Path(folder, str(case)))

    def check(job: _Job) -> Fields:
        job.worker.call(require_backend, job.cell)
        return job.worker.call(trial.check, job.cell, job.contender, workloads[job.case].result())

    def check_in_order(worker: Worker) -> None:
        for job in (job for row in grid for job in row if job.worker is worker):
            checks[job] = outcome(check, job)
            advance(f"{job.cell.net}, {job.cell.backend}: check {checks[job]['status']}")

    def entrant_of(job: _Job) -> Entrant:
        return Entrant(job.cell, job.worker, trial.prepare, lambda: (job.contender, workloads[job.case].result()))

    def load(worker: Worker, case: int) -> None:
        with contextlib.suppress(HandgradError):  # the job's preparation reports it
            worker.call(trial.load_workload, workloads[case].result())

    def floor_of(subject: Subject) -> Fields:
        ceilings = Ceilings(rates["bytes_per_second"], rates["flops_per_second"])
        return {"floor_ms": ceilings.floor_ms(subject.net, subject.batch, precision), "ceilings": rates}

    with (
        tempfile.TemporaryDirectory(prefix="handgrad-") as folder,
        progress("Checking, then timing", 2 * len(subjects) * len(contenders)) as advance,
        Timer(timeout, note, at_once=sum(counts.values())) as pool,
        pool.alone(device),
    ):
        grid = [[job_of(case, contender) for contender in contenders] for case in range(len(subjects))]
        checks: dict[_Job, Fields] = {}
        with Pool(timeout, references_at_once) as references:
            workloads = [references.submit(save_workload, case) for case in range(len(subjects))]
            list(pool.map(check_in_order, {job.worker for row in grid for job in row}))

        has_steps = any(contender.way != "scan" for contender in contenders)  # a floor leaves out the optimizer
        rates = pool.ceilings_in(worker_of("torch", 0), device, precision, cpu_count()) if has_steps else {}
        for case, (subject, row) in enumerate(zip(subjects, grid, strict=True)):
            passed = {entrant_of(job): job for job in row if checks[job]["status"] == "ok"}
            list(pool.map(load, {each.worker for each in passed if each.worker.is_running}, itertools.repeat(case)))
            timings = {passed[entrant]: fields for entrant, fields in pool.time_in_turns(list(passed)).items()}
            called = {job.cell: fields.get("step_ms") for job, fields in timings.items() if job.contender.way == "call"}
            for job in row:
                fields = checks[job] | timings.get(job, {}) | {"shape": subject.size, "way": job.contender.way}
                fields |= floor_of(subject) if job.contender.way != "scan" else {}
                fields |= {"call_ms": called.get(job.cell)} if job.contender.way == "step" else {}
                advance(f"{subject.net}, {job.cell.backend}: timing {fields['status']}")
                yield SuiteRecord.of(job.cell, fields)
