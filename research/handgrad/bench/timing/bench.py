"""The job of `bench` and `report`: one network at one size, on several back ends."""

import functools
from collections.abc import Sequence

from handgrad.bench.check.agreement import require_room_for_reference
from handgrad.bench.check.schedule import Runner
from handgrad.bench.config import Cell, cell_of, require_timeable
from handgrad.bench.pool import ProgressBar, no_progress
from handgrad.bench.timing.measure import Workload, require_backend
from handgrad.bench.timing.record import TimingRecord
from handgrad.bench.timing.sampling import check_and_prepare
from handgrad.bench.timing.timer import Entrant, Timer
from handgrad.errors import HandgradError
from handgrad.model import Network
from handgrad.system.words import Note
from handgrad.system.workers import Worker


def run_bench(
    net: Network,
    batch: int,
    runners: Sequence[Runner],
    timeout: float,
    note: Note = lambda _: None,
    progress: ProgressBar = no_progress,
) -> list[TimingRecord]:
    """Each runner has a fresh process, and those on one device take turns. `timeout` is for one call, in seconds."""

    def workload_for(cell: Cell, worker: Worker) -> tuple[Workload]:
        require_timeable(cell.runner)
        try:
            worker.call(require_backend, cell)
        except HandgradError:
            worker.close()
            raise
        with timer.reference_worker:
            return (timer.workload(cell, "jax-autodiff"),)

    def entrant(place: int, cell: Cell) -> Entrant:
        worker = timer.worker_for(cell, f"runner {place}")
        return Entrant(cell, worker, check_and_prepare, functools.partial(workload_for, cell, worker))

    require_room_for_reference(net, batch)
    records = {}
    with Timer(timeout, note) as timer, progress("Timing", 2 * len(runners)) as advance:
        entrants = [entrant(place, cell_of(net, batch, runner)) for place, runner in enumerate(runners)]
        for device in dict.fromkeys(runner.device for runner in runners):
            with timer.alone(device):
                timed = timer.time_in_turns([each for each in entrants if each.cell.device == device], advance)
                timer.keep(0)
            for each, fields in timed.items():
                records[each] = TimingRecord.of(each.cell, fields)
                advance(str(records[each]))
    return [records[each] for each in entrants]
