"""The lines of stress.jsonl. They are a stored format: add fields with defaults, and change none."""

from dataclasses import dataclass, field, is_dataclass
from typing import Any, ClassVar

from handgrad.system.hardware.sensors import GpuSettings, SensorReading

_LEAST, _MOST = 1e-9, 1e30  # so that no quotient of a damaged file's figures overflows


def _require_amounts(record: Any, positive: tuple[str, ...] = ()) -> None:
    for name, value in vars(record).items():
        if is_dataclass(value):
            _require_amounts(value)
        least = _LEAST if name in positive else -_MOST if name == "celsius" else 0
        if type(value) in (int, float) and not least <= value <= _MOST:
            raise ValueError(f"its {name} cannot be {value!r:.20}")


@dataclass(frozen=True)
class Record:
    divisors: ClassVar[tuple[str, ...]] = ()

    def __post_init__(self) -> None:
        _require_amounts(self, self.divisors)


@dataclass(frozen=True)
class Device(Record):
    name: str  # "card 2", as nvidia-smi numbers it, or "CPU worker 2"
    model: str
    is_card: bool
    settings: GpuSettings = field(default_factory=GpuSettings)


@dataclass(frozen=True)
class Header(Record):
    """The first line."""

    divisors = ("seconds", "cores", "cpu_quota")

    started: str
    seconds: float  # of load, for all the workloads together
    workloads: list[str]
    devices: list[Device]
    cores: int  # that the workers may run on
    fill: float | None
    hardware: dict[str, Any]
    versions: dict[str, str | None]
    handgrad_version: str
    cpu_quota: float | None = None  # a container's, in cores' worth of time, where that is less than `cores`

    def __post_init__(self) -> None:
        super().__post_init__()
        for names in (self.workloads, [device.name for device in self.devices]):
            if not names or len(set(names)) < len(names):
                raise ValueError("it has no workload and device, or has one twice")


@dataclass(frozen=True)
class OfTrial(Record):
    """A trial is one workload on one device."""

    workload: str
    device: str


@dataclass(frozen=True)
class Setup(OfTrial):
    divisors = ("batch",)

    network: str
    batch: int
    backend: str
    precision: str
    optimizer: str
    data: str  # "synthetic", or a hash of the user's
    streams: bool
    step_flops: int
    step_bytes: int  # the least traffic in the device's memory, the optimizer's included
    row_bytes: int  # of a sample, as the data set stores it
    filled_bytes: int


@dataclass(frozen=True)
class Sample(OfTrial):
    """A stretch of training, with the sensors' latest reading."""

    divisors = ("seconds", "workers")

    workers: int  # that were set to work at once
    time: float  # of its end, in seconds since the run began
    seconds: float
    samples: int
    waited: float  # seconds in which the device had no data
    cpu_seconds: float  # of all the worker's threads
    disk_bytes: int | None
    cores_busy: float | None  # the share of their cores that any process used, or of the CPU quota that the workers did
    reading: SensorReading

    @property
    def rate(self) -> float:
        return self.samples / self.seconds


@dataclass(frozen=True)
class Checks(OfTrial):
    """Written only once all have passed."""

    steps: int  # each was taken at least twice, with the same bits
    repeats: int  # comparisons of a round with its first run
    reference_network: str
    reference_error: float
    reference_bound: float
    checked_bytes: int  # of the filled memory, over all its passes


@dataclass(frozen=True)
class Controls(OfTrial):
    """Short runs of one part alone, after the load. None is one that was not needed, or did not fit."""

    divisors = (
        *("flops_per_second", "bytes_per_second", "empty_step_seconds"),
        *("fed_rate", "loader_rate", "bus_bytes_per_second"),
    )

    flops_per_second: float | None = None  # of a large matmul, in the workload's precision
    bytes_per_second: float | None = None  # of a pass over a large array, read and written
    empty_step_seconds: float | None = None  # of the same layers, with next to nothing in them
    fed_rate: float | None = None  # samples a second, from rows that are already on the device
    loader_rate: float | None = None  # samples a second that the loader gathers, and sends nowhere
    bus_bytes_per_second: float | None = None  # from pinned memory to the GPU


@dataclass(frozen=True)
class Failure(OfTrial):
    reason: str
    details: str | None = None  # the worker's traceback, for a hang or an error that was not foreseen


@dataclass(frozen=True)
class End(Record):
    """The last line. A run that was killed has none."""

    interrupted: bool


KINDS: dict[str, type[Record]] = {
    kind.__name__.lower(): kind for kind in (Header, Setup, Sample, Checks, Controls, Failure, End)
}
