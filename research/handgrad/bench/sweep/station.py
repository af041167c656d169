"""Checks and times cells one after another, in workers that are reused. Whatever goes wrong becomes the record."""

import contextlib
import functools
import os
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from filelock import AcquireReturnProxy, FileLock, Timeout

from handgrad.bench.check.agreement import require_room_for_reference
from handgrad.bench.check.schedule import Runner
from handgrad.bench.suite.ceilings import measure_ceilings
from handgrad.bench.sweep.grid import Cell
from handgrad.bench.sweep.record import Machine, SweepRecord
from handgrad.bench.timing.bench import failure_fields, machine_fields
from handgrad.bench.timing.measure import Workload, make_workload, measure_on, require_backend
from handgrad.errors import DoesNotFitError, HandgradError
from handgrad.model.networks.base import Network
from handgrad.system.hardware.gpu import require_gpu
from handgrad.system.hardware.host import allowed_cores, free_memory
from handgrad.system.words import Note
from handgrad.system.workers import Worker, job_environment
from handgrad_native.cache import cache_folder

Measure = Callable[[Network, Runner, Workload], dict[str, Any]]
_MOST_KEPT_BYTES = 2**32  # of workloads, which the next back end would otherwise compute again
_CEILINGS_TIMEOUT = 120


class Station:
    """The first visible GPU, and the `share`-th run of `cores` among the cores that this process may use."""

    def __init__(
        self,
        timeout: float = 600,
        cores: int | None = None,
        share: int = 0,
        node: str | None = None,
        measure: Measure = measure_on,
        note: Note = lambda _: None,
    ) -> None:
        allowed = allowed_cores()
        self._cores = (allowed[share * cores :][:cores] or allowed[:cores]) if cores else allowed
        self._timeout, self._node, self._measure = timeout, node, measure
        self._say_waiting = functools.cache(
            lambda: note("Another job is timing on this machine, so the two take turns.")
        )
        self._card = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0].strip()
        # Its BLAS threads sleep at once, or they would still be spinning when the timing starts.
        quiet = {"OPENBLAS_THREAD_TIMEOUT": "4", "OMP_WAIT_POLICY": "passive"}
        self._checker = Worker(job_environment(len(self._cores), "cpu") | quiet, self._cores)
        self._timer, self._timer_kind = Worker(), ("", "", 0)
        self._workloads: dict[tuple[Any, ...], Workload] = {}
        self._room = min(_MOST_KEPT_BYTES, free_memory() // 16)
        self.ceilings = functools.cache(self._measure_ceilings)

    def describe(self) -> tuple[Machine, int]:
        """The machine, and the most threads that a cell can have."""
        return machine_fields(), len(self._cores)

    def run(self, cell: Cell) -> SweepRecord:
        card = self._card if cell.device == "gpu" else None
        with self.alone(cell.device):
            started = time.time()
            try:
                outcome = {"status": "ok", **self._attempt(cell)}
            except HandgradError as error:
                outcome = failure_fields(error)
            place: dict[str, Any] = {
                "host": socket.gethostname(),
                "node": self._node,
                "card": card,
                "cores": self._cores[: cell.threads],
            }
            return SweepRecord(
                **vars(cell), **machine_fields(), **outcome, **place, started=started, finished=time.time()
            )

    def run_all(self, cells: Sequence[Cell]) -> Iterator[SweepRecord]:
        return map(self.run, cells)

    def close(self) -> None:
        self._checker.close()
        self._timer.close()

    @contextlib.contextmanager
    def alone(self, device: str) -> Iterator[None]:
        """Other stations on this host wait for these cores and this GPU.

        One that waits holds the turnstile, so the one that it waits for cannot pass it to take them again.
        """
        with contextlib.ExitStack() as held:
            with self._locked("turnstile"):
                for part in [*(f"core-{core}" for core in self._cores), *[f"card-{self._card}"] * (device == "gpu")]:
                    held.enter_context(self._locked(part, self._say_waiting))
            yield

    def _locked(self, part: str, waiting: Callable[[], object] = lambda: None) -> AcquireReturnProxy:
        lock = FileLock(cache_folder() / f"{socket.gethostname()}-{part}.lock".replace("/", "-"))
        try:
            return lock.acquire(timeout=0)
        except Timeout:
            waiting()
            return lock.acquire()

    def worker(self, device: str, threads: int, **environment: str) -> Worker:
        return Worker(job_environment(threads, device) | environment, self._cores[:threads])

    def _attempt(self, cell: Cell) -> dict[str, Any]:
        if cell.device == "gpu":
            require_gpu()
        net, kind = cell.net, (cell.backend, cell.device, cell.threads)
        require_room_for_reference(net, cell.batch)
        is_reused = kind == self._timer_kind
        if not is_reused:
            self._timer.close()
            self._timer, self._timer_kind = self.worker(cell.device, cell.threads), kind
        self._timer.call(require_backend, net, cell.runner, timeout=self._timeout)
        ceilings = self.ceilings(cell.device, cell.precision, cell.threads)
        arguments = self._measure, net, cell.runner, self.workload(cell)
        try:
            fields = self._timer.call(*arguments, timeout=self._timeout)
        except DoesNotFitError:
            if not is_reused:
                raise
            self._timer.close()  # earlier cells may have left its memory in pieces
            fields = self._timer.call(*arguments, timeout=self._timeout)
        return fields | {"ceilings": ceilings}

    def workload(self, cell: Cell) -> Workload:
        key = cell.network, cell.n, cell.m, cell.batch, cell.precision, cell.reference
        if key in self._workloads:
            return self._workloads[key]
        try:
            arguments = cell.net, cell.batch, cell.precision, cell.reference
            workload = self._checker.call(make_workload, *arguments, timeout=self._timeout)
        except HandgradError as error:
            raise type(error)(f"the reference could not be computed: {error}") from None
        if workload.nbytes <= self._room:
            self._workloads[key], self._room = workload, self._room - workload.nbytes
        return workload

    def _measure_ceilings(self, device: str, precision: str, threads: int) -> dict[str, float] | None:
        """None where PyTorch cannot measure them, which costs the roofline only."""
        with self.worker(device, threads) as worker, contextlib.suppress(HandgradError):
            return vars(worker.call(measure_ceilings, device, precision, timeout=_CEILINGS_TIMEOUT))
        return None
