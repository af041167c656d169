"""The job of `bench` and `report`: one network at one size, on several back ends."""

import functools
import threading
from collections.abc import Callable, Sequence

from handgrad.bench.check.agreement import require_room_for_reference
from handgrad.bench.check.schedule import Runner
from handgrad.bench.config import Cell, cell_of, require_timeable
from handgrad.bench.pool import ProgressBar, no_progress
from handgrad.bench.timing.measure import SMALL_BYTES, Workload, require_backend
from handgrad.bench.timing.profiles.job import footprint
from handgrad.bench.timing.record import TimingRecord
from handgrad.bench.timing.sampling import check_and_prepare
from handgrad.bench.timing.timer import Entrant, Timer
from handgrad.errors import HandgradError
from handgrad.model import Network
from handgrad.system.hardware.gpu import find_gpu
from handgrad.system.hardware.host import cpu_count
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
    """`timeout` is for one call, in seconds."""
    require_room_for_reference(net, batch)
    with Timer(timeout, note, at_once=cpu_count()) as timer:
        return time_runners(timer, net, batch, runners, progress)


def time_runners(
    timer: Timer,
    net: Network,
    batch: int,
    runners: Sequence[Runner],
    progress: ProgressBar = no_progress,
    first: Callable[[], None] = lambda: None,
) -> list[TimingRecord]:
    """Each runner has a fresh process, and those on one device take turns. They stay for the timer's next job.

    `first` is other work, which ends before anything is timed. The runners' processes start meanwhile.
    """
    one_reference = threading.Lock()

    def workload_for(cell: Cell, worker: Worker) -> tuple[Workload]:
        require_timeable(cell.runner)
        if cell.device == "gpu" and not find_gpu():
            require_backend(cell)  # it refuses, and for that it needs no process
        try:
            worker.call(require_backend, cell)
        except HandgradError:
            worker.close()
            raise
        with one_reference:
            if (workload := timer.workload(cell, "jax-autodiff")).nbytes > SMALL_BYTES:
                timer.reference_worker.close()
        return (workload,)

    def entrant(place: int, cell: Cell) -> Entrant:
        is_first = (cell.backend, cell.device) not in [(each.backend, each.device) for each in runners[:place]]
        worker = timer.worker_for(cell, None if is_first else f"runner {place}")
        arguments = functools.cache(functools.partial(workload_for, cell, worker))
        return Entrant(cell, worker, check_and_prepare, arguments, afterwards=footprint)

    entrants = [entrant(place, cell_of(net, batch, runner)) for place, runner in enumerate(runners)]
    devices, records = dict.fromkeys(runner.device for runner in runners), {}
    startable = [each for each in entrants if each.cell.device == "cpu" or find_gpu()]
    with timer.alone("gpu" if "gpu" in devices else "cpu"), timer.starting(startable):
        first()
    with progress("Timing", 2 * len(runners)) as advance:
        for device in devices:
            with timer.alone(device):
                on_device = [each for each in entrants if each.cell.device == device]
                timed = timer.time_in_turns(on_device, advance, side_by_side=True)
            for each, fields in timed.items():
                records[each] = TimingRecord.of(each.cell, fields)
                advance(str(records[each]))
    return [records[each] for each in entrants]
