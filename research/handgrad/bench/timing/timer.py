"""Drives the timing workers: the pool of one GPU and its cores, and jobs that run one after another or take turns."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

from handgrad.bench.check.agreement import require_room_for_reference
from handgrad.bench.check.schedule import Runner
from handgrad.bench.config import Cell, cell_of, require_timeable
from handgrad.bench.pool import Fields, Pool, ProgressBar, no_progress, outcome
from handgrad.bench.timing.ceilings import measure_ceilings
from handgrad.bench.timing.clock import SAMPLES
from handgrad.bench.timing.locks import alone_on, first_gpu
from handgrad.bench.timing.measure import Workload, make_workload, require_backend
from handgrad.bench.timing.record import TimingRecord
from handgrad.bench.timing.sampling import check_and_time
from handgrad.errors import HandgradError
from handgrad.model import Network
from handgrad.system.hardware.host import allowed_cores, free_memory
from handgrad.system.words import Note
from handgrad.system.workers import Worker, job_environment

Key = TypeVar("Key")
_MOST_KEPT_BYTES = 2**32  # of workloads, which the next back end would otherwise compute again
_CEILINGS_SECONDS = 120
# BLAS's threads then sleep at once. Otherwise they would still be spinning when the timing starts.
_NO_SPINNING = {"OPENBLAS_THREAD_TIMEOUT": "4", "OMP_WAIT_POLICY": "passive"}


class Timer(Pool):
    """A pool for one job at a time, on the first visible GPU and on `cores`, which by default are all."""

    def __init__(self, timeout: float = 600, note: Note = lambda _: None, cores: Sequence[int] = ()) -> None:
        super().__init__(timeout)
        self.cores = list(cores or allowed_cores())
        self.gpu = first_gpu()
        self.reference_worker = Worker(job_environment(len(self.cores), "cpu") | _NO_SPINNING, self.cores, timeout)
        self._note_once = functools.cache(note)
        self._workloads: dict[tuple[Cell, str], Workload | HandgradError] = {}
        self._room = min(_MOST_KEPT_BYTES, free_memory() // 16)
        self.ceilings = functools.cache(self._measure_ceilings)

    def __exit__(self, *_: object) -> None:
        self.reference_worker.close()
        super().__exit__()

    def worker_for(self, cell: Cell, name: str | None = None, **environment: str) -> Worker:
        """Unless a `name` is given, the cells of one back end share a worker."""
        environment |= job_environment(cell.threads, cell.device)
        return self.worker(environment, self.cores[: cell.threads], name or cell.backend)

    def workload(self, cell: Cell, against: str) -> Workload:
        """Workloads are kept while there is room. After that, each new one takes the place of the last."""
        key = replace(cell, backend="", device="", threads=0), against
        if key not in self._workloads:
            if sum(each.nbytes for each in self._workloads.values() if isinstance(each, Workload)) > self._room:
                self._workloads.popitem()
            require_room_for_reference(cell.net, cell.batch)
            try:
                self._workloads[key] = self.reference_worker.call(
                    make_workload, cell.net, cell.batch, cell.precision, against
                )
            except HandgradError as error:
                self._workloads[key] = type(error)(f"the reference could not be computed: {error}")
        if isinstance(found := self._workloads[key], HandgradError):
            raise found
        return found

    def _measure_ceilings(self, device: str, precision: str, threads: int) -> dict[str, float] | None:
        """Returns None where PyTorch cannot measure them, which costs only the roofline plot."""
        with (
            self.worker(job_environment(threads, device), self.cores[:threads]) as worker,
            contextlib.suppress(HandgradError),
        ):
            return vars(worker.call(measure_ceilings, device, precision, timeout=_CEILINGS_SECONDS))
        return None

    def alone(self, device: str) -> contextlib.AbstractContextManager[None]:
        return alone_on(self.cores, [self.gpu] * (device == "gpu"), self._note_once)


def take_turns(jobs: Mapping[Key, Callable[[int], Fields]], rounds: int) -> dict[Key, Fields]:
    """Each job takes its share of the samples in each round, so that a slow spell falls on all of them alike.

    A job is given the number of samples, and returns lists of them. One that returns a failure loses all its samples.
    """
    taken: dict[Key, Fields] = {key: {"status": "ok"} for key in jobs}
    for key in rounds * list(jobs):
        if (earlier := taken[key])["status"] == "ok":
            taken[key] = latest = {"status": "ok"} | jobs[key](SAMPLES // rounds)
            for name in earlier.keys() & latest.keys():
                if isinstance(latest[name], list):
                    latest[name] = earlier[name] + latest[name]
                elif name == "calls_per_sample":
                    latest[name] = min(earlier[name], latest[name], key=lambda calls: calls["step"])
    return taken


def run_bench(
    net: Network, batch: int, runners: Sequence[Runner], timeout: float, progress: ProgressBar = no_progress
) -> list[TimingRecord]:
    """Times each runner in a fresh process, and returns its record. `timeout` is for each one, in seconds."""

    def time_alone(cell: Cell) -> Fields:
        require_timeable(cell.runner)
        with timer.worker_for(cell) as worker:
            worker.call(require_backend, cell)
            with timer.reference_worker:
                workload = timer.workload(cell, "jax-autodiff")
            return worker.call(check_and_time, cell, workload)

    require_room_for_reference(net, batch)
    records = []
    with Timer(timeout) as timer, progress("Timing", len(runners)) as advance:
        for cell in (cell_of(net, batch, runner) for runner in runners):
            records.append(TimingRecord.of(cell, outcome(time_alone, cell)))
            advance(str(records[-1]))
    return records
