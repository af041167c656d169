"""Finds the best options among a sweep's runs. Seeds are repeats, and a test set has no say if there is a choice."""

import math
import statistics
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from handgrad.bench.sweep.record import grouped
from handgrad.bench.sweep.training.grid import RENAMED, SIZE_AXES, training_axes
from handgrad.bench.sweep.training.record import Epoch, Options, RunRecord
from handgrad.training.settings import FILES

# Runs that differ in these are scored on other rows or other targets, so none is the better.
_PROBLEM = (*FILES, *RENAMED.values(), "target", "held_out", "samples", "loss")


def without(options: Options, *names: str) -> Options:
    return {name: value for name, value in options.items() if name not in names}


def _key(options: Options) -> frozenset[tuple[str, Any]]:
    return frozenset(options.items())


def shortfall(metric: str, scores: RunRecord | Epoch) -> float:
    """The less, the better."""
    return -getattr(scores, metric) if metric == "accuracy" else getattr(scores, metric)


def tuning_scores(run: RunRecord) -> RunRecord | Epoch:
    """Those on the validation rows, or if the run has none, those that it reports."""
    return run.history[(run.kept_epoch or 0) - 1] if run.epochs_scored_on == "validation" else run


def rank(run: RunRecord) -> tuple[float, float]:
    """The least is the best. The loss decides between equal scores."""
    scores = tuning_scores(run) if run.status == "ok" else None
    return (shortfall(run.metric, scores), scores.loss or 0) if scores else (math.inf, math.inf)


@dataclass(frozen=True)
class Repeats:
    """The runs that differ only in their seed, and that ended or diverged."""

    runs: Sequence[RunRecord]

    @property
    def options(self) -> Options:
        return without(self.runs[0].options, "seed")

    @property
    def finished(self) -> list[RunRecord]:
        return [run for run in self.runs if run.status == "ok"]

    @property
    def scores(self) -> list[float]:
        return [getattr(run, run.metric) for run in self.finished]

    def median(self, cost: Callable[[RunRecord], float]) -> float:
        """A diverged run costs ∞. Of two middle values it is the greater, so most of the runs cost no more."""
        return statistics.median_high(cost(run) if run.status == "ok" else math.inf for run in self.runs)

    @property
    def rank(self) -> tuple[float, int, float]:
        diverged = len(self.runs) - len(self.finished)
        return statistics.median(rank(run)[0] for run in self.runs), diverged, min(map(rank, self.runs))[1]


@dataclass(frozen=True)
class Study:
    """Runs on one problem, whose scores can be compared. At least one has finished."""

    repeats: Sequence[Repeats]

    @property
    def finished(self) -> list[RunRecord]:
        return [run for each in self.repeats for run in each.finished]

    @property
    def metric(self) -> str:
        return self.finished[0].metric

    @property
    def axes(self) -> list[str]:
        return varying(each.options for each in self.repeats)

    def along(self, axis: str) -> dict[Any, list[Repeats]]:
        """The repeats at each of the axis's values. Numbers rise, and other values keep their order."""
        groups = grouped((each for each in self.repeats if axis in each.options), lambda each: each.options[axis])
        found: dict[Any, list[Repeats]] = {group[0].options[axis]: group for group in groups}
        return found if any(isinstance(value, str) for value in found) else dict(sorted(found.items()))

    def edge(self, best: Repeats) -> str | None:
        """Returns "lowest" or "highest" if its learning rate is that of several which were tried with its options."""
        others = without(best.options, "lr")
        tried = [each.options.get("lr") for each in self.repeats if without(each.options, "lr") == others]
        rates = sorted(float(rate) for rate in tried if isinstance(rate, int | float))
        ends: dict[Any, str] = {rates[0]: "lowest", rates[-1]: "highest"} if len(rates) > 1 else {}
        return ends.get(best.options.get("lr")) if best.finished else None


def best_of(repeats: Iterable[Repeats]) -> Repeats:
    return min(repeats, key=lambda each: each.rank)


def varying(options: Iterable[Options]) -> list[str]:
    values: dict[str, set[Any]] = {}
    for name, value in (item for each in options for item in each.items()):
        values.setdefault(name, set()).add(value)
    return [name for name, found in values.items() if len(found) > 1]


def problem_of(run: RunRecord) -> Options:
    """Synthetic data is drawn for the network, so each network then has a problem of its own."""
    names = _PROBLEM if "data" in run.options else (*_PROBLEM, "network", "n", "m")
    return {name: value for name, value in run.options.items() if name in names}


def _as_run(runs: Sequence[RunRecord]) -> list[RunRecord]:
    """Gives each run the options that it really had, among those that any of them names. Of equal runs one is kept."""
    names = dict.fromkeys(name for run in runs for name in run.options)
    given = {(run.cell.network, name) for run in runs for name in run.options}

    def can_have(network: str, name: str) -> bool:
        return (network, name) in given or (name in training_axes() and name not in SIZE_AXES)

    def real_options(run: RunRecord) -> Options:
        known, network = run.options | run.chosen, run.cell.network
        return {name: known.get(name, "default") for name in names if name in known or can_have(network, name)}

    real = (replace(run, options=real_options(run)) for run in runs)
    return list({_key(run.options): run for run in real}.values())


def studies(records: Iterable[RunRecord]) -> list[Study]:
    """Networks that read one target as classes and as numbers are in different studies."""
    found, ended = [], (record for record in records if record.status in ("ok", "diverged"))
    for runs in map(_as_run, grouped(ended, lambda run: _key(problem_of(run)))):
        metrics = {run.cell.network: run.metric for run in runs if run.status == "ok"}
        for metric in dict.fromkeys(metrics.values()):
            own = [run for run in runs if metrics.get(run.cell.network, metric) == metric]
            found.append(Study(list(map(Repeats, grouped(own, lambda run: _key(without(run.options, "seed")))))))
    return found


def _epochs_to(run: RunRecord, target: float) -> int | None:
    wanted = -target if run.metric == "accuracy" else target
    return next((k for k, epoch in enumerate(run.history, 1) if shortfall(run.metric, epoch) <= wanted), None)


def steps_to(target: float, run: RunRecord) -> float:
    """Until the end of the first epoch that has this score. It is ∞ if none has."""
    return (_epochs_to(run, target) or math.inf) * (run.steps_per_epoch or 1)


def seconds_to(target: float, run: RunRecord) -> float:
    """Every epoch counts as the median of those after the first, which leaves out the compilation."""
    each = statistics.median(epoch.seconds for epoch in run.history[1:] or run.history)
    return each * epochs if (epochs := _epochs_to(run, target)) else math.inf


def usual_target(study: Study, axis: str) -> float:
    """The best score that most runs reach at some epoch, with the best options, for half of the axis's values."""

    def peak(run: RunRecord) -> float:
        return min(shortfall(run.metric, epoch) for epoch in run.history)

    peaks = sorted(min(each.median(peak) for each in group) for group in study.along(axis).values())
    reached = [each for each in peaks if each < math.inf] or [max(map(peak, study.finished))]
    return abs(statistics.median_high(reached))
