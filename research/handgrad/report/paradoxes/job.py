"""Finds the surprises in a folder's records, and tests them on the machine that they are from.

Each back end has a worker of its own, and the probes take turns.
"""

import collections
import contextlib
import functools
import tempfile
from collections.abc import Sequence
from dataclasses import replace

from handgrad.bench.config import Cell
from handgrad.bench.pool import Fields, ProgressBar
from handgrad.bench.sweep.record import SweepRecord, differences, is_from
from handgrad.bench.timing.measure import Workload
from handgrad.bench.timing.profiles.job import profile_of
from handgrad.bench.timing.profiles.operations import Profile
from handgrad.bench.timing.record import TimingRecord, is_disturbed, machine_fields
from handgrad.bench.timing.sampling import Prepared, hold, sample_held
from handgrad.bench.timing.timer import Entrant, Timer
from handgrad.errors import HandgradError
from handgrad.report.paradoxes.demonstrations import DEMONSTRATIONS, Bench
from handgrad.report.paradoxes.finding import ParadoxFinding, investigate, listed, planned, withheld
from handgrad.report.paradoxes.probes import Fixture, Probe, ProbeError, Reading, timed
from handgrad.report.paradoxes.search import search
from handgrad.report.paradoxes.surprise import Surprise
from handgrad.system.hardware.host import cpu_count
from handgrad.system.words import Note, count

_CACHES = ("HANDGRAD_CACHE", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "JAX_COMPILATION_CACHE_DIR")


def investigate_here(
    records: Sequence[TimingRecord], timeout: float, note: Note, progress: ProgressBar, each: int = 3
) -> list[ParadoxFinding]:
    with Timer(timeout, note, at_once=cpu_count()) as timer:
        return investigate_with(timer, records, note, progress, each, is_thorough=True)


def investigate_with(
    timer: Timer,
    records: Sequence[TimingRecord],
    note: Note,
    progress: ProgressBar,
    each: int = 1,
    is_thorough: bool = False,
) -> list[ParadoxFinding]:
    """Tests `each` surprises of every kind, and lists the rest.

    The timer that took the records still has their workers and their references.
    """
    machine = machine_fields()
    ours = [SweepRecord(**vars(record)) for record in records if is_from(record, machine)]
    if not ours:
        raise HandgradError(
            f"the records are from another machine ({'; '.join(differences(vars(records[0]), machine))}), "
            "and a cause can only be tested where it was seen; run explain there, or time the same here"
        )
    if others := len(records) - len(ours):
        note(f"Leaving out {count(others, 'record')} from other machines.")
    counts, chosen, findings = collections.Counter[str](), [], []
    for surprise in search(ours):
        counts[surprise.paradox] += 1
        if counts[surprise.paradox] <= each:
            chosen.append(surprise)
        else:
            findings.append(listed(surprise))
    tester = Tester(timer, is_thorough)
    with progress("Investigating", len(chosen) + len(DEMONSTRATIONS)) as advance:
        if not is_thorough:
            tester.time_together(chosen)
        for surprise in chosen:
            findings.append(tester.test(surprise))
            advance(f"{surprise.paradox}: {findings[-1].verdict}")
        for name in DEMONSTRATIONS:
            findings += (shown := tester.demonstrate(name, ours))
            advance(f"{name}: {shown[0].verdict if shown else 'not seen'}")
    return [replace(finding, **machine) for finding in sorted(findings, key=_rank)]


def _rank(finding: ParadoxFinding) -> tuple[bool, bool, float]:
    """The largest first, but what holds for nearly any cell comes after what is peculiar to these."""
    return finding.paradox in DEMONSTRATIONS, finding.paradox == "backward-ratio", -finding.size


class Tester:
    def __init__(self, timer: Timer, is_thorough: bool) -> None:
        self._timer, self._is_thorough, self._profiler = timer, is_thorough, functools.cache(self._profile)
        self._together: dict[Probe, Fields] = {}

    def time_together(self, surprises: Sequence[Surprise]) -> None:
        """The surprises of one case share most of their probes, so one series of turns serves them all."""
        with contextlib.suppress(HandgradError):  # each is then timed apart, which shows whose probe fails
            controls = (c for each in surprises for c in planned(each, self._profiler)[1] if not c.is_last_resort)
            sides = [each.slow + each.fast for each in surprises] + [each.slow + each.fast for each in controls]
            self._together = _take(self._timer, _probes(sides))

    def _measure(self, disturbed: list[Probe], readings: Sequence[Reading]) -> list[list[float]]:
        """Returns the samples of each reading, in ms. Probes that other programs disturbed are added to the list."""
        probes = _probes(readings)
        taken = self._together if set(probes) <= self._together.keys() else _take(self._timer, probes)
        disturbed += [probe for probe in probes if is_disturbed(taken[probe].get("disturbed_samples"))]
        return [each.samples({probe: taken[probe]["ms"] for probe in probes}) for each in readings]

    def _profile(self, cell: Cell, phase: str) -> Profile | None:
        """A profiler may be refused, as where the GPU's counters need a permission. All controls are then tried."""
        ((_, probe),) = timed(cell, phase).terms
        try:
            _, workload = _arguments(self._timer, probe)
            with self._timer.alone(cell.device):
                return self._timer.worker_for(cell).call(profile_of, cell, workload, phase)
        except HandgradError:
            return None

    def test(self, surprise: Surprise) -> ParadoxFinding:
        disturbed: list[Probe] = []
        measure = functools.partial(self._measure, disturbed)
        finding = investigate(surprise, measure, self._profiler, self._is_thorough)
        return withheld(finding) if disturbed else finding

    def demonstrate(self, name: str, records: Sequence[SweepRecord]) -> list[ParadoxFinding]:
        disturbed: list[Probe] = []
        try:
            found = list(DEMONSTRATIONS[name](Bench(name, records, functools.partial(self._measure, disturbed))))
        except HandgradError as error:
            return [ParadoxFinding(name, "untested", reason=str(error))]
        return [withheld(listed(surprise)) if disturbed else self.test(surprise) for surprise in found]


def _prepare(cell: Cell, probe: Probe, workload: Workload) -> Prepared:
    sample = probe.method(Fixture(cell, workload), *probe.options)
    return {}, lambda count: {"ms": sample(count)}


def _probes(readings: Sequence[Reading]) -> list[Probe]:
    return list(dict.fromkeys(probe for each in readings for _, probe in each.terms))


def _take(timer: Timer, probes: Sequence[Probe]) -> dict[Probe, Fields]:
    with timer.alone("gpu" if any(probe.cell.device == "gpu" for probe in probes) else "cpu"):
        taken = {probe: _once(timer, probe) for probe in probes if probe.in_new_process}
        return taken | _in_turns(timer, [probe for probe in probes if not probe.in_new_process])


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
    if failed := [probe for probe, entrant in entrants.items() if taken[entrant]["status"] != "ok"]:
        raise ProbeError(taken[entrants[failed[0]]]["reason"], failed)
    return {probe: taken[entrant] for probe, entrant in entrants.items()}
