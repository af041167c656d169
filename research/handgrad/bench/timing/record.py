"""The timing record. Its fields are a stored format: add to them, and never rename or remove one."""

import functools
import statistics
from dataclasses import dataclass, field, fields
from typing import Any, Self

from handgrad import __version__
from handgrad.bench.config import Cell
from handgrad.bench.pool import Fields
from handgrad.bench.timing.clock import SAMPLES
from handgrad.bench.timing.noise import Ratio, ratio
from handgrad.system.hardware import summary
from handgrad.system.hardware.contention import Contention
from handgrad.system.words import figure

PHASES = ("forward", "backward", "step")


@functools.cache
def machine_fields() -> Fields:
    return {"hardware": summary.hardware(), "versions": summary.versions(), "handgrad_version": __version__}


def is_disturbed(disturbed_samples: int | None) -> bool:
    """Whether a median is. Fewer disturbed samples only widen its interval."""
    return 2 * (disturbed_samples or 0) >= SAMPLES


@dataclass(frozen=True)
class TimingRecord(Cell):
    hardware: dict[str, Any]
    versions: dict[str, str | None]
    handgrad_version: str
    status: str  # ok, skipped, failed, oom or timeout
    reason: str = ""
    network_digest: str | None = None  # of what a user's network computes at this n
    # The rest is filled in when the status is ok.
    forward_ms: list[float] | None = None
    backward_ms: list[float] | None = None
    step_ms: list[float] | None = None
    calls_per_sample: dict[str, int] = field(default_factory=dict)
    first_call_ms: float | None = None
    graph_replay: bool | None = None
    max_error: float | None = None
    error_bound: float | None = None
    step_flops: int | None = None  # what this back end's way of getting the gradient computes
    step_bytes: int | None = None  # the least that a step moves: the inputs read once, the results written once
    noisy: bool | None = None  # even after retaking, some samples were disturbed, or they did not settle
    disturbed_samples: int | None = None  # of a phase's, taken while other programs had the cores or the GPU
    retaken_samples: int | None = None
    contention: Contention | None = None  # while the samples were taken
    kernels: int | None = None  # that a step launches; on a CPU, the operations or fused loops that it runs
    peak_bytes: int | None = None  # the most that a step holds at once, beyond its inputs and the parameters

    @classmethod
    def of(cls, cell: Cell, outcome: Fields) -> Self:
        return cls(**vars(cell), network_digest=cell.net.digest, **machine_fields() | outcome)

    @property
    def cell(self) -> Cell:
        return Cell(**{each.name: getattr(self, each.name) for each in fields(Cell)})

    def samples(self, phase: str) -> list[float]:
        return getattr(self, f"{phase}_ms")

    def median(self, phase: str = "step") -> float:
        return statistics.median(self.samples(phase))

    @property
    def compile_ms(self) -> float:
        """What the first step took beyond a later one: tracing, and compiling or loading what is already compiled."""
        return max(0.0, (self.first_call_ms or 0) - self.median())

    @property
    def is_disturbed(self) -> bool:
        return is_disturbed(self.disturbed_samples)

    def speed_up_over(self, other: "TimingRecord") -> Ratio:
        return ratio(other.samples("step"), self.samples("step"), self.is_disturbed or other.is_disturbed)

    def __str__(self) -> str:
        if self.status != "ok":
            return f"{self.cell}: {self.status}"
        return f"{self.cell}: {figure(self.median())} ms a step{', noisy' if self.noisy else ''}"
