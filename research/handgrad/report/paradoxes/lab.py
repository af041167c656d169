"""Takes probes' samples, each library in a worker of its own. They take turns, so a slow spell falls on all alike."""

import tempfile
from collections.abc import Sequence

from handgrad.backends.base import out_of_memory_as_error
from handgrad.bench.check.agreement import require_room_for_reference
from handgrad.bench.sweep.station import Station
from handgrad.bench.timing.clock import SAMPLES
from handgrad.bench.timing.measure import Workload
from handgrad.report.paradoxes.probes import Probe, Reading, Rig, Sampler
from handgrad.system.workers import Worker

_ROUNDS = 5
_CACHES = ("HANDGRAD_CACHE", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "JAX_COMPILATION_CACHE_DIR")
_MOST_IDLE_WORKERS = 4
_samplers: dict[Probe, Sampler] = {}  # in a worker


def _prepare(probe: Probe, workload: Workload) -> None:
    with out_of_memory_as_error(probe.cell.net, probe.cell.batch):
        _samplers[probe] = probe.method(Rig(probe.cell, workload), *probe.options)


def _sample(probe: Probe, count: int) -> list[float]:
    with out_of_memory_as_error(probe.cell.net, probe.cell.batch):
        return _samplers[probe](count)


def _forget() -> None:
    _samplers.clear()


class Lab:
    def __init__(self, station: Station, timeout: float) -> None:
        self._station, self._timeout = station, timeout
        self._workers: dict[tuple[str, str, int], Worker] = {}  # the last used last

    def measure(self, readings: Sequence[Reading]) -> list[list[float]]:
        probes = list(dict.fromkeys(probe for each in readings for _, probe in each.terms))
        with self._station.alone("gpu" if any(probe.cell.device == "gpu" for probe in probes) else "cpu"):
            try:
                taken = {probe: self._once(probe) for probe in probes if probe.in_new_process}
                taken |= self._in_turns([probe for probe in probes if not probe.in_new_process])
            except BaseException:
                self.close()  # the other workers hold what they have prepared
                raise
        return [each.samples(taken) for each in readings]

    def close(self) -> None:
        while self._workers:
            self._workers.popitem()[1].close()

    def _start(self, worker: Worker, probe: Probe) -> None:
        require_room_for_reference(probe.cell.net, probe.cell.batch)
        worker.call(_prepare, probe, self._station.workload(probe.cell), timeout=self._timeout)

    def _once(self, probe: Probe) -> list[float]:
        with (
            tempfile.TemporaryDirectory(prefix="handgrad-") as empty,
            self._station.worker(probe.cell.device, probe.cell.threads, **dict.fromkeys(_CACHES, empty)) as worker,
        ):
            self._start(worker, probe)
            return worker.call(_sample, probe, 1, timeout=self._timeout)

    def _in_turns(self, probes: Sequence[Probe]) -> dict[Probe, list[float]]:
        workers = {probe: self._worker(probe) for probe in probes}
        for probe, worker in workers.items():
            self._start(worker, probe)
        taken: dict[Probe, list[float]] = {probe: [] for probe in probes}
        for probe in _ROUNDS * list(probes):
            taken[probe] += workers[probe].call(_sample, probe, SAMPLES // _ROUNDS, timeout=self._timeout)
        for worker in set(workers.values()):
            worker.call(_forget, timeout=self._timeout)
        for kind in list(self._workers)[:-_MOST_IDLE_WORKERS]:
            self._workers.pop(kind).close()
        return taken

    def _worker(self, probe: Probe) -> Worker:
        cell = probe.cell
        kind = cell.backend.partition("-")[0], cell.device, cell.threads
        worker = self._workers.pop(kind, None)
        self._workers[kind] = worker or self._station.worker(cell.device, cell.threads)
        return self._workers[kind]
