"""Times PyTorch's step of variant 7 on the CPU in our harness and in a plain script, and counts its page faults.

python experiments/scripts/time_plain_peer.py [BATCH N]

Each way has a process of its own, and they take turns. If the harness slows PyTorch, the plain script is the faster.
"""

import functools
import itertools
import resource
import statistics
import sys
from collections.abc import Callable
from typing import Any

import handgrad
from handgrad.bench.check.schedule import Runner
from handgrad.bench.config import Cell, cell_of
from handgrad.bench.pool import Fields, Pool
from handgrad.bench.timing.allocator import keep_freed_memory
from handgrad.bench.timing.clock import RepeatedCall
from handgrad.bench.timing.measure import Workload, check_workload, make_workload, open_cell
from handgrad.bench.timing.noise import median_interval
from handgrad.bench.timing.turns import Job, TurnTaker
from handgrad.system.hardware.contention import ContentionMeter
from handgrad.system.hardware.host import allowed_cores
from handgrad.system.words import figure
from handgrad.system.workers import job_environment

Step = Callable[[], Any]
_held: dict[str, Any] = {}  # in a worker


def harness(cell: Cell, workload: Workload) -> Step:
    """As in `bench`, the check comes first, and the two passes are held beside the step."""
    backend, case = open_cell(cell), workload.timed
    check_workload(cell, backend, workload)
    phases = backend.phases(backend.place(case.params, case.x, case.y), None)
    phases.forward()
    phases.backward()
    _held["phases"] = phases
    return phases.step


def plain(cell: Cell, workload: Workload) -> Step:
    import torch

    x, y = torch.tensor(workload.timed.x), torch.tensor(workload.timed.y)
    first, last = torch.nn.Linear(cell.n, cell.n // 8), torch.nn.Linear(2 * (cell.n // 8), 1)

    def loss(x: Any, y: Any) -> Any:
        return torch.nn.functional.mse_loss(last(torch.cat([first(x).sigmoid(), first(x.sigmoid())], 1)), y)

    function = torch.compile(loss) if cell.backend == "torch-compile" else loss

    def step() -> None:
        first.zero_grad()
        last.zero_grad()
        function(x, y).backward()

    return step


def prepare(way: Callable[[Cell, Workload], Step], keeps: bool, cell: Cell, workload: Workload) -> None:
    (step := way(cell, workload))()
    if keeps:
        keep_freed_memory()

    def counted() -> None:
        step()
        _held["calls"] += 1

    _held.update(calls=0, step=RepeatedCall(counted, lambda _: None))


def _faults() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt


def sample(count: int) -> Fields:
    return {"step_ms": _held["step"].take_samples(count)[0]}


def faults_per_step() -> float:
    """Of further steps, by when the heap has grown to its size."""
    calls, faults = _held["calls"], _faults()
    sample(20)
    return (_faults() - faults) / (_held["calls"] - calls)


def main(batch: str = "256", n: str = "1024") -> None:
    net, cores = handgrad.network(7, n=int(n)), allowed_cores()
    workload, turns = make_workload(net, int(batch), "fp32", "numpy"), TurnTaker(ContentionMeter(), cores)
    for backend in ("torch", "torch-compile"):
        with Pool(600, at_once=4) as pool:
            workers, preparing = {}, []
            cell = cell_of(net, int(batch), Runner(backend, "cpu", "fp32"))
            for way, keeps in itertools.product((harness, plain), (True, False)):
                name = f"{backend}, {way.__name__}, {'freed memory kept' if keeps else 'default malloc'}"
                workers[name] = pool.worker(job_environment(len(cores), "cpu"), name=name)
                preparing.append(pool.submit(workers[name].call, prepare, way, keeps, cell, workload))
            for each in preparing:
                each.result()
            jobs = {name: Job("cpu", len(cores), functools.partial(w.call, sample)) for name, w in workers.items()}
            for name, fields in turns.take_turns(jobs).items():
                low, high = map(figure, median_interval(fields["step_ms"]))
                time = f"{figure(statistics.median(fields['step_ms']))} ms ({low}–{high}){', noisy' * fields['noisy']}"
                print(f"{name}: {time}; {workers[name].call(faults_per_step):.0f} page faults a step", flush=True)


if __name__ == "__main__":
    import time_plain_peer  # a worker finds a function by the name of its module, which __main__ is not

    time_plain_peer.main(*sys.argv[1:])
