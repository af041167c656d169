"""Takes the profiles and the timings that surprises need. They are compiled side by side, and timed in turns."""

import contextlib
import functools
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from handgrad.bench.check.agreement import reference_bytes
from handgrad.bench.config import Cell
from handgrad.bench.pool import Fields, outcome
from handgrad.bench.sweep.record import SweepRecord
from handgrad.bench.timing.measure import Workload
from handgrad.bench.timing.profiles.job import profile_of
from handgrad.bench.timing.profiles.operations import Profile
from handgrad.bench.timing.record import is_disturbed
from handgrad.bench.timing.sampling import Prepared, hold, sample_held
from handgrad.bench.timing.timer import Entrant, Timer
from handgrad.errors import HandgradError
from handgrad.report.paradoxes.demonstrations import DEMONSTRATIONS, Bench
from handgrad.report.paradoxes.finding import ParadoxFinding, investigate, listed, planned, withheld
from handgrad.report.paradoxes.probes import Fixture, Probe, ProbeError, Reading, timed
from handgrad.report.paradoxes.surprise import Surprise
from handgrad.system.hardware.host import free_memory

_CACHES = ("HANDGRAD_CACHE", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "JAX_COMPILATION_CACHE_DIR")
_MOST_CELLS = 24  # of the surprises that are tested together
_PROBES_OF_A_CELL = 4  # roughly, with its controls


class Tester:
    """Unless it `is_thorough`, it tries no control of last resort, and starts no second worker for a back end."""

    def __init__(self, timer: Timer, is_thorough: bool) -> None:
        self._timer, self._is_thorough = timer, is_thorough
        self._profiles: dict[Probe, Profile | None] = {}

    def test(self, surprises: Sequence[Surprise]) -> Iterator[ParadoxFinding]:
        """Surprises share many of their probes, so one series of turns serves a group of them."""
        for group in _groups(surprises):
            self._profile(_probes(each.slow + each.fast for each in group if each.controls is None))
            readings = []
            for each in group:
                with contextlib.suppress(HandgradError):  # `investigate` meets it again, and makes a finding of it
                    controls = (c for c in planned(each, self._profiler)[1] if not c.is_last_resort)
                    readings += [each.slow + each.fast, *(control.slow + control.fast for control in controls)]
            taken = self._take(_probes(readings))
            for each in group:
                disturbed: list[Probe] = []
                measure = functools.partial(self._measure, taken, disturbed)
                finding = investigate(each, measure, self._profiler, self._is_thorough)
                yield withheld(finding) if disturbed else finding

    def demonstrate(self, name: str, records: Sequence[SweepRecord]) -> list[ParadoxFinding]:
        disturbed: list[Probe] = []
        try:
            found = list(DEMONSTRATIONS[name](Bench(name, records, functools.partial(self._measure, {}, disturbed))))
        except HandgradError as error:
            return [ParadoxFinding(name, "untested", reason=str(error))]
        return [withheld(listed(surprise)) for surprise in found] if disturbed else list(self.test(found))

    def _measure(
        self, taken: dict[Probe, Fields], disturbed: list[Probe], readings: Sequence[Reading]
    ) -> list[list[float]]:
        """Returns the samples of each reading, in ms. They are all from `taken`, or else all new.

        Probes that other programs disturbed are added to the list.
        """
        probes = _probes(readings)
        taken = taken if taken.keys() >= set(probes) else self._take(probes)
        if failed := [probe for probe in probes if taken[probe]["status"] != "ok"]:
            raise ProbeError(taken[failed[0]]["reason"], failed)
        disturbed += [probe for probe in probes if is_disturbed(taken[probe].get("disturbed_samples"))]
        return [each.samples({probe: taken[probe]["ms"] for probe in probes}) for each in readings]

    def _profiler(self, cell: Cell, phase: str) -> Profile | None:
        self._profile(probes := _probes([timed(cell, phase)]))
        return self._profiles[probes[0]]

    def _profile(self, probes: Sequence[Probe]) -> None:
        """A profiler may be refused, as where the GPU's counters need a permission. All controls are then tried."""
        if new := [probe for probe in probes if probe not in self._profiles]:
            taken = self._take(new, only_profiles=True)
            self._profiles |= {probe: fields.get("profile") for probe, fields in taken.items()}

    def _take(self, probes: Sequence[Probe], only_profiles: bool = False) -> dict[Probe, Fields]:
        entrants = {probe: self._entrant(probe) for probe in probes if not probe.in_new_process}
        if only_profiles:
            entrants = {key: replace(each, takes_turns=False, afterwards=_profiled) for key, each in entrants.items()}
        if self._is_thorough:
            entrants = dict(zip(entrants, self._timer.with_helpers(list(entrants.values())), strict=True))
        with self._timer.alone("gpu" if any(probe.cell.device == "gpu" for probe in probes) else "cpu"):
            taken = self._timer.time_in_turns(list(entrants.values()), side_by_side=True)
            return {p: taken[entrants[p]] if p in entrants else outcome(self._in_new_process, p) for p in probes}

    def _entrant(self, probe: Probe) -> Entrant:
        """All the probes of a back end share a worker, so no gap between two processes passes for a cause."""
        worker = self._timer.worker_for(probe.cell)
        return Entrant(probe.cell, worker, _prepare, functools.partial(self._arguments, probe))

    def _arguments(self, probe: Probe) -> tuple[Probe, Workload]:
        """The reference is that of `bench`, which may have computed it already."""
        against = "jax-autodiff" if probe.cell.net.traced.derivation else probe.cell.reference
        return probe, self._timer.workload(probe.cell, against)

    def _in_new_process(self, probe: Probe) -> Fields:
        with (
            tempfile.TemporaryDirectory(prefix="handgrad-") as empty,
            self._timer.worker_for(probe.cell, **dict.fromkeys(_CACHES, empty)) as worker,
        ):
            worker.call(hold, 0, _prepare, probe.cell, *self._arguments(probe))
            return worker.call(sample_held, 0, 1)


def _groups(surprises: Sequence[Surprise]) -> list[list[Surprise]]:
    """The memory must hold a whole group, or a surprise would not take turns with its controls."""
    groups, room = list[list[Surprise]](), free_memory() / _PROBES_OF_A_CELL
    for surprise in surprises:
        joined = [*groups[-1], surprise] if groups else []
        cells = {probe.cell for probe in _probes(each.slow + each.fast for each in joined)}
        if 0 < len(cells) <= _MOST_CELLS and sum(reference_bytes(cell.net, cell.batch) for cell in cells) < room:
            groups[-1] = joined
        else:
            groups.append([surprise])
    return groups


def _probes(readings: Iterable[Reading]) -> list[Probe]:
    return list(dict.fromkeys(probe for each in readings for _, probe in each.terms))


def _prepare(cell: Cell, probe: Probe, workload: Workload) -> Prepared:
    sample = probe.method(Fixture(cell, workload), *probe.options)
    return {}, lambda count: {"ms": sample(count)}


def _profiled(cell: Cell, probe: Probe, workload: Workload) -> Fields:
    return {"profile": profile_of(cell, workload, *probe.options)}
