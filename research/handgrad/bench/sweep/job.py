"""One job of a sweep. The cells of one back end share a worker."""

import socket
import time

from handgrad.bench.check.agreement import require_room_for_reference
from handgrad.bench.config import Cell
from handgrad.bench.pool import Fields, outcome
from handgrad.bench.sweep.record import SweepRecord
from handgrad.bench.timing.measure import require_backend
from handgrad.bench.timing.sampling import check_and_time
from handgrad.bench.timing.timer import Timer
from handgrad.errors import DoesNotFitError
from handgrad.system.hardware.gpu import require_gpu


def run_cell(timer: Timer, cell: Cell) -> SweepRecord:
    gpu = timer.gpu if cell.device == "gpu" else None
    place = {"host": socket.gethostname(), "card": gpu, "cores": timer.cores[: cell.threads]}
    with timer.alone(cell.device):
        started = time.time()
        fields = outcome(_time, timer, cell)
        return SweepRecord.of(cell, fields | place | {"started": started, "finished": time.time()})


def _time(timer: Timer, cell: Cell) -> Fields:
    if cell.device == "gpu":
        require_gpu()
    require_room_for_reference(cell.net, cell.batch)
    worker = timer.worker_for(cell)
    timer.keep(1)
    is_reused = worker.is_running
    worker.call(require_backend, cell)
    fields = {"ceilings": timer.ceilings(cell.device, cell.precision, cell.threads)}
    workload = timer.workload(cell, cell.reference)
    try:
        return fields | worker.call(check_and_time, cell, workload)
    except DoesNotFitError:
        if not is_reused:
            raise
        worker.close()  # earlier cells may have left its memory fragmented
        return fields | worker.call(check_and_time, cell, workload)
