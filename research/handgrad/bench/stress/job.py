"""`stress`: one run, from a request to its log. A worker that fails is named and dropped."""

import queue
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import replace
from datetime import datetime
from functools import partial
from math import inf
from typing import Any

import psutil

from handgrad.bench.pool import Fields, Pool
from handgrad.bench.stress import worker
from handgrad.bench.stress.devices import Place
from handgrad.bench.stress.log import (
    CONTROLS,
    Checks,
    Controls,
    End,
    Failure,
    Header,
    LogWriter,
    Sample,
    Setup,
    Trial,
    quiet_rates,
)
from handgrad.bench.stress.request import Assignment, Request
from handgrad.bench.stress.verdict import wanted_controls
from handgrad.bench.stress.watch import Watch, disturbs
from handgrad.bench.timing.noise import is_steady
from handgrad.bench.timing.record import machine_fields
from handgrad.errors import HandgradError, WrongResultError
from handgrad.system.hardware.contention import Contention
from handgrad.system.hardware.host import free_memory, quota_below
from handgrad.system.hardware.sensors import SensorReading
from handgrad.system.workers import WorkerTimeoutError

_SCALING_SHARE = 0.25  # of a workload's time, with several workers
_EVERY_COUNT_UP_TO = 8
# With these, XLA's memory pool is one region, of the size that `training.budget` gives it.
_PREALLOCATE = {"XLA_PYTHON_CLIENT_PREALLOCATE": "true", "XLA_PYTHON_CLIENT_ALLOCATOR": "bfc"}
_LEAST_STRETCHES, _MOST_STRETCHES = 10, 2000  # of a stage; between these, a stretch is a second
_PATIENCE_SECONDS = 60  # for a stretch, beyond the time of the set-up, which has taken five steps or more
_SHOW_SECONDS = 0.5
_MOST_RETAKING_SECONDS = 30  # a stage that has not settled goes on for as long again, up to this
_TRIES = 3  # of a control

Show = Callable[[str, Sequence[Trial]], object]  # what is going on, and to which trials


def fewer_workers(workers: int) -> list[int]:
    """The stages after the full load. They go downwards, so that a GPU never starts one cold."""
    return [count for count in range(workers - 1, 0, -1) if workers <= _EVERY_COUNT_UP_TO or count.bit_count() == 1]


def header_of(request: Request, places: Sequence[Place]) -> Header:
    cores = len({core for place in places for core in place.cores})
    return Header(
        started=datetime.now().astimezone().isoformat(timespec="seconds"),
        seconds=request.seconds,
        workloads=request.workloads,
        devices=[place.device for place in places],
        cores=cores,
        fill=request.fill,
        **machine_fields(),
        cpu_quota=quota_below(cores),
    )


def stress(request: Request, places: Sequence[Place], log: LogWriter, show: Show) -> None:
    """Runs every workload. Ctrl-C is not raised again: the log tells of it."""
    try:
        for workload in request.workloads:
            # Each gets fresh processes, so that neither memory nor a failed context is left from the one before.
            with Pool(request.timeout, len(places)) as pool:
                _Coordinator(pool, request, workload, places, log, show).run()
        log.add(End(interrupted=False))
    except KeyboardInterrupt:
        log.add(End(interrupted=True))


class _Stage:
    """The time of some workers under load. They all stop together, since each one's rate depends on the others."""

    def __init__(self, seconds: float) -> None:
        self.tick = min(max(1, seconds / _MOST_STRETCHES), max(0.1, seconds / _LEAST_STRETCHES), seconds)
        self._planned = time.monotonic() + seconds
        self._end = self._latest = self._planned + min(seconds, _MOST_RETAKING_SECONDS)

    @property
    def is_over(self) -> bool:
        return time.monotonic() + self.tick / 2 >= self._end

    def extend(self, is_needed: bool) -> None:
        if not self.is_over:
            self._end = self._latest if is_needed else self._planned


class _Member:
    """One worker. Each method is a task: it runs in a thread of the pool, and yields its results as they come."""

    def __init__(self, pool: Pool, place: Place, trial: Trial, assignment: Assignment) -> None:
        self.place, self.trial, self._assignment = place, trial, assignment
        filling = _PREALLOCATE if assignment.request.fill else {}
        self.worker = pool.worker(place.environment | filling, place.cores, place.device.name)
        self.reading: SensorReading | None = None
        self.cores_used = 0.0  # in its last stretch
        self.controls = Controls(trial.workload, place.device.name)

    def set_up(self) -> Iterator[Setup]:
        began = time.monotonic()
        yield self.worker.call(worker.begin, self._assignment)
        self._patience = min(self._assignment.request.timeout, _PATIENCE_SECONDS + time.monotonic() - began)

    def work(self, stage: _Stage) -> Iterator[Fields]:
        goes_on, tick = False, stage.tick
        while not goes_on or not stage.is_over:
            yield self.worker.call(worker.ask, "work", tick, goes_on, timeout=tick + self._patience)
            goes_on = True

    def finish(self) -> Iterator[Checks]:
        while self.worker.call(worker.ask, "catch_up", 1.0, timeout=1 + self._assignment.request.timeout):
            pass
        yield self.worker.call(worker.ask, "finish")

    def prepare_control(self, name: str) -> Iterator[bool]:
        yield self.worker.call(worker.ask, "prepare_control", name)

    def control(self) -> Iterator[tuple[list[float], float]]:
        """Yields the samples, and the seconds that they took."""
        began = time.monotonic()
        yield self.worker.call(worker.ask, "control"), time.monotonic() - began

    def add_control(self, name: str, samples: list[float], disturbance: Contention | None) -> bool:
        """Returns whether it has settled. Quiet tries are pooled, and a disturbed one counts only if all are so."""
        earlier = [] if name in self.controls.disturbed else self.controls.samples.get(name, [])
        if not (disturbance and earlier):
            samples = earlier + samples
            disturbed = {other: found for other, found in self.controls.disturbed.items() if other != name}
            changes: Fields = {
                name: statistics.median(samples),
                "samples": self.controls.samples | {name: samples},
                "disturbed": disturbed | ({name: disturbance} if disturbance else {}),
            }
            self.controls = replace(self.controls, **changes)
        return not disturbance and is_steady(samples)


class _Coordinator:
    """Drives the workers of one workload, and logs what they do."""

    def __init__(
        self, pool: Pool, request: Request, workload: str, places: Sequence[Place], log: LogWriter, show: Show
    ) -> None:
        self._pool, self._workload, self._log, self._show = pool, workload, log, show
        self._seconds = request.seconds
        self._cores, self._watch = {core for place in places for core in place.cores}, Watch(places)
        versions, host_fill_bytes = log.header.versions, int((request.fill or 0) * free_memory() / len(places))
        has_triton = bool(versions["triton"] and versions["c++"])  # XLA calls our kernels through a little C++
        self._members = [
            _Member(pool, place, trial, Assignment(request, workload, place.device, has_triton, host_fill_bytes))
            for place, trial in zip(places, log.workloads[workload], strict=True)
        ]

    def run(self) -> None:
        for _, setup in self._results("setting up", self._members, _Member.set_up):
            self._log.add(setup)
        seconds, stages = self._seconds / len(self._log.workloads), fewer_workers(len(self._members))
        self._load(self._members, seconds * (1 - _SCALING_SHARE * bool(stages)))
        for workers in stages:
            if workers < len(self._members):
                self._load(self._members[:workers], seconds * _SCALING_SHARE / len(stages))
        for _, checks in self._results("checking", self._members, _Member.finish):
            self._log.add(checks)
        self._run_controls()

    def _load(self, members: Sequence[_Member], seconds: float) -> None:
        activity = "loading" if members == self._members else f"loading {len(members)} of {len(self._members)}"
        psutil.cpu_percent(percpu=True)  # the next answer counts from here
        for member in members:
            member.reading = None
        self._watch.restart()
        stage, settled = _Stage(seconds), set[_Member]()
        for member, stretch in self._results(activity, members, partial(_Member.work, stage=stage), stage.tick):
            if member.reading is None:
                self._read_sensors(members)
            member.cores_used = stretch["cpu_seconds"] / stretch["seconds"]
            contention = self._watch.during(member.place, stretch["seconds"])
            stretch |= {"cores_busy": self._busy_share(members), "reading": member.reading, "contention": contention}
            stretch["noisy"] = disturbs(contention, member.place.device.is_card, self._cores_busy)
            self._log.add(Sample(self._workload, member.place.device.name, len(members), self._log.now, **stretch))
            (settled.add if is_steady(quiet_rates(member.trial.stages[len(members)])) else settled.discard)(member)
            stage.extend(any(other in self._members and other not in settled for other in members))

    def _run_controls(self) -> None:
        members = self._members  # one that fails in a control keeps those before it
        for name in CONTROLS:
            wanting = [m for m in self._members if name in wanted_controls(replace(m.trial, controls=m.controls))]
            prepared = self._results("running controls", wanting, partial(_Member.prepare_control, name=name))
            ready = [member for member, fits in prepared if fits]
            for _ in range(_TRIES):
                if self._try_control(name, [member for member in ready if member in self._members]):
                    break
        for member in members:
            self._log.add(member.controls)

    def _try_control(self, name: str, members: Sequence[_Member]) -> bool:
        """All run it at once, so that they share the host as they did under load. Returns whether that is enough."""
        is_enough = True
        self._watch.restart()
        psutil.cpu_percent(percpu=True)
        results = self._results("running controls", members, _Member.control)
        for number, (member, (samples, seconds)) in enumerate(results):
            if number == 0:
                self._read_cores()
            contention = self._watch.during(member.place, seconds)
            is_disturbed = disturbs(contention, member.place.device.is_card, self._cores_busy)
            if samples and not member.add_control(name, samples, contention if is_disturbed else None):
                is_enough &= not member.trial.estimate.is_known  # then no control could give it a verdict
        return is_enough

    def _read_cores(self) -> None:
        percents = [percent for core, percent in enumerate(psutil.cpu_percent(percpu=True)) if core in self._cores]
        self._cores_busy = statistics.fmean(percents) / 100 if percents else None

    def _read_sensors(self, members: Sequence[_Member]) -> None:
        self._read_cores()
        for member in members:
            member.reading = member.place.sensors.read()

    def _busy_share(self, members: Sequence[_Member]) -> float | None:
        """Under a CPU quota, the cores look idle while the workers are kept off them."""
        if (quota := self._log.header.cpu_quota) is None:
            return self._cores_busy
        return max(self._cores_busy or 0, min(1, sum(member.cores_used for member in members) / quota))

    def _results(
        self, activity: str, members: Sequence[_Member], task: Callable[[_Member], Iterator[Any]], tick: float = inf
    ) -> Iterator[tuple[_Member, Any]]:
        """This thread alone takes results, and reads the sensors at every tick, so no worker waits for either."""
        events: queue.Queue[tuple[_Member, Any]] = queue.Queue()  # a member's results, and then its future

        def follow(member: _Member) -> None:
            for result in task(member):
                events.put((member, result))

        busy = {self._pool.submit(follow, member): member for member in members}
        for future in busy:
            future.add_done_callback(lambda done: events.put((busy[done], done)))
        show_at, read_at = 0.0, time.monotonic() + tick / 2
        while busy:
            if time.monotonic() >= read_at:
                read_at = time.monotonic() + tick
                self._read_sensors(members)
            if time.monotonic() >= show_at:
                show_at = time.monotonic() + _SHOW_SECONDS
                self._show(f"{self._workload}: {activity}", self._log.workloads[self._workload])
            try:
                member, event = events.get(timeout=max(0, min(show_at, read_at) - time.monotonic()))
            except queue.Empty:
                continue
            if not isinstance(event, Future):
                yield member, event
                continue
            del busy[event]
            if error := event.exception():
                self._drop(member, activity, error)

    def _drop(self, member: _Member, activity: str, error: BaseException) -> None:
        if not isinstance(error, HandgradError | OSError):
            raise error
        reason = f"it hung: {error}" if isinstance(error, WorkerTimeoutError) else str(error)
        if not isinstance(error, WrongResultError):
            reason = f"it failed to start: {reason}" if member.trial.setup is None else f"{reason}, while {activity}"
        details = "".join(getattr(error, "__notes__", [])) or None
        member.worker.close()
        self._members = [other for other in self._members if other is not member]
        self._log.add(Failure(self._workload, member.place.device.name, reason, details))
