"""How a workload's rate grows with the number of workers, and how many such GPUs the host could feed."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from handgrad.bench.stress.log import Trial, estimate_of
from handgrad.bench.stress.rates import Interval, exactly, joined, over, times
from handgrad.bench.timing.noise import Ratio
from handgrad.system.words import count, figure, worth_of_cores


@dataclass(frozen=True)
class ScalingStage:
    """The ratios are to the stage of one worker, and None if there was no such stage."""

    workers: int
    rate: Ratio  # the samples a second of all together
    speed_up: Ratio | None
    kept: Ratio | None  # the share of its rate alone that the first worker keeps, which holds for unlike GPUs too


@dataclass(frozen=True)
class Capacity:
    cards: float
    interval: Interval
    reason: str


def stages_of(trials: Sequence[Trial]) -> list[ScalingStage]:
    """`trials` are those of one workload. If a worker failed, the stages cannot be compared, and there are none."""
    worked = [trial for trial in trials if trial.stages]
    if len(worked) < 2 or any(trial.failures for trial in worked):
        return []
    first, stages = worked[0].stages, []
    alone = estimate_of(first[1]) if 1 in first else None
    for workers in sorted(first):
        rate = joined(sum, (estimate_of(trial.stages[workers]) for trial in worked if workers in trial.stages))
        if workers == 1:
            stages.append(ScalingStage(workers, rate, *[exactly(1) if rate.is_known else rate] * 2))
        else:
            kept = alone and over(estimate_of(first[workers]), alone)
            stages.append(ScalingStage(workers, rate, alone and over(rate, alone), kept))
    return stages


def _demand(trial: Trial) -> Ratio:
    """The samples a second that a GPU would take from a host that always kept up."""
    assert trial.setup and trial.controls
    fed, bus = trial.controls.estimate("fed_rate"), trial.controls.estimate("bus_bytes_per_second")
    link = times(bus, 1 / trial.setup.row_bytes) if bus and trial.setup.row_bytes else None
    limits = [rate for rate in (fed, link) if rate]
    return joined(max, [trial.estimate, joined(min, limits)]) if limits else trial.estimate


def capacity_of(trials: Sequence[Trial], cores: int, quota: float | None = None) -> Capacity | None:
    """The lower of what the cores and what the loader allow. It knows nothing of slots, lanes or the power supply."""
    gpus = [trial for trial in trials if trial.device.is_card and trial.controls and trial.rate]
    if not gpus:
        return None
    limits = {}
    each = joined(statistics.fmean, (times(_demand(t), (t.per_second("cpu_seconds") or 0) / t.rate) for t in gpus))
    if each.value:
        supply = f"the {worth_of_cores(quota)} that the CPU quota allows" if quota else count(cores, "core")
        limits[f"a GPU at full speed takes {figure(each.value)} of {supply}"] = times(each.inverse, quota or cores)
    if loaders := [rate for t in gpus if t.controls and (rate := t.controls.estimate("loader_rate"))]:
        gathered, demand = joined(sum, loaders), joined(statistics.fmean, map(_demand, gpus))
        host, gpu = figure(gathered.value), figure(demand.value)
        limits[f"the host gathers {host} samples/s, and a GPU can take {gpu} samples/s"] = over(gathered, demand)
    if not limits or not (least := joined(min, limits.values())).is_known:
        return None
    return Capacity(least.value, (least.low, least.high), min(limits, key=lambda reason: limits[reason].value))
