"""The benchmark's record. Its fields are a stored format: add to them, and never rename or remove one."""

from dataclasses import dataclass

from handgrad.bench.timing.record import TimingRecord


@dataclass(frozen=True)
class SuiteRecord(TimingRecord):
    """Only the step is timed. In the ways `train` and `scan`, a step includes Adam's update."""

    shape: str = ""
    floor_ms: float | None = None
    ceilings: dict[str, float] | None = None
    workspace_bytes: int | None = None
    call_ms: list[float] | None = None  # in our record of the way `step`, the `step_ms` of the way `call`
    way: str = "step"  # a key of `entries.WAYS`
    host_ms: list[float] | None = None  # until a call returns, while the GPU still works on it
    steps_per_call: int | None = None  # of an epoch, or of a scan
    losses: list[float] | None = None  # the mean training loss of each epoch that was checked
    seed: int | None = None  # that drew a random shape
