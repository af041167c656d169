"""`bench`: times one network on several back ends, one after another, each in a fresh process."""

from collections.abc import Sequence

from handgrad.bench.check.agreement import require_room_for_reference
from handgrad.bench.check.schedule import Runner
from handgrad.bench.config import Cell, cell_of, require_timeable
from handgrad.bench.pool import Fields, ProgressBar, no_progress, outcome
from handgrad.bench.timing.measure import check_and_time, require_backend
from handgrad.bench.timing.record import TimingRecord
from handgrad.bench.timing.timer import Timer
from handgrad.model.network import Network


def run_bench(
    net: Network, batch: int, runners: Sequence[Runner], timeout: float, progress: ProgressBar = no_progress
) -> list[TimingRecord]:
    """Returns one record for each runner. `timeout` is for each one, in seconds."""

    def time_alone(cell: Cell) -> Fields:
        require_timeable(cell.runner)
        with timer.worker_for(cell) as worker:
            worker.call(require_backend, cell)
            with timer.reference_worker:
                workload = timer.workload(cell, "jax-autodiff")
            return worker.call(check_and_time, cell, workload)

    require_room_for_reference(net, batch)
    records = []
    with Timer(timeout) as timer, progress("Timing", len(runners)) as advance:
        for cell in (cell_of(net, batch, runner) for runner in runners):
            records.append(TimingRecord.of(cell, outcome(time_alone, cell)))
            advance(str(records[-1]))
    return records
