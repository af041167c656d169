"""Runs the cells that a folder lacks, on this machine or on a cluster."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from handgrad.bench.sweep.grid import Cell, Grid, outcome
from handgrad.bench.sweep.journal import open_journal
from handgrad.bench.sweep.record import Machine, SweepRecord
from handgrad.bench.sweep.results import as_csv
from handgrad.bench.sweep.station import Station
from handgrad.system.folders import write_files
from handgrad.system.hardware.gpu import find_gpu
from handgrad.system.words import Note, count

Progress = Callable[[int], AbstractContextManager[Note]]  # of the number of cells


@dataclass(frozen=True)
class Site:
    has_gpu: bool
    stations: Sequence[tuple[Machine, int]]  # with the cores of each
    run_all: Callable[[Sequence[Cell]], Iterator[SweepRecord]]

    @property
    def cores(self) -> int:
        """What every station has, so that any can run any cell."""
        return min(cores for _, cores in self.stations)


@contextmanager
def open_site(grid: Grid, address: str | None, timeout: float, note: Note) -> Iterator[Site]:
    if address is None:
        with closing(Station(timeout, note=note)) as station:
            yield Site(bool(find_gpu()), [station.describe()], station.run_all)
        return
    from handgrad.bench.sweep.cluster import Cluster

    with closing(Cluster(address, timeout)) as cluster:
        has_gpu = cluster.has_gpu
        cells, _ = grid.cells(has_gpu, cores=max(grid.axes.get("threads", [1])))
        try:
            yield Site(has_gpu, cluster.open(has_gpu and any(c.device == "gpu" for c in cells)), cluster.run_all)
        finally:
            for reason in cluster.absent:
                note(reason)


def run_sweep(
    cells: Sequence[Cell], site: Site, folder: Path, retry: bool, mix: bool, note: Note, progress: Progress
) -> list[SweepRecord]:
    """The record of each cell, whether from this run or an earlier one."""
    with open_journal(folder) as journal:
        if not mix:
            journal.require_one_machine([machine for machine, _ in site.stations])
        journal.require_same_networks(cells)
        earlier_table, left = as_csv(journal.records), journal.resume(cells, retry)
        if done := len(cells) - len(left):
            note(f"{folder} already holds {done:,} of this sweep's {count(len(cells), 'cell')}.")
        if others := len(set(map(Cell.of, journal.records)) - set(cells)):
            note(f"{folder} also holds {count(others, 'cell')} of another grid, and `plot` will show them all.")
        try:
            with progress(len(left)) as advance:
                for record in site.run_all(left):
                    journal.add(replace(record, network_digest=Cell.of(record).net.digest))
                    advance(outcome(record))
        finally:
            if journal.records:
                _write_table(as_csv(journal.records), earlier_table, folder, note)
    by_cell = {Cell.of(record): record for record in journal.records}
    return [by_cell[cell] for cell in cells]


def _write_table(table: bytes, earlier_table: bytes, folder: Path, note: Note) -> None:
    """A table that holds only what the records did is replaced. One that the user has changed is set aside."""
    path = folder / "results.csv"
    if path.is_file() and earlier_table.startswith(path.read_bytes()):
        path.unlink()
    if earlier := write_files({path.name: table}, folder):
        note(f"The {path.name} that was there has moved to {earlier}")
