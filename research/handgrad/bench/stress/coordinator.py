"""Drives a workload's workers, each from a thread, and logs what they do. One that fails is named and dropped."""

import queue
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import psutil

from handgrad.bench.pool import Fields, Pool
from handgrad.bench.stress import worker
from handgrad.bench.stress.devices import Place
from handgrad.bench.stress.log import LogWriter, Trial
from handgrad.bench.stress.records import Controls, Failure, Sample
from handgrad.bench.stress.request import Assignment
from handgrad.bench.stress.verdict import wanted_controls
from handgrad.errors import HandgradError, WrongResultError
from handgrad.system.hardware.sensors import SensorReading
from handgrad.system.workers import Worker, WorkerTimeoutError

# With these, XLA's memory pool is one region, of the size that `training.budget` gives it.
_PREALLOCATE = {"XLA_PYTHON_CLIENT_PREALLOCATE": "true", "XLA_PYTHON_CLIENT_ALLOCATOR": "bfc"}
_LEAST_STRETCHES, _MOST_STRETCHES = 10, 2000  # of a stage; between these, a stretch is a second
_PATIENCE_SECONDS = 60  # for a stretch, beyond the time of the set-up, which has taken five steps or more
_SHOW_SECONDS = 0.5
# `fed_rate` is first, since it needs the device still hot. The others decide whether the empty step is needed.
_CONTROLS = (
    *("fed_rate", "loader_rate", "bus_bytes_per_second"),
    *("flops_per_second", "bytes_per_second", "empty_step_seconds"),
)
_DONE = object()

Show = Callable[[str, Sequence[Trial]], object]  # what is going on, and to which trials


@dataclass
class _Member:
    place: Place
    trial: Trial
    worker: Worker
    patience: float = 0.0
    reading: SensorReading | None = None
    cores_used: float = 0.0  # in its last stretch
    controls: dict[str, float | None] = field(default_factory=dict)


class Coordinator:
    """Call `begin`, `load` any number of times, `finish` and then `run_controls`."""

    def __init__(self, pool: Pool, workload: str, journal: LogWriter, show: Show) -> None:
        self._pool, self._journal, self._show, self._workload = pool, journal, show, workload
        self._trials = journal.log.workloads[workload]
        self._cores_busy: float | None = None

    def begin(self, places: Sequence[Place], assignment: Assignment) -> None:
        def set_up(member: _Member) -> Iterator[Any]:
            began = time.monotonic()
            yield member.worker.call(worker.begin, replace(assignment, device=member.place.device))
            member.patience = min(assignment.request.timeout, _PATIENCE_SECONDS + time.monotonic() - began)

        filling = _PREALLOCATE if assignment.request.fill else {}
        self.members = [
            _Member(place, trial, self._pool.worker(place.environment | filling, place.cores, place.device.name))
            for place, trial in zip(places, self._trials, strict=True)
        ]
        self._timeout = assignment.request.timeout
        self._cores = {core for place in places for core in place.cores}
        self._run("setting up", self.members, set_up, lambda _, setup: self._journal.add(setup))

    def load(self, workers: int, seconds: float) -> None:
        """Sets the first `workers` to work."""
        members = self.members[:workers]
        tick = min(max(1, seconds / _MOST_STRETCHES), max(0.1, seconds / _LEAST_STRETCHES), seconds)
        deadline = time.monotonic() + seconds

        def stretches(member: _Member) -> Iterator[Fields]:
            goes_on = False
            while not goes_on or time.monotonic() + tick / 2 < deadline:
                yield member.worker.call(worker.ask, "work", tick, goes_on, timeout=tick + member.patience)
                goes_on = True

        def log(member: _Member, stretch: Fields) -> None:
            if member.reading is None:
                self._read_sensors(members)
            member.cores_used = stretch["cpu_seconds"] / stretch["seconds"]
            readings: Fields = {"cores_busy": self._busy_share(members), "reading": member.reading}
            device, now = member.place.device.name, self._journal.now
            self._journal.add(Sample(self._workload, device, len(members), now, **stretch, **readings))

        psutil.cpu_percent(percpu=True)  # the next answer counts from here
        for member in members:
            member.reading = None
        activity = "loading" if len(members) == len(self.members) else f"loading {len(members)} of {len(self.members)}"
        self._run(activity, members, stretches, log, tick)

    def finish(self) -> None:
        def checks(member: _Member) -> Iterator[Any]:
            while member.worker.call(worker.ask, "catch_up", 1.0, timeout=1 + self._timeout):
                pass
            yield member.worker.call(worker.ask, "finish")

        self._run("checking", self.members, checks, lambda _, record: self._journal.add(record))

    def run_controls(self) -> None:
        """All the workers run a control at once, so that they share the host as they did under load."""
        members = self.members  # one that fails in a control keeps those before it
        for name in _CONTROLS:
            self._control(name)
        for member in members:
            self._journal.add(self._controls_of(member))

    def _controls_of(self, member: _Member) -> Controls:
        return Controls(self._workload, member.place.device.name, **member.controls)

    def _control(self, name: str) -> None:
        def measure(member: _Member) -> Iterator[Any]:
            yield member.worker.call(worker.ask, "control", name)

        members = [m for m in self.members if name in wanted_controls(replace(m.trial, controls=self._controls_of(m)))]
        self._run("running controls", members, measure, lambda member, value: member.controls.update({name: value}))

    def _read_sensors(self, members: Sequence[_Member]) -> None:
        percents = [percent for core, percent in enumerate(psutil.cpu_percent(percpu=True)) if core in self._cores]
        self._cores_busy = statistics.fmean(percents) / 100 if percents else None
        for member in members:
            member.reading = member.place.sensors.read()

    def _busy_share(self, members: Sequence[_Member]) -> float | None:
        """Under a CPU quota, the cores look idle while the workers are kept off them."""
        if (quota := self._journal.log.header.cpu_quota) is None:
            return self._cores_busy
        return max(self._cores_busy or 0, min(1, sum(member.cores_used for member in members) / quota))

    def _run(
        self,
        activity: str,
        members: Sequence[_Member],
        task: Callable[[_Member], Iterator[Any]],
        take: Callable[[_Member, Any], object],
        tick: float = float("inf"),
    ) -> None:
        """This thread alone takes results, and reads the sensors at every tick, so no worker waits for either."""
        events: queue.Queue[tuple[_Member, Any]] = queue.Queue()

        def follow(member: _Member) -> None:
            try:
                for result in task(member):
                    events.put((member, result))
            except Exception as error:
                events.put((member, error))
            events.put((member, _DONE))

        for member in members:
            self._pool.submit(follow, member)
        busy, show_at, read_at = len(members), 0.0, time.monotonic() + tick / 2
        while busy:
            if time.monotonic() >= read_at:
                read_at = time.monotonic() + tick
                self._read_sensors(members)
            if time.monotonic() >= show_at:
                show_at = time.monotonic() + _SHOW_SECONDS
                self._show(f"{self._workload}: {activity}", self._trials)
            try:
                member, event = events.get(timeout=max(0, min(show_at, read_at) - time.monotonic()))
            except queue.Empty:
                continue
            if event is _DONE:
                busy -= 1
            elif isinstance(event, Exception):
                self._drop(member, activity, event)
            else:
                take(member, event)

    def _drop(self, member: _Member, activity: str, error: Exception) -> None:
        if not isinstance(error, HandgradError | OSError):
            raise error
        reason = f"it hung: {error}" if isinstance(error, WorkerTimeoutError) else str(error)
        if not isinstance(error, WrongResultError):
            reason = f"it failed to start: {reason}" if member.trial.setup is None else f"{reason}, while {activity}"
        details = "".join(getattr(error, "__notes__", [])) or None
        member.worker.close()
        self.members = [other for other in self.members if other is not member]
        self._journal.add(Failure(self._workload, member.place.device.name, reason, details))
