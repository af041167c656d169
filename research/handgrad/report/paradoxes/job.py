"""Looks for every known paradox in a folder's records, on the machine that they are from.

Each library has a worker of its own, and the probes take turns.
"""

import functools
import tempfile
from collections.abc import Sequence
from dataclasses import replace

from handgrad.backends import out_of_memory_as_error
from handgrad.bench.pool import Fields, ProgressBar
from handgrad.bench.sweep.record import SweepRecord, differences, is_from
from handgrad.bench.timing.measure import Workload
from handgrad.bench.timing.record import TimingRecord, machine_fields
from handgrad.bench.timing.timer import Timer, take_turns
from handgrad.errors import HandgradError
from handgrad.report.paradoxes.finding import ParadoxFinding, investigate
from handgrad.report.paradoxes.known import PARADOXES
from handgrad.report.paradoxes.probes import Fixture, Probe, Reading, Sampler
from handgrad.system.words import Note, count

_ROUNDS = 5
_CACHES = ("HANDGRAD_CACHE", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "JAX_COMPILATION_CACHE_DIR")
_MOST_IDLE_WORKERS = 4
_samplers: dict[Probe, Sampler] = {}  # in a worker


def investigate_here(
    records: Sequence[TimingRecord], timeout: float, note: Note, progress: ProgressBar
) -> list[ParadoxFinding]:
    """Returns one finding for each paradox."""
    machine = machine_fields()
    ours = [SweepRecord(**vars(record)) for record in records if is_from(record, machine)]
    if not ours:
        raise HandgradError(
            f"the records are from another machine ({'; '.join(differences(vars(records[0]), machine))}), "
            "and a cause can only be tested where it was seen; run explain there, or time the same here"
        )
    if others := len(records) - len(ours):
        note(f"Leaving out {count(others, 'record')} from other machines.")
    findings = []
    with Timer(timeout, note) as timer, progress("Investigating", len(PARADOXES)) as advance:
        for paradox in PARADOXES.values():
            findings.append(replace(investigate(paradox, ours, functools.partial(_measure, timer)), **machine))
            advance(f"{paradox.name}: {findings[-1].verdict}")
    return findings


def _prepare(probe: Probe, workload: Workload) -> None:
    with out_of_memory_as_error(probe.cell.net, probe.cell.batch):
        _samplers[probe] = probe.method(Fixture(probe.cell, workload), *probe.options)


def _sample(probe: Probe, count: int) -> Fields:
    with out_of_memory_as_error(probe.cell.net, probe.cell.batch):
        return {"ms": _samplers[probe](count)}


def _forget() -> None:
    _samplers.clear()


def _measure(timer: Timer, readings: Sequence[Reading]) -> list[list[float]]:
    """Returns the samples of each reading, in ms."""
    probes = list(dict.fromkeys(probe for each in readings for _, probe in each.terms))
    with timer.alone("gpu" if any(probe.cell.device == "gpu" for probe in probes) else "cpu"):
        try:
            taken = {probe: _once(timer, probe) for probe in probes if probe.in_new_process}
            taken |= _in_turns(timer, [probe for probe in probes if not probe.in_new_process])
        except BaseException:
            timer.keep(0)  # the other workers still hold what they have prepared
            raise
    return [each.samples({probe: fields["ms"] for probe, fields in taken.items()}) for each in readings]


def _once(timer: Timer, probe: Probe) -> Fields:
    with (
        tempfile.TemporaryDirectory(prefix="handgrad-") as empty,
        timer.worker_for(probe.cell, **dict.fromkeys(_CACHES, empty)) as worker,
    ):
        worker.call(_prepare, probe, timer.workload(probe.cell, probe.cell.reference))
        return worker.call(_sample, probe, 1)


def _in_turns(timer: Timer, probes: Sequence[Probe]) -> dict[Probe, Fields]:
    workers = {probe: timer.worker_for(probe.cell, probe.cell.backend.partition("-")[0]) for probe in probes}
    for probe, worker in workers.items():
        worker.call(_prepare, probe, timer.workload(probe.cell, probe.cell.reference))
    taken = take_turns({probe: functools.partial(workers[probe].call, _sample, probe) for probe in probes}, _ROUNDS)
    for worker in set(workers.values()):
        worker.call(_forget)
    timer.keep(_MOST_IDLE_WORKERS)
    return taken
