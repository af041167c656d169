"""Looks for every known paradox in a folder's records, on the machine that they are from.

Each back end has a worker of its own, and the probes take turns.
"""

import functools
import tempfile
from collections.abc import Sequence
from dataclasses import replace

from handgrad.bench.config import Cell
from handgrad.bench.pool import Fields, ProgressBar
from handgrad.bench.sweep.record import SweepRecord, differences, is_from
from handgrad.bench.timing.measure import Workload
from handgrad.bench.timing.record import TimingRecord, is_disturbed, machine_fields
from handgrad.bench.timing.sampling import Prepared, hold, sample_held
from handgrad.bench.timing.timer import Entrant, Timer
from handgrad.errors import HandgradError
from handgrad.report.paradoxes.finding import ParadoxFinding, investigate, withheld
from handgrad.report.paradoxes.known import PARADOXES
from handgrad.report.paradoxes.probes import Fixture, Probe, Reading
from handgrad.system.hardware.host import cpu_count
from handgrad.system.words import Note, count

_CACHES = ("HANDGRAD_CACHE", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "JAX_COMPILATION_CACHE_DIR")


def investigate_here(
    records: Sequence[TimingRecord], timeout: float, note: Note, progress: ProgressBar
) -> list[ParadoxFinding]:
    """Returns one finding for each paradox."""
    with Timer(timeout, note, at_once=cpu_count()) as timer:
        return investigate_with(timer, records, note, progress)


def investigate_with(
    timer: Timer, records: Sequence[TimingRecord], note: Note, progress: ProgressBar
) -> list[ParadoxFinding]:
    """The timer that took the records still has their workers and their references."""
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
    with progress("Investigating", len(PARADOXES)) as advance:
        for paradox in PARADOXES.values():
            disturbed: list[Probe] = []
            finding = investigate(paradox, ours, functools.partial(_measure, timer, disturbed))
            findings.append(replace(withheld(finding) if disturbed else finding, **machine))
            advance(f"{paradox.name}: {findings[-1].verdict}")
    return findings


def _prepare(cell: Cell, probe: Probe, workload: Workload) -> Prepared:
    sample = probe.method(Fixture(cell, workload), *probe.options)
    return {}, lambda count: {"ms": sample(count)}


def _measure(timer: Timer, disturbed: list[Probe], readings: Sequence[Reading]) -> list[list[float]]:
    """Returns the samples of each reading, in ms. The probes that other programs disturbed are added to the list."""
    probes = list(dict.fromkeys(probe for each in readings for _, probe in each.terms))
    with timer.alone("gpu" if any(probe.cell.device == "gpu" for probe in probes) else "cpu"):
        taken = {probe: _once(timer, probe) for probe in probes if probe.in_new_process}
        taken |= _in_turns(timer, [probe for probe in probes if not probe.in_new_process])
    disturbed += [probe for probe, fields in taken.items() if is_disturbed(fields.get("disturbed_samples"))]
    return [each.samples({probe: fields["ms"] for probe, fields in taken.items()}) for each in readings]


def _arguments(timer: Timer, probe: Probe) -> tuple[Probe, Workload]:
    """The reference is that of `bench`, which may have computed it already."""
    return probe, timer.workload(
        probe.cell, "jax-autodiff" if probe.cell.net.traced.derivation else probe.cell.reference
    )


def _once(timer: Timer, probe: Probe) -> Fields:
    with (
        tempfile.TemporaryDirectory(prefix="handgrad-") as empty,
        timer.worker_for(probe.cell, **dict.fromkeys(_CACHES, empty)) as worker,
    ):
        worker.call(hold, 0, _prepare, probe.cell, *_arguments(timer, probe))
        return worker.call(sample_held, 0, 1)


def _in_turns(timer: Timer, probes: Sequence[Probe]) -> dict[Probe, Fields]:
    entrants = {}
    for probe in probes:
        worker = timer.worker_for(probe.cell)
        entrants[probe] = Entrant(probe.cell, worker, _prepare, functools.partial(_arguments, timer, probe))
    taken = timer.time_in_turns(list(entrants.values()), side_by_side=True)
    if failed := next((fields for fields in taken.values() if fields["status"] != "ok"), None):
        raise HandgradError(failed["reason"])
    return {probe: taken[entrant] for probe, entrant in entrants.items()}
