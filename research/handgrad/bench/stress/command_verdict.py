"""What held a user's own job back. Its work is unknown, so there are no controls, and the sensors alone must tell.

Each stretch gets the first of these causes that holds, and the verdict is the cause with the most time:

1. The GPU ran kernels nearly all the time. Heat or the power limit takes its place, if that slowed the GPU.
2. The job wanted all its cores.
3. A thread waited for the disk: for swapped memory, or else for files.
4. One thread did the work, as Python's is while it loads data or launches small kernels.
5. Several threads shared some work, and none was always busy. Or else the job waited for something unseen.
"""

import statistics
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

from handgrad.bench.stress.log import Exit, Log, Sample, Trial, Usage
from handgrad.bench.stress.verdict import IDLE_BELOW, SATURATED, Clock

CAUSES = {  # a title, and what the sensors showed
    "gpu": ("the GPU", "the GPU ran kernels nearly without a pause"),
    "memory": ("GPU memory", "the GPU ran kernels, which read or wrote its memory most of the time"),
    "heat": ("heat", "the GPU ran kernels at a clock that heat had lowered"),
    "power": ("the power limit", "the GPU ran kernels at a clock that its power limit had lowered"),
    "cpu": ("the CPU", "the job kept all its cores busy"),
    "swap": ("too little RAM", "the job waited for memory that had been swapped to the disk"),
    "disk": ("the disk", "the job waited for the disk"),
    "thread": ("one CPU thread", "the job waited for one busy thread, which more cores would not help"),
    "threads": ("the CPU, in part", "several threads computed, and each also waited"),
    "waiting": ("waiting", "the job slept, or waited for the network or a lock"),
    "unknown": ("unknown", "the GPU did not tell whether it was busy"),
}
_MEMORY_BOUND, _SWAPPED, _DISTURBED = 0.6, 0.05, 0.2  # of the time, of the resident memory, and of the time
_LEAST_GPU_BYTES, _LEAST_UTILISATION = 2**25, 0.2  # a CUDA context takes more, and a desktop less
_LEAST_STRETCHES = 3


def usage_of(sample: Sample) -> Usage:
    assert sample.usage
    return sample.usage


@dataclass(frozen=True)
class JobRun:
    """One copy of the command, as one device saw it, in the stage of so many `copies`."""

    trial: Trial
    copies: int

    @property
    def samples(self) -> list[Sample]:
        return self.trial.stages[self.copies]

    @property
    def exit(self) -> Exit | None:
        return self.trial.exits.get(self.copies)

    @property
    def seconds(self) -> float:
        return self.exit.seconds if self.exit else sum(sample.seconds for sample in self.samples)

    @property
    def is_finished(self) -> bool:
        """Whether it did all its work, so that its time can be compared."""
        return self.exit is not None and not self.exit.was_stopped and self.exit.status == 0

    @property
    def is_noisy(self) -> bool:
        return (self.mean(lambda sample: sample.noisy) or 0) > _DISTURBED

    def mean(self, reading: Callable[[Sample], float | None]) -> float | None:
        """Over the time in which it is known."""
        known = [(value, sample.seconds) for sample in self.samples if (value := reading(sample)) is not None]
        return statistics.fmean(*zip(*known, strict=True)) if known else None

    def total(self, amount: Callable[[Sample], float | None]) -> float | None:
        return sum(known) if (known := [value for value in map(amount, self.samples) if value is not None]) else None

    @property
    def utilisation(self) -> float | None:
        return self.mean(lambda sample: sample.reading.utilisation)

    @property
    def cores(self) -> float:
        return self.mean(lambda sample: sample.cpu_seconds / sample.seconds) or 0

    @property
    def resident_bytes(self) -> int:
        """The system knows one process's peak exactly, even if it fell between two readings."""
        sampled = (usage_of(sample).resident_bytes + usage_of(sample).swapped_bytes for sample in self.samples)
        return max(*sampled, self.exit.largest_bytes if self.exit else 0)

    @property
    def gpu_bytes(self) -> int | None:
        return max((held for s in self.samples if (held := usage_of(s).gpu_bytes) is not None), default=None)

    @property
    def uses_gpu(self) -> bool:
        is_busy = any((sample.reading.utilisation or 0) >= _LEAST_UTILISATION for sample in self.samples)
        return is_busy or (self.gpu_bytes or 0) >= _LEAST_GPU_BYTES

    @cached_property
    def clock(self) -> Clock:
        busy = [sample for sample in self.samples if (sample.reading.utilisation or 0) >= IDLE_BELOW]
        return Clock(replace(self.trial, stages={self.copies: busy}))

    @cached_property
    def shares(self) -> dict[str, float]:
        """The share of the time that each key of CAUSES took, from the largest down."""
        seconds, throttle, uses_gpu = Counter[str](), self.clock.throttle(), self.uses_gpu
        for sample in self.samples:
            seconds[_cause(sample, throttle, uses_gpu)] += sample.seconds  # type: ignore[assignment]
        return {cause: own / seconds.total() for cause, own in seconds.most_common()}

    @property
    def bottleneck(self) -> str | None:
        """None if the run was too short to judge, or other programs disturbed it."""
        return None if self.is_noisy or len(self.samples) < _LEAST_STRETCHES else next(iter(self.shares))


def _cause(sample: Sample, throttle: str | None, uses_gpu: bool) -> str:
    usage, reading = usage_of(sample), sample.reading
    queued = usage.queued_seconds or 0
    used, wanted = sample.cpu_seconds / sample.seconds, (sample.cpu_seconds + queued) / sample.seconds
    busiest = min(1, wanted) if usage.busiest_thread is None else usage.busiest_thread
    if (reading.utilisation or 0) >= IDLE_BELOW:
        return throttle or ("memory" if (reading.memory_utilisation or 0) >= _MEMORY_BOUND else "gpu")
    if uses_gpu and reading.utilisation is None:  # a thread may spin while it waits for the GPU
        return "unknown"
    has_its_core = used >= SATURATED and wanted < 1.5  # then other programs on the other cores do not hold it back
    is_crowded = (sample.cores_busy or 0) >= SATURATED and wanted >= SATURATED and not has_its_core
    if used >= SATURATED * usage.cores or is_crowded:
        return "cpu"
    if usage.waits_for_disk and busiest < SATURATED:
        return "swap" if usage.swapped_bytes > _SWAPPED * usage.resident_bytes else "disk"
    if busiest >= SATURATED or (busiest >= 0.5 and wanted < 1.5 * busiest):
        return "thread"
    return "threads" if wanted >= 0.5 else "waiting"


def stages_of_command(log: Log) -> dict[int, list[JobRun]]:
    """By the number of copies. A lone copy that could see several GPUs has a run for each that it used."""
    stages = {}
    for copies in sorted({copies for trial in log.trials for copies in trial.stages}):
        runs = [JobRun(trial, copies) for trial in log.trials if copies in trial.stages]
        stages[copies] = runs if copies > 1 else [run for run in runs if run.uses_gpu] or runs[:1]
    return stages
