"""The timing record. Its fields are a stored format: add to them, and never rename or remove one."""

import statistics
from dataclasses import dataclass, field
from typing import Any

PHASES = ("forward", "backward", "step")


@dataclass(frozen=True)
class TimingRecord:
    network: str
    n: int
    m: int | None
    batch: int
    backend: str
    device: str
    precision: str
    threads: int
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

    def samples(self, phase: str) -> list[float]:
        return getattr(self, f"{phase}_ms")

    def median(self, phase: str = "step") -> float:
        return statistics.median(self.samples(phase))

    @property
    def setting(self) -> str:
        return f"{self.device.upper()} {self.precision}"
