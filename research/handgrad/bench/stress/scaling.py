"""How a workload's rate grows with the number of workers, and how many such GPUs the host could feed."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from handgrad.bench.stress.log import Trial, rate_of
from handgrad.system.words import count, figure, worth_of_cores


@dataclass(frozen=True)
class ScalingStage:
    workers: int
    samples_per_second: float  # of all together
    kept: float | None  # the share of its rate alone that the first worker keeps, which holds for unlike GPUs too


@dataclass(frozen=True)
class Capacity:
    cards: float
    reason: str


def stages_of(trials: Sequence[Trial]) -> list[ScalingStage]:
    """`trials` are those of one workload. If a worker failed, the stages cannot be compared, and there are none."""
    worked = [trial for trial in trials if trial.stages]
    if len(worked) < 2 or any(trial.failures for trial in worked):
        return []
    first, alone = worked[0].stages, rate_of(worked[0].stages.get(1, []))
    return [
        ScalingStage(
            workers,
            sum(rate_of(trial.stages.get(workers, [])) for trial in worked),
            rate_of(first[workers]) / alone if alone else None,
        )
        for workers in sorted(first)
    ]


def _demand(trial: Trial) -> float:
    """The samples a second that a GPU would take from a host that always kept up."""
    assert trial.setup and trial.controls
    fed, bus = trial.controls.fed_rate, trial.controls.bus_bytes_per_second
    link = bus / trial.setup.row_bytes if bus and trial.setup.row_bytes else None
    return max(trial.rate, min([rate for rate in (fed, link) if rate], default=0))


def capacity_of(trials: Sequence[Trial], cores: int, quota: float | None = None) -> Capacity | None:
    """The lower of what the cores and what the loader allow. It knows nothing of slots, lanes or the power supply."""
    gpus = [trial for trial in trials if trial.device.is_card and trial.controls and trial.rate]
    if not gpus:
        return None
    limits = []
    if each := statistics.fmean((t.per_second("cpu_seconds") or 0) * _demand(t) / t.rate for t in gpus):
        supply = f"the {worth_of_cores(quota)} that the CPU quota allows" if quota else count(cores, "core")
        limits.append(Capacity((quota or cores) / each, f"a GPU at full speed takes {figure(each)} of {supply}"))
    if gathered := sum(trial.controls.loader_rate or 0 for trial in gpus if trial.controls):
        demand = statistics.fmean(map(_demand, gpus))
        reason = f"the host gathers {figure(gathered)} samples/s, and a GPU can take {figure(demand)} samples/s"
        limits.append(Capacity(gathered / demand, reason))
    return min(limits, key=lambda limit: limit.cards, default=None)
