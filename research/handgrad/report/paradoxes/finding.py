"""Weighs a surprise's controls."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from handgrad.bench.timing.noise import exceeds_in_turns, median_interval
from handgrad.errors import HandgradError
from handgrad.report.paradoxes.controls import Suspects
from handgrad.report.paradoxes.location import Location, Profiler, locate
from handgrad.report.paradoxes.probes import ProbeError
from handgrad.report.paradoxes.surprise import Control, Measure, Surprise, where

_MOST, _PART, _LEAST = 0.5, 0.2, 0.1  # of the gap
_TOO_MUCH = 2  # for a control that takes away more than the whole of a side


@dataclass(frozen=True)
class ParadoxFinding:
    """A stored format: add to its fields, and never rename or remove one."""

    paradox: str
    verdict: (
        str  # explained, partly explained, unexplained, not repeated, noisy, untested, listed, or in old files absent
    )
    cause: str | None = None
    share: float | None = None
    reason: str = ""  # why it, or one of its suspects, is untested
    cell: dict[str, Any] | None = None
    facts: dict[str, Any] = field(default_factory=dict)
    # Each has `name`, `slow_ms` and `fast_ms`: "seen", then "again", then a cause's, with `share` and `is_past_noise`.
    trials: list[dict[str, Any]] = field(default_factory=list)
    hardware: dict[str, Any] = field(default_factory=dict)
    versions: dict[str, str | None] = field(default_factory=dict)
    handgrad_version: str = ""
    other_cell: dict[str, Any] | None = None  # that of the fast side, if it is another
    location: Location | None = None
    suspects: list[str] = field(default_factory=list)  # the causes whose controls failed, or were left out for speed

    @property
    def size(self) -> float:
        """The ratio of its two sides, as first seen."""
        slow, fast = medians(self.trials[0]) if self.trials else (0, 1)
        return slow / fast


def medians(trial: dict[str, Any]) -> list[float]:
    return [statistics.median(trial[side]) for side in ("slow_ms", "fast_ms")]


def gap(trial: dict[str, Any]) -> float:
    slow, fast = medians(trial)
    return slow - fast


def _trial(name: str, slow: Sequence[float], fast: Sequence[float]) -> dict[str, Any]:
    return {"name": name, "slow_ms": list(slow), "fast_ms": list(fast)}


def _gaps(trial: dict[str, Any]) -> np.ndarray:
    return np.subtract(trial["slow_ms"], trial["fast_ms"])


def share_interval(again: dict[str, Any], trial: dict[str, Any]) -> tuple[float, float]:
    """Of the share of the gap that a control removes. It is found sample by sample, so what a round does cancels."""
    low, high = median_interval(((_gaps(again) - _gaps(trial)) / gap(again)).tolist())
    return min(low, trial["share"]), max(high, trial["share"])


def withheld(finding: ParadoxFinding) -> ParadoxFinding:
    """The finding without its verdict and its controls, since other programs disturbed its timings."""
    if finding.verdict == "untested":
        return finding
    return replace(
        finding, verdict="noisy", cause=None, share=None, trials=finding.trials[:2], suspects=[], location=None
    )


def listed(surprise: Surprise) -> ParadoxFinding:
    """The finding before any test."""
    facts, trials = {"on": where(surprise.cell), **surprise.facts}, [_trial("seen", *surprise.seen)]
    finding = ParadoxFinding(surprise.paradox, "listed", cell=vars(surprise.cell), facts=facts, trials=trials)
    return replace(finding, other_cell=vars(surprise.other) if surprise.other else None)


def planned(surprise: Surprise, profiler: Profiler) -> tuple[Location | None, Sequence[Control]]:
    if surprise.controls is not None:
        return None, surprise.controls
    location = locate(surprise, profiler)
    return location, Suspects(surprise, location, profiler).controls()


def investigate(surprise: Surprise, measure: Measure, profiler: Profiler, is_thorough: bool = True) -> ParadoxFinding:
    """Unless it `is_thorough`, the controls of last resort are left as suspects."""
    finding = listed(surprise)
    try:
        location, controls = planned(surprise, profiler)
        facts = finding.facts | {name: fact for control in controls for name, fact in control.facts.items()}
        finding = replace(finding, location=location, facts=facts)
        first = [control for control in controls if not control.is_last_resort]
        found = _tested(finding, surprise, first, measure)
        if is_thorough and len(first) < len(controls) and found.verdict in ("unexplained", "partly explained"):
            found = _tested(finding, surprise, controls, measure)
    except HandgradError as error:
        return replace(finding, verdict="untested", reason=str(error))
    tried = [trial["name"] for trial in found.trials]
    left = [control.cause for control in controls if control.cause not in tried]
    return replace(found, suspects=left if found.verdict in ("unexplained", "partly explained") else [])


def _tells(trial: dict[str, Any]) -> bool:
    """A control may well turn the gap round: once it is padded, less work takes less time. But no time is negative."""
    is_absurd = trial["share"] > _TOO_MUCH and min(medians(trial)) < 0
    return trial["is_past_noise"] and trial["share"] >= _PART and not is_absurd


def _tested(
    finding: ParadoxFinding, surprise: Surprise, controls: Sequence[Control], measure: Measure
) -> ParadoxFinding:
    """The surprise is timed again among its controls, so that no share compares two moments of a busy machine.

    A control that cannot run is left out.
    """
    try:
        samples = measure([surprise.slow, surprise.fast, *(side for c in controls for side in (c.slow, c.fast))])
    except ProbeError as error:
        others = [control for control in controls if not error.spoils(control.slow + control.fast)]
        if error.spoils(surprise.slow + surprise.fast) or not others:
            raise
        return _tested(replace(finding, reason=str(error)), surprise, others, measure)
    again, *trials = map(_trial, ["again", *(control.cause for control in controls)], samples[::2], samples[1::2])
    if not exceeds_in_turns(again["slow_ms"], again["fast_ms"]):
        return replace(finding, verdict="not repeated", trials=[*finding.trials, again])
    for trial in trials:
        trial["share"] = 1 - gap(trial) / gap(again)
        trial["is_past_noise"] = share_interval(again, trial)[0] > _LEAST
    finding = replace(finding, verdict="unexplained", trials=[*finding.trials, again, *trials])
    if not (telling := list(filter(_tells, trials))):
        return finding
    best = max(telling, key=lambda trial: min(trial["share"], _MOST))  # the first of those that explain most of it
    verdict = "explained" if best["share"] >= _MOST else "partly explained"
    return replace(finding, verdict=verdict, cause=best["name"], share=best["share"])
