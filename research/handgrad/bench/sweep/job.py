"""One job of a sweep: cells that compile side by side, and then take turns. The workers stay for the next job."""

import functools
import socket
import time
from collections.abc import Sequence
from dataclasses import replace

from handgrad.bench.check.agreement import reference_bytes, require_room_for_reference
from handgrad.bench.config import Cell
from handgrad.bench.sweep.record import SweepRecord
from handgrad.bench.timing.measure import Workload, require_backend
from handgrad.bench.timing.sampling import check_and_prepare
from handgrad.bench.timing.timer import Entrant, Timer, workers_of
from handgrad.system.hardware.gpu import require_gpu
from handgrad.system.hardware.host import free_memory


def cases_of(cells: Sequence[Cell]) -> list[list[Cell]]:
    """The cells of a case differ only in back end and precision. Cases that use the same workers come together."""
    places: dict[tuple[str, int], dict[Cell, list[Cell]]] = {}
    for cell in cells:
        cases = places.setdefault((cell.device, cell.threads), {})
        cases.setdefault(replace(cell, backend="", precision=""), []).append(cell)
    return [case for cases in places.values() for case in cases.values()]


def joined(cases: Sequence[list[Cell]]) -> list[list[Cell]]:
    """Joins cases that use the same workers, while each cell has a core to compile on and the memory holds them."""
    jobs, room = list[list[Cell]](), free_memory() / 2
    for case in cases:
        cells = [*jobs[-1], *case] if jobs else []
        is_alike = len({(cell.device, cell.threads) for cell in cells}) == 1
        if is_alike and len(cells) < case[0].threads and sum(reference_bytes(c.net, c.batch) for c in cells) < room:
            jobs[-1] = cells
        else:
            jobs.append(case)
    return jobs


def run_case(timer: Timer, cells: Sequence[Cell]) -> list[SweepRecord]:
    device, threads = cells[0].device, cells[0].threads
    place = {"host": socket.gethostname(), "card": timer.gpu if device == "gpu" else None}

    def workload_for(cell: Cell) -> tuple[Workload]:
        if device == "gpu":
            require_gpu()
        require_room_for_reference(cell.net, cell.batch)
        workers[cell].call(require_backend, cell)
        return (timer.workload(cell, cell.reference),)

    workers = {cell: timer.worker_for(cell) for cell in cells}
    entrants = [Entrant(c, workers[c], check_and_prepare, functools.partial(workload_for, c)) for c in cells]
    entrants = timer.with_helpers(entrants)
    timer.keep(len(workers_of(*entrants)))
    with timer.alone(device):
        started = time.time()
        timed = timer.time_in_turns(entrants, side_by_side=True)
        for each in (each for each in entrants if timed[each]["status"] == "ok"):
            timed[each]["ceilings"] = timer.ceilings(device, each.cell.precision, threads)
        shared = place | {"cores": timer.cores[:threads], "started": started, "finished": time.time()}
    return [SweepRecord.of(e.cell, timed[e] | shared) for e in entrants]
