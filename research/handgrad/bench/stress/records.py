"""The lines of stress.jsonl. They are a stored format: add fields with defaults, and change none."""

from dataclasses import dataclass, field
from typing import Any, get_args

from handgrad.system.hardware.sensors import GpuSettings, SensorReading
from handgrad.system.validation import Amount, Count, Divisor, PositiveCount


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
    seconds: Divisor  # of load, for all the workloads together
    workloads: list[str]
    devices: list[Device]
    cores: PositiveCount  # that the workers may run on
    fill: Amount | None
    hardware: dict[str, Any]
    versions: dict[str, str | None]
    handgrad_version: str
    cpu_quota: Divisor | None = None  # a container's, in cores' worth of time, where that is less than `cores`

    def __post_init__(self) -> None:
        for names in (self.workloads, [device.name for device in self.devices]):
            if not names or len(set(names)) < len(names):
                raise ValueError("it has no workload and device, or has one twice")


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
class Sample(OfTrial):
    """A stretch of training, with the sensors' latest reading."""

    workers: PositiveCount  # that were set to work at once
    time: Amount  # of its end, in seconds since the run began
    seconds: Divisor
    samples: Count
    waited: Amount  # seconds in which the device had no data
    cpu_seconds: Amount  # of all the worker's threads
    disk_bytes: Count | None
    cores_busy: (
        Amount | None
    )  # the share of their cores that any process used, or of the CPU quota that the workers did
    reading: SensorReading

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


@dataclass(frozen=True)
class Failure(OfTrial):
    reason: str
    details: str | None = None  # the worker's traceback, for a hang or an error that was not foreseen


@dataclass(frozen=True)
class End:
    """The last line. A run that was killed has none."""

    interrupted: bool


LogRecord = Header | Setup | Sample | Checks | Controls | Failure | End
KINDS: dict[str, type[LogRecord]] = {kind.__name__.lower(): kind for kind in get_args(LogRecord)}
