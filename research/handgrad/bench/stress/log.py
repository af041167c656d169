"""A run's log: written a line at a time, so that it outlives the run, and read back trial by trial.

The frozen classes are the lines of stress.jsonl. They are a stored format: add fields with defaults, and change none.
"""

import json
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, get_args

from handgrad.bench.stress.rates import Interval, are_enough, around, exactly
from handgrad.bench.timing.noise import Ratio, ratio
from handgrad.errors import HandgradError
from handgrad.system.folders import append_whole, creating
from handgrad.system.hardware.contention import Contention, overall
from handgrad.system.hardware.sensors import GpuSettings, SensorReading
from handgrad.system.storage import as_json, numbered_lines, parse_record
from handgrad.system.validation import Amount, Count, Divisor, PositiveCount

LOG = "stress.jsonl"
COMMAND = "command"  # the one workload of a run that watches a user's own job
# In the order in which they run. `fed_rate` needs the device still hot, and the others decide if the last is needed.
CONTROLS = (
    *("fed_rate", "loader_rate", "bus_bytes_per_second"),
    *("flops_per_second", "bytes_per_second", "empty_step_seconds"),
)
_SYNC_SECONDS = 5  # an overloaded machine may lose power, and the last readings say why


@dataclass(frozen=True)
class Device:
    name: str  # "card 2", as nvidia-smi numbers it, or "CPU worker 2"
    model: str
    is_card: bool
    settings: GpuSettings = field(default_factory=GpuSettings)


@dataclass(frozen=True)
class Header:
    """The first line."""

    started: str
    seconds: Divisor | None  # of load, for all the workloads together. A command may have no limit
    workloads: list[str]
    devices: list[Device]
    cores: PositiveCount  # that the workers may run on
    fill: Amount | None
    hardware: dict[str, Any]
    versions: dict[str, str | None]
    handgrad_version: str
    cpu_quota: Divisor | None = None  # a container's, in cores' worth of time, where that is less than `cores`
    command: list[str] | None = None  # a user's own job, which was watched in place of any load of ours

    def __post_init__(self) -> None:
        if not self.command and self.seconds is None:
            raise ValueError("it has neither seconds nor a command")
        for names in (self.workloads, [device.name for device in self.devices]):
            if not names or len(set(names)) < len(names):
                raise ValueError("it has no workload and device, or has one twice")


def _require_measured(contention: Contention | None) -> None:
    if contention and not (0 < contention.seconds < 1e30 and 0 < contention.cores < 1e30):
        raise ValueError("its contention has no time or no cores")


@dataclass(frozen=True)
class OfTrial:
    """A trial is one workload on one device."""

    workload: str
    device: str


@dataclass(frozen=True)
class Setup(OfTrial):
    network: str
    batch: PositiveCount
    backend: str
    precision: str
    optimizer: str
    data: str  # "synthetic", or a hash of the user's
    streams: bool
    step_flops: Count
    step_bytes: Count  # the least traffic in the device's memory, the optimizer's included
    row_bytes: Count  # of a sample, as the data set stores it
    filled_bytes: Count


@dataclass(frozen=True)
class Usage:
    """What a command's processes took in a stretch. The memory and the wait for the disk are those at its end."""

    resident_bytes: Count
    swapped_bytes: Count
    written_bytes: Count | None
    queued_seconds: Amount | None  # in which its threads could have run, and had no core
    busiest_thread: Amount | None  # the share of the time in which that thread ran or was queued
    waits_for_disk: bool
    gpu_bytes: Count | None = None
    cores: PositiveCount = 1  # that it could run on


@dataclass(frozen=True)
class Sample(OfTrial):
    """A stretch of training, with the sensors' latest reading. A command has its `usage`, and no count of samples."""

    workers: PositiveCount  # that were set to work at once
    time: Amount  # of its end, in seconds since the run began
    seconds: Divisor
    samples: Count
    waited: Amount  # seconds in which the device had no data
    cpu_seconds: Amount  # of all the worker's threads
    disk_bytes: Count | None
    cores_busy: Amount | None  # the share of their cores that any process used, or of the quota that the workers did
    reading: SensorReading
    contention: Contention | None = None  # what other programs took meanwhile
    noisy: bool = False  # that was enough to change the rate
    usage: Usage | None = None

    def __post_init__(self) -> None:
        _require_measured(self.contention)

    @property
    def rate(self) -> float:
        return self.samples / self.seconds


@dataclass(frozen=True)
class Checks(OfTrial):
    """Written only once all have passed."""

    steps: Count  # each was taken at least twice, with the same bits
    repeats: Count  # comparisons of a round with its first run
    reference_network: str
    reference_error: Amount
    reference_bound: Amount
    checked_bytes: Count  # of the filled memory, over all its passes


@dataclass(frozen=True)
class Controls(OfTrial):
    """Short runs of one part alone, after the load. None is one that was not needed, or did not fit."""

    flops_per_second: Divisor | None = None  # of a large matmul, in the workload's precision
    bytes_per_second: Divisor | None = None  # of a pass over a large array, read and written
    empty_step_seconds: Divisor | None = None  # of the same layers, with next to nothing in them
    fed_rate: Divisor | None = None  # samples a second, from rows that are already on the device
    loader_rate: Divisor | None = None  # samples a second that the loader gathers, and sends nowhere
    bus_bytes_per_second: Divisor | None = None  # from pinned memory to the GPU
    samples: dict[str, list[Divisor]] = field(default_factory=dict)  # of which each figure above is the median
    disturbed: dict[str, Contention] = field(default_factory=dict)  # those that other programs spoilt at every try

    def __post_init__(self) -> None:
        for contention in self.disturbed.values():
            _require_measured(contention)

    def estimate(self, name: str) -> Ratio | None:
        """A log that keeps no samples has only the figure."""
        if samples := self.samples.get(name):
            return ratio(samples, 1, name in self.disturbed)
        return exactly(value) if (value := getattr(self, name)) else None


@dataclass(frozen=True)
class Exit(OfTrial):
    """The end of one copy of a command."""

    workers: PositiveCount  # the copies that started together
    status: int  # its exit status, or minus the signal that killed it
    seconds: Divisor
    largest_bytes: Count  # the peak of its largest process
    left_running: Count  # processes, which were then ended
    was_stopped: bool  # by --seconds or Ctrl-C


@dataclass(frozen=True)
class Failure(OfTrial):
    reason: str
    details: str | None = None  # the worker's traceback, for a hang or an error that was not foreseen


@dataclass(frozen=True)
class End:
    """The last line. A run that was killed has none."""

    interrupted: bool


LogRecord = Header | Setup | Sample | Checks | Controls | Exit | Failure | End
KINDS: dict[str, type[LogRecord]] = {kind.__name__.lower(): kind for kind in get_args(LogRecord)}


def rate_of(samples: Sequence[Sample]) -> float:
    return sum(sample.samples for sample in samples) / sum(sample.seconds for sample in samples) if samples else 0.0


def quiet_rates(samples: Sequence[Sample]) -> list[float]:
    return [sample.rate for sample in samples if not sample.noisy]


def counted(samples: Sequence[Sample]) -> list[Sample]:
    """The stretches that no other program disturbed, or all of them if those are too few."""
    return [sample for sample in samples if not sample.noisy] if are_enough(quiet_rates(samples)) else list(samples)


def estimate_of(samples: Sequence[Sample]) -> Ratio:
    """A stage's samples a second."""
    kept = counted(samples)
    return around(rate_of(kept), [sample.rate for sample in kept], any(sample.noisy for sample in kept))


def contention_in(samples: Sequence[Sample]) -> Contention | None:
    return overall(laps) if (laps := [sample.contention for sample in samples if sample.contention]) else None


@dataclass
class Trial:
    """One workload on one device. Its figures are from the stage in which all the workers ran."""

    workload: str
    device: Device
    setup: Setup | None = None
    stages: dict[int, list[Sample]] = field(default_factory=dict)  # by the number of workers
    checks: Checks | None = None
    controls: Controls | None = None
    exits: dict[int, Exit] = field(default_factory=dict)  # of a command, by the number of copies
    failures: list[str] = field(default_factory=list)

    @property
    def full_load(self) -> list[Sample]:
        return self.stages[max(self.stages)] if self.stages else []

    @property
    def samples(self) -> list[Sample]:
        return counted(self.full_load)

    @property
    def estimate(self) -> Ratio:
        """The rate, with its interval."""
        return estimate_of(self.full_load)

    @property
    def rate(self) -> float:
        """The rate is in samples a second."""
        return rate_of(self.samples)

    @property
    def spread(self) -> Interval | None:
        """The rates of the slowest and the fastest stretch, once a tenth are left out at each end."""
        rates = sorted(sample.rate for sample in self.samples)
        return (rates[len(rates) // 10], rates[-1 - len(rates) // 10]) if are_enough(rates) else None

    @property
    def flops_per_second(self) -> float:
        return self.rate * self.setup.step_flops / self.setup.batch if self.setup else 0.0

    @property
    def joules_per_sample(self) -> float | None:
        watts = self.median("watts")
        return watts / self.rate if watts and self.estimate.is_known else None

    def per_second(self, amount: str) -> float | None:
        """`amount` names a field that each sample counts."""
        known = [sample for sample in self.samples if getattr(sample, amount) is not None]
        return sum(getattr(sample, amount) for sample in known) / sum(s.seconds for s in known) if known else None

    def readings(self, name: str) -> list[float]:
        """Returns the known values of a field of the samples, or of their sensor readings."""
        return [value for sample in self.samples if (value := (vars(sample) | vars(sample.reading))[name]) is not None]

    def peak(self, name: str) -> float | None:
        """The highest of a sensor's readings, whoever else was running."""
        values = (getattr(sample.reading, name) for sample in self.full_load)
        return max((value for value in values if value is not None), default=None)

    def median(self, name: str) -> float | None:
        return statistics.median(values) if (values := self.readings(name)) else None

    @property
    def throttles(self) -> dict[str, float] | None:
        """For each reason that was seen, the share of the readings that gave it."""
        known = [sample.reading.throttles for sample in self.samples if sample.reading.throttles is not None]
        seen = dict.fromkeys(name for names in known for name in names)
        return {name: sum(name in names for names in known) / len(known) for name in seen} if known else None


class Log:
    def __init__(self, header: Header) -> None:
        self.header = header
        self.end: End | None = None
        self.workloads = {name: [Trial(name, device) for device in header.devices] for name in header.workloads}
        self.trials = [trial for trials in self.workloads.values() for trial in trials]
        self._by_name = {(trial.workload, trial.device.name): trial for trial in self.trials}

    def add(self, record: LogRecord) -> None:
        if isinstance(record, End):
            self.end = record
        elif isinstance(record, Header):
            raise ValueError("it starts a second run")
        elif (trial := self._by_name.get((record.workload, record.device))) is None:
            raise ValueError(f"the run has no workload {record.workload!r} on {record.device!r}")
        elif isinstance(record, Failure):
            trial.failures.append(record.reason)
        elif bool(self.header.command) != (isinstance(record, Exit) or bool(getattr(record, "usage", None))):
            raise ValueError("it mixes a load test with the run of a command")
        elif isinstance(record, Setup):
            trial.setup = record
        elif isinstance(record, Exit):
            trial.exits[record.workers] = record
        elif trial.setup is None and not self.header.command:
            raise ValueError("the setup of its workload is missing")
        elif isinstance(record, Sample):
            trial.stages.setdefault(record.workers, []).append(record)
        elif isinstance(record, Checks):
            trial.checks = record
        else:
            trial.controls = record

    @property
    def is_whole(self) -> bool:
        return self.end is not None and not self.end.interrupted

    def faults(self, trial: Trial) -> list[str]:
        """A trial passes by showing work and checks, and not by the absence of complaints."""
        if trial.failures or not self.is_whole:
            return trial.failures
        if self.header.command:  # after a failure, the later stages do not run
            has_ended = trial.exits and trial.stages
            return [] if has_ended or any(other.failures for other in self.trials) else ["it did not run"]
        return ["it did no work"] if not trial.rate else [] if trial.checks else ["its results were not checked"]

    def failures(self) -> list[str]:
        found = [
            f"{t.device.name} ({t.device.model}), {t.workload}: {why}" for t in self.trials for why in self.faults(t)
        ]
        if not self.is_whole:
            found.append("The run was interrupted." if self.end else "The run was killed, or is still going.")
        return found


class LogWriter(Log):
    """A log that also writes each record to its file."""

    def __init__(self, path: Path, header: Header) -> None:
        super().__init__(header)
        self._path = path
        self._began = self._synced = time.monotonic()
        with creating(path) as unfinished:
            unfinished.write_bytes(_line_of(header))

    @property
    def now(self) -> float:
        return time.monotonic() - self._began

    def add(self, record: LogRecord) -> None:
        super().add(record)
        is_due = time.monotonic() - self._synced > _SYNC_SECONDS
        append_whole(self._path, _line_of(record), flush=is_due)
        if is_due:
            self._synced = time.monotonic()


def _line_of(record: LogRecord) -> bytes:
    fields = as_json(record)
    line = {"format_version": fields["format_version"], "kind": type(record).__name__.lower()} | fields
    return f"{json.dumps(line, allow_nan=False)}\n".encode()


def read_log(folder: Path) -> Log:
    """The run may have been killed, or may still be going."""
    path = folder if folder.is_file() else folder / LOG
    try:
        lines = numbered_lines(path)
    except OSError as error:
        raise HandgradError(f"cannot read {path}: {error.strerror}; name the --out folder of handgrad stress") from None
    log = None
    for place, line in lines:
        record = parse_record(line, KINDS, place)
        try:
            if log:
                log.add(record)
            elif isinstance(record, Header):
                log = Log(record)
            else:
                raise ValueError("a log starts with its header")
        except ValueError as error:
            raise HandgradError(f"{place} cannot be read: {error}") from None
    if not log:
        raise HandgradError(f"{path} holds no record")
    return log
