"""`stress`: one run, from a request to its log."""

from collections.abc import Sequence
from datetime import datetime

from handgrad.bench.pool import Pool
from handgrad.bench.stress.coordinator import Coordinator, Show
from handgrad.bench.stress.devices import Place
from handgrad.bench.stress.log import LogWriter
from handgrad.bench.stress.records import End, Header
from handgrad.bench.stress.request import Assignment, Request
from handgrad.bench.timing.record import machine_fields
from handgrad.system.hardware.host import free_memory, quota_below

_SCALING_SHARE = 0.25  # of a workload's time, with several workers
_EVERY_COUNT_UP_TO = 8


def fewer_workers(workers: int) -> list[int]:
    """The stages after the full load. They go downwards, so that a GPU never starts one cold."""
    return [count for count in range(workers - 1, 0, -1) if workers <= _EVERY_COUNT_UP_TO or count.bit_count() == 1]


def header_of(request: Request, places: Sequence[Place]) -> Header:
    cores = len({core for place in places for core in place.cores})
    return Header(
        started=datetime.now().astimezone().isoformat(timespec="seconds"),
        seconds=request.seconds,
        workloads=request.workloads,
        devices=[place.device for place in places],
        cores=cores,
        fill=request.fill,
        **machine_fields(),
        cpu_quota=quota_below(cores),
    )


def stress(request: Request, places: Sequence[Place], journal: LogWriter, show: Show) -> None:
    """Runs every workload. Ctrl-C is not raised again: the log tells of it."""
    try:
        for workload in request.workloads:
            _run_workload(request, workload, places, journal, show)
        journal.add(End(interrupted=False))
    except KeyboardInterrupt:
        journal.add(End(interrupted=True))


def _run_workload(request: Request, workload: str, places: Sequence[Place], journal: LogWriter, show: Show) -> None:
    """It gets fresh processes, so that neither memory nor a failed context is left from the workload before."""
    versions, seconds = journal.log.header.versions, request.seconds / len(request.workloads)
    has_triton = bool(versions["triton"] and versions["c++"])  # XLA calls our kernels through a little C++
    host_fill_bytes = int((request.fill or 0) * free_memory() / len(places))
    with Pool(request.timeout, len(places)) as pool:
        coordinator = Coordinator(pool, workload, journal, show)
        coordinator.begin(places, Assignment(request, workload, places[0].device, has_triton, host_fill_bytes))
        stages = fewer_workers(len(coordinator.members))
        coordinator.load(len(coordinator.members), seconds * (1 - _SCALING_SHARE * bool(stages)))
        for workers in stages:
            if workers < len(coordinator.members):
                coordinator.load(workers, seconds * _SCALING_SHARE / len(stages))
        coordinator.finish()
        coordinator.run_controls()
