"""A sweep's folder. One sweep at a time appends to its records, and each record is on the disk before the next cell."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from handgrad.bench.config import Cell
from handgrad.bench.sweep.record import Machine, SweepRecord, attached, differences
from handgrad.errors import HandgradError
from handgrad.system.folders import alone_in, replace_file
from handgrad.system.storage import as_lines, read_records

RESULTS, RETRIED = "results.jsonl", "retried.jsonl"


class SweepJournal:
    def __init__(self, folder: Path) -> None:
        self.path = folder / RESULTS
        self._stored = self.path.read_bytes() if self.path.exists() else b""
        self.records = read_records(self.path, SweepRecord) if self._stored else []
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

    def require_same_networks(self, cells: Sequence[Cell]) -> None:
        """This includes widths that only earlier records have, since a figure would join them in one curve."""
        self.records = attached(self.records, [cell.network for cell in cells], "choose a new folder with --out")

    def resume(self, cells: Sequence[Cell], retry: bool) -> list[Cell]:
        """The cells that are left, which include those that were skipped, and with `retry` those that failed.

        A last line that was cut short is dropped.
        """
        wanted = set(cells)

        def runs_again(record: SweepRecord) -> bool:
            return record.cell in wanted and (record.status == "skipped" or (retry and record.has_failed))

        if failures := [record for record in self.records if runs_again(record) and record.has_failed]:
            _append(self.path.with_name(RETRIED), failures)
        self.records = [record for record in self.records if not runs_again(record)]
        if (content := as_lines(self.records).encode()) != self._stored:
            replace_file(self.path, content)
        done = {record.cell for record in self.records}
        return [cell for cell in cells if cell not in done]

    def add(self, record: SweepRecord) -> None:
        _append(self.path, [record])
        self.records.append(record)


def _append(path: Path, records: Iterable[SweepRecord]) -> None:
    with path.open("ab") as file:
        file.write(as_lines(records).encode())
        file.flush()
        os.fsync(file.fileno())


@contextmanager
def open_journal(folder: Path) -> Iterator[SweepJournal]:
    with alone_in(folder, "sweep"):
        yield SweepJournal(folder)
