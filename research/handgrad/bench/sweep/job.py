"""One job of a sweep: the cells of one case, which take turns. The cells of one back end share a worker."""

import functools
import socket
import time
from collections.abc import Sequence
from dataclasses import replace

from handgrad.bench.check.agreement import require_room_for_reference
from handgrad.bench.config import Cell
from handgrad.bench.sweep.record import SweepRecord
from handgrad.bench.timing.measure import Workload, require_backend
from handgrad.bench.timing.sampling import check_and_prepare
from handgrad.bench.timing.timer import Entrant, Timer
from handgrad.system.hardware.gpu import require_gpu


def cases_of(cells: Sequence[Cell]) -> list[list[Cell]]:
    """The cells of a case differ only in back end and precision. Cases that use the same workers come together."""
    places: dict[tuple[str, int], dict[Cell, list[Cell]]] = {}
    for cell in cells:
        cases = places.setdefault((cell.device, cell.threads), {})
        cases.setdefault(replace(cell, backend="", precision=""), []).append(cell)
    return [case for cases in places.values() for case in cases.values()]


def run_case(timer: Timer, cells: Sequence[Cell]) -> list[SweepRecord]:
    device, threads = cells[0].device, cells[0].threads
    place = {"host": socket.gethostname(), "card": timer.gpu if device == "gpu" else None}
    ceilings = {}

    def workload_for(cell: Cell) -> tuple[Workload]:
        if device == "gpu":
            require_gpu()
        require_room_for_reference(cell.net, cell.batch)
        timer.worker_for(cell).call(require_backend, cell)
        ceilings[cell] = timer.ceilings(device, cell.precision, threads)
        return (timer.workload(cell, cell.reference),)

    entrants = [Entrant(c, timer.worker_for(c), check_and_prepare, functools.partial(workload_for, c)) for c in cells]
    timer.keep(len({entrant.worker for entrant in entrants}))
    with timer.alone(device):
        started = time.time()
        timed = timer.time_in_turns(entrants)
        shared = place | {"cores": timer.cores[:threads], "started": started, "finished": time.time()}
    return [SweepRecord.of(e.cell, timed[e] | shared | {"ceilings": ceilings.get(e.cell)}) for e in entrants]
