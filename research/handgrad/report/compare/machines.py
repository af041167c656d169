"""The machines of a comparison, what each did in each workload, and where they are not comparable."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from handgrad.bench.stress.log import LOG, Log, Trial, contention_in, read_log
from handgrad.bench.stress.rates import Interval, joined, known_interval
from handgrad.bench.stress.verdict import verdict_of
from handgrad.bench.timing.noise import Ratio
from handgrad.errors import HandgradError
from handgrad.report.stress.summary import noise_cause, others_share
from handgrad.system.words import worth_of_cores

_SETTINGS = {"network": "network", "batch": "batch", "backend": "back end", "precision": "precision"}
_SETTINGS |= {"optimizer": "optimizer", "data": "data", "streams": "streaming"}
_UNLIKE_TIMES = 2  # a GPU that has run this much longer is also hotter


@dataclass(frozen=True)
class StressedMachine:
    name: str
    path: Path
    log: Log


@dataclass(frozen=True)
class MachineResult:
    """One machine in one workload, with all its workers together."""

    machine: str
    samples_per_second: float
    spread: Interval | None
    flops_per_second: float
    watts: float | None  # of its GPUs alone
    bottlenecks: list[str]
    passed: bool
    interval: Interval | None  # of the rate; None if other programs disturbed it, or it is too uncertain
    noisy: bool
    others_share: float | None  # of the cores or the GPU, that other programs took

    @property
    def rate(self) -> Ratio:
        return Ratio(self.samples_per_second, *(self.interval or (0, math.inf)))


@dataclass(frozen=True)
class ComparedWorkload:
    """A sample means the same work in all its entries, since they trained the same network."""

    name: str
    network: str
    entries: list[MachineResult]


def read_machines(paths: Sequence[Path]) -> list[StressedMachine]:
    """A machine is named after its folder, or after the whole path if two folders have the same name."""
    logs = [read_log(path) for path in paths]
    wholes = [Path(os.path.abspath(path.parent if path.name == LOG else path)) for path in paths]
    if twice := [path for index, path in enumerate(paths) if wholes[index] in wholes[:index]]:
        raise HandgradError(f"{twice[0]} is named twice")
    short = [whole.name for whole in wholes]
    names = [name if name and short.count(name) == 1 else str(path) for name, path in zip(short, paths, strict=True)]
    # A file name need not be Unicode, and a page must be.
    names = [name.encode(errors="replace").decode() for name in names]
    return list(map(StressedMachine, names, paths, logs))


def _working(machine: StressedMachine, workload: str) -> list[Trial]:
    return [trial for trial in machine.log.workloads.get(workload, []) if trial.rate]


def _settings(trials: Sequence[Trial], field: str) -> str:
    return " and ".join(dict.fromkeys(str(getattr(trial.setup, field)) for trial in trials))


def _entry(machine: StressedMachine, workload: str) -> MachineResult:
    trials, log = _working(machine, workload), machine.log
    watts = [trial.median("watts") for trial in trials]
    spreads = [spread for trial in trials if (spread := trial.spread)]
    is_known = all(trial.estimate.is_known for trial in trials)
    return MachineResult(
        machine=machine.name,
        samples_per_second=sum(trial.rate for trial in trials),
        spread=(sum(s[0] for s in spreads), sum(s[1] for s in spreads)) if len(spreads) == len(trials) else None,
        flops_per_second=sum(trial.flops_per_second for trial in trials),
        watts=sum(filter(None, watts)) if all(watts) else None,
        bottlenecks=list(dict.fromkeys(verdict_of(trial).title for trial in trials)),
        passed=all(trial.checks and not log.faults(trial) for trial in log.workloads[workload]),
        interval=known_interval(joined(sum, (trial.estimate for trial in trials))) if is_known else None,
        noisy=not is_known,
        others_share=others_share(contention_in([sample for trial in trials for sample in trial.samples])),
    )


def _workload_names(machines: Sequence[StressedMachine]) -> list[str]:
    return list(dict.fromkeys(name for machine in machines for name in machine.log.workloads))


def workloads_of(machines: Sequence[StressedMachine]) -> list[ComparedWorkload]:
    found: dict[tuple[str, str], list[MachineResult]] = {}
    for name in _workload_names(machines):
        for machine in machines:
            if trials := _working(machine, name):
                found.setdefault((name, _settings(trials, "network")), []).append(_entry(machine, name))
    return [ComparedWorkload(*key, entries) for key, entries in found.items()]


def _differing(subject: str, values: Mapping[str, str | None]) -> list[str]:
    """A warning if the machines' `values` differ. A machine with no value is left out."""
    holders: dict[str, list[str]] = {}
    for name, value in values.items():
        if value:
            holders.setdefault(value, []).append(name)
    listing = "; ".join(f"{value} on {', '.join(names)}" for value, names in holders.items())
    return [f"{subject} differs: {listing}."] if len(holders) > 1 else []


def _workload_warnings(machines: Sequence[StressedMachine]) -> list[str]:
    """A difference that several workloads share is told once."""
    found: dict[str, list[str]] = {}
    for workload in _workload_names(machines):
        trials = {machine.name: _working(machine, workload) for machine in machines}
        told = [f"{name} has no result." for name, own in trials.items() if not own]
        for name, own in trials.items():
            if cause := next(filter(None, (noise_cause(trial.full_load) for trial in own)), None):
                told.append(f"{name} gets no ratio and no price, because {cause}.")
        for field, words in _SETTINGS.items():
            told += _differing(f"the {words}", {name: _settings(own, field) for name, own in trials.items()})
        for difference in told:
            found.setdefault(difference, []).append(workload)
    return [f"In {', '.join(workloads)}: {difference}" for difference, workloads in found.items()]


def warnings_of(machines: Sequence[StressedMachine]) -> list[str]:
    headers = {machine.name: machine.log.header for machine in machines}
    found = [f"{machine.name} did not pass: {failure}" for machine in machines for failure in machine.log.failures()]
    versions = {name: {"handgrad": h.handgrad_version, **h.versions} for name, h in headers.items()}
    for library in dict.fromkeys(library for own in versions.values() for library in own):
        found += _differing(f"The version of {library}", {name: own.get(library) for name, own in versions.items()})
    tests = {name: header for name, header in headers.items() if not header.command}
    seconds = {name: (header.seconds or 0) / len(header.workloads) for name, header in tests.items()}
    if seconds and max(seconds.values()) >= _UNLIKE_TIMES * min(seconds.values()):
        found += _differing("The time of a workload", {name: f"{each:,g} s" for name, each in seconds.items()})
    fills = {name: f"{100 * (header.fill or 0):g}%" for name, header in tests.items()}
    found += _differing("The filled share of memory", fills)
    for name, header in headers.items():
        if type(cores := header.hardware.get("cores")) is int and header.cores < cores:
            found.append(f"{name} was kept to {header.cores} of its {cores} cores.")
        if header.cpu_quota:
            found.append(f"{name} ran under a CPU quota of {worth_of_cores(header.cpu_quota)}.")
    return found + _workload_warnings([machine for machine in machines if machine.name in tests])
