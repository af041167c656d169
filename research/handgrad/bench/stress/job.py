"""`stress`: one run, from a request to its folder."""

from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import Protocol

from handgrad import __version__
from handgrad.bench.stress.crew import Crew, Show
from handgrad.bench.stress.devices import Place
from handgrad.bench.stress.log import LOG, Journal, Log, journal_in
from handgrad.bench.stress.records import End, Header
from handgrad.bench.stress.request import Request
from handgrad.bench.stress.station import Assignment
from handgrad.system.folders import alone_in, set_aside
from handgrad.system.hardware import summary
from handgrad.system.hardware.host import free_memory, quota_below
from handgrad.system.words import Note

_SCALING_SHARE = 0.25  # of a workload's time, with several workers
_EVERY_COUNT_UP_TO = 8


class Page(Protocol):
    """Renders a log as the files of a page."""

    FILES: tuple[str, ...]

    def files(self, log: Log) -> dict[str, bytes]: ...


def fewer_workers(workers: int) -> list[int]:
    """The stages after the full load. They go downwards, so that a GPU never starts one cold."""
    return [count for count in range(workers - 1, 0, -1) if workers <= _EVERY_COUNT_UP_TO or count.bit_count() == 1]


def stress(request: Request, places: Sequence[Place], folder: Path, page: Page, show: Show, note: Note) -> Log:
    """However it ends, the folder gets the log and the page so far. Ctrl-C is not raised again: the log tells of it."""
    cores = len({core for place in places for core in place.cores})
    header = Header(
        started=datetime.now().astimezone().isoformat(timespec="seconds"),
        seconds=request.seconds,
        workloads=request.workloads,
        devices=[place.device for place in places],
        cores=cores,
        fill=request.fill,
        hardware=summary.hardware(),
        versions=summary.versions(),
        handgrad_version=__version__,
        cpu_quota=quota_below(cores),
    )
    with alone_in(folder, "stress"):
        if earlier := set_aside([LOG, *page.FILES], folder):
            note(f"The run that was there has moved to {earlier}")
        with journal_in(folder, header) as journal:
            try:
                for workload in request.workloads:
                    _run_workload(request, workload, places, journal, show)
                journal.add(End(interrupted=False))
            except KeyboardInterrupt:
                journal.add(End(interrupted=True))
            finally:
                for name, content in page.files(journal.log).items():
                    (folder / name).write_bytes(content)
    return journal.log


def _run_workload(request: Request, workload: str, places: Sequence[Place], journal: Journal, show: Show) -> None:
    """In fresh processes, so that neither memory nor a failed context is left from the workload before."""
    versions, seconds = journal.log.header.versions, request.seconds / len(request.workloads)
    has_triton = bool(versions["triton"] and versions["c++"])  # XLA calls our kernels through a little C++
    host_fill_bytes = int((request.fill or 0) * free_memory() / len(places))
    with Crew(places, workload, bool(request.fill), journal, show) as crew:
        crew.begin(Assignment(request, workload, places[0].device, has_triton, host_fill_bytes))
        stages = fewer_workers(len(crew.members))
        crew.load(len(crew.members), seconds * (1 - _SCALING_SHARE * bool(stages)))
        for workers in stages:
            if workers < len(crew.members):
                crew.load(workers, seconds * _SCALING_SHARE / len(stages))
        crew.finish()
        crew.run_controls()
