"""Runs the cells that a folder lacks, on this machine or on a cluster."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from handgrad.bench.pool import ProgressBar
from handgrad.bench.sweep.grid import SweepGrid
from handgrad.bench.sweep.record import Machine, SweepRecord, differences
from handgrad.bench.sweep.results import holds_runs
from handgrad.bench.sweep.tasks import TRAINING, AnyCell, Record, SweepTask, task_of
from handgrad.bench.sweep.training.grid import TrainingGrid
from handgrad.bench.timing.record import machine_fields
from handgrad.bench.timing.timer import Timer
from handgrad.errors import HandgradError
from handgrad.system.folders import alone_in, append_whole, replace_file, write_files
from handgrad.system.hardware.gpu import find_gpu
from handgrad.system.hardware.host import cpu_count
from handgrad.system.storage import as_lines, numbered_lines, read_records
from handgrad.system.words import Note, count

RESULTS, RETRIED = "results.jsonl", "retried.jsonl"
_NEW_FOLDER = "choose a new folder with --out"


class SweepJournal:
    """One sweep at a time appends to a folder's records, and a case's are on the disk before the next starts."""

    def __init__(self, folder: Path, task: SweepTask) -> None:
        self.path = folder / RESULTS
        self._stored = self.path.read_bytes() if self.path.exists() else b""
        if self._stored and numbered_lines(self.path) and holds_runs(folder) != (task is TRAINING):
            raise HandgradError(f"{self.path} is from another task; give this sweep a folder of its own with --out")
        self.records: list[Record] = read_records(self.path, task.record) if self._stored else []
        if any(record.host is None for record in self.records):
            raise HandgradError(f"{self.path} is not from a sweep; give the sweep a folder of its own with --out")

    def require_one_machine(self, machines: Sequence[Machine]) -> None:
        """Each of `machines` must be like the others, and like one that has run cells here."""
        remedy = "or add --mix to accept that; every record names its machine"
        for machine in machines[1:]:
            if found := differences(machines[0], machine):
                raise HandgradError(f"the cluster's machines differ ({'; '.join(found)}). Use like machines, {remedy}")
        ran = [vars(record) for record in self.records if record.status != "skipped"]
        if ran and all(differences(earlier, machines[0]) for earlier in ran):
            found = differences(ran[-1], machines[0])
            raise HandgradError(
                f"{self.path} is from another machine or other versions ({'; '.join(found)}). "
                f"Choose a new folder with --out, {remedy}"
            )

    def resume(self, cells: Sequence[AnyCell], retry: bool) -> list[AnyCell]:
        """The cells that are left, which include those that were skipped, and with `retry` the failed and noisy.

        A last line that was cut short is dropped.
        """
        wanted = set(cells)

        def is_spoilt(record: Record) -> bool:
            return record.has_failed or (isinstance(record, SweepRecord) and bool(record.noisy))

        def runs_again(record: Record) -> bool:
            return record.cell in wanted and (record.status == "skipped" or (retry and is_spoilt(record)))

        if failures := [record for record in self.records if runs_again(record) and is_spoilt(record)]:
            append_whole(self.path.with_name(RETRIED), as_lines(failures).encode())
        self.records = [record for record in self.records if not runs_again(record)]
        if (content := as_lines(self.records).encode()) != self._stored:
            replace_file(self.path, content)
        done = {record.cell for record in self.records}
        return [cell for cell in cells if cell not in done]

    def add(self, record: Record) -> None:
        append_whole(self.path, as_lines([record]).encode())
        self.records.append(record)


@dataclass(frozen=True)
class Site:
    """Where the cells run: this machine, or a cluster."""

    has_gpu: bool
    machines: Sequence[Machine]
    cores: int  # that a cell can have on any of them
    run_all: Callable[[Sequence[AnyCell]], Iterator[Record]]
    is_here: bool = False  # then the cells read this machine's files


@contextmanager
def open_site(grid: SweepGrid | TrainingGrid, address: str | None, timeout: float, note: Note) -> Iterator[Site]:
    if address is None:
        with Timer(timeout, note, at_once=cpu_count()) as timer:

            def run_all(cells: Sequence[AnyCell]) -> Iterator[Record]:
                if cells:
                    task = task_of(cells[0])
                    for case in task.joined(task.cases_of(cells)):
                        yield from task.run_case(timer, case)

            yield Site(bool(find_gpu()), [machine_fields()], len(timer.cores), run_all, is_here=True)
        return
    from handgrad.bench.sweep.cluster import Cluster

    with closing(Cluster(address, timeout, note)) as cluster:
        has_gpu = cluster.has_gpu
        cells, _ = grid.cells(has_gpu, cores=max(grid.axes.get("threads", [1])))
        shares = cluster.open(has_gpu and any(cell.device == "gpu" for cell in cells))
        yield Site(has_gpu, [share.machine for share in shares], min(share.cores for share in shares), cluster.run_all)


def run_sweep(
    cells: Sequence[AnyCell], site: Site, folder: Path, retry: bool, mix: bool, note: Note, progress: ProgressBar
) -> list[Record]:
    """The record of each cell, whether from this run or an earlier one."""
    with alone_in(folder, "sweep"):
        journal = SweepJournal(folder, task := task_of(cells[0]))
        if not mix:
            journal.require_one_machine(site.machines)
        # This includes widths that only earlier records have, since a figure would join them in one curve.
        journal.records = task.attached(journal.records, [cell.network for cell in cells], _NEW_FOLDER)
        if site.is_here:
            task.require_current(cells, journal.records, _NEW_FOLDER)
        earlier_table, left = task.as_csv(journal.records), journal.resume(cells, retry)
        if done := len(cells) - len(left):
            note(f"{folder} already holds {done:,} of this sweep's {count(len(cells), task.noun)}.")
        if others := len({record.cell for record in journal.records} - set(cells)):
            note(f"{folder} also holds {count(others, task.noun)} of another grid, and `plot` will show them all.")
        try:
            with progress("Sweeping", len(left)) as advance:
                for record in site.run_all([task.placed(cell, folder) for cell in left]):
                    task.require_alike(record, journal.records, _NEW_FOLDER)
                    journal.add(record)
                    advance(str(record))
        finally:
            if journal.records:
                _write_table(task.as_csv(journal.records), earlier_table, folder, note)
    by_cell = {record.cell: record for record in journal.records}
    return [by_cell[cell] for cell in cells]


def _write_table(table: bytes, earlier_table: bytes, folder: Path, note: Note) -> None:
    """A table that holds only what the records did is replaced. One that the user has changed is set aside."""
    path = folder / "results.csv"
    if path.is_file() and earlier_table.startswith(path.read_bytes()):
        path.unlink()
    if earlier := write_files({path.name: table}, folder):
        note(f"The {path.name} that was there has moved to {earlier}")
