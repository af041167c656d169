"""Runs the cells that a folder lacks, on this machine or on a cluster."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from handgrad.bench.config import Cell
from handgrad.bench.pool import ProgressBar
from handgrad.bench.sweep.grid import SweepGrid
from handgrad.bench.sweep.job import run_cell
from handgrad.bench.sweep.journal import open_journal
from handgrad.bench.sweep.record import Machine, SweepRecord
from handgrad.bench.sweep.results import as_csv
from handgrad.bench.timing.record import machine_fields
from handgrad.bench.timing.timer import Timer
from handgrad.system.folders import write_files
from handgrad.system.hardware.gpu import find_gpu
from handgrad.system.words import Note, count


@dataclass(frozen=True)
class Site:
    """Where the cells run: this machine, or a cluster."""

    has_gpu: bool
    machines: Sequence[Machine]
    cores: int  # that a cell can have on any of them
    run_all: Callable[[Sequence[Cell]], Iterator[SweepRecord]]


@contextmanager
def open_site(grid: SweepGrid, address: str | None, timeout: float, note: Note) -> Iterator[Site]:
    if address is None:
        with Timer(timeout, note) as timer:
            yield Site(
                bool(find_gpu()),
                [machine_fields()],
                len(timer.cores),
                lambda cells: (run_cell(timer, cell) for cell in cells),
            )
        return
    from handgrad.bench.sweep.cluster import Cluster

    with closing(Cluster(address, timeout, note)) as cluster:
        has_gpu = cluster.has_gpu
        cells, _ = grid.cells(has_gpu, cores=max(grid.axes.get("threads", [1])))
        shares = cluster.open(has_gpu and any(cell.device == "gpu" for cell in cells))
        yield Site(has_gpu, [share.machine for share in shares], min(share.cores for share in shares), cluster.run_all)


def run_sweep(
    cells: Sequence[Cell], site: Site, folder: Path, retry: bool, mix: bool, note: Note, progress: ProgressBar
) -> list[SweepRecord]:
    """The record of each cell, whether from this run or an earlier one."""
    with open_journal(folder) as journal:
        if not mix:
            journal.require_one_machine(site.machines)
        journal.require_same_networks(cells)
        earlier_table, left = as_csv(journal.records), journal.resume(cells, retry)
        if done := len(cells) - len(left):
            note(f"{folder} already holds {done:,} of this sweep's {count(len(cells), 'cell')}.")
        if others := len({record.cell for record in journal.records} - set(cells)):
            note(f"{folder} also holds {count(others, 'cell')} of another grid, and `plot` will show them all.")
        try:
            with progress("Sweeping", len(left)) as advance:
                for record in site.run_all(left):
                    journal.add(record)
                    advance(str(record))
        finally:
            if journal.records:
                _write_table(as_csv(journal.records), earlier_table, folder, note)
    by_cell = {record.cell: record for record in journal.records}
    return [by_cell[cell] for cell in cells]


def _write_table(table: bytes, earlier_table: bytes, folder: Path, note: Note) -> None:
    """A table that holds only what the records did is replaced. One that the user has changed is set aside."""
    path = folder / "results.csv"
    if path.is_file() and earlier_table.startswith(path.read_bytes()):
        path.unlink()
    if earlier := write_files({path.name: table}, folder):
        note(f"The {path.name} that was there has moved to {earlier}")
