"""What a sweep needs to know of its task, which is to time steps or to train. All else is the same for both."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from handgrad.bench.config import Cell
from handgrad.bench.sweep import job, record, results
from handgrad.bench.sweep.training import job as runs
from handgrad.bench.sweep.training.record import RunCell, RunRecord
from handgrad.bench.timing.timer import Timer

AnyCell = Cell | RunCell
Record = record.SweepRecord | RunRecord
_MOST_CALLS = 20  # that a timed cell makes of its workers, each of which has its own limit


@dataclass(frozen=True)
class SweepTask:
    noun: str
    record: Any  # the class
    cases_of: Callable[[Sequence[Any]], list[list[Any]]]  # the cells that one job takes together
    run_case: Callable[[Timer, Sequence[Any]], list[Any]]
    most_seconds: Callable[[float], float]  # of a cell, given --timeout
    as_csv: Callable[[Sequence[Any]], bytes]
    attached: Callable[[Sequence[Any], Sequence[str], str], list[Any]]  # refuses records of a network that has changed
    joined: Callable[[list[list[Any]]], list[list[Any]]] = list  # on one machine, where no other waits for a job
    placed: Callable[[Any, Path], Any] = lambda cell, folder: cell
    require_alike: Callable[[Any, Sequence[Any], str], None] = lambda new, earlier, remedy: None
    require_current: Callable[[Sequence[Any], Sequence[Any], str], None] = lambda cells, records, remedy: None


TIMING = SweepTask(
    noun="cell",
    record=record.SweepRecord,
    cases_of=job.cases_of,
    run_case=job.run_case,
    most_seconds=lambda timeout: _MOST_CALLS * timeout,
    as_csv=results.as_csv,
    attached=record.attached,
    joined=job.joined,
)
TRAINING = SweepTask(
    noun="run",
    record=RunRecord,
    cases_of=lambda cells: [[cell] for cell in cells],
    run_case=lambda timer, cells: [runs.run_cell(timer, cell) for cell in cells],
    most_seconds=lambda timeout: runs.MOST_SECONDS,
    as_csv=results.runs_as_csv,
    attached=runs.require_same_networks,
    placed=lambda cell, folder: replace(cell, sweep_folder=folder.resolve()),
    require_alike=runs.require_same_data,
    require_current=runs.require_current_data,
)


def task_of(cell: AnyCell) -> SweepTask:
    return TRAINING if isinstance(cell, RunCell) else TIMING
