"""Weighs a surprise's controls."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from handgrad.bench.timing.noise import exceeds_in_turns, median_interval
from handgrad.errors import HandgradError
from handgrad.report.paradoxes.surprise import Evidence, Measure, NotSeenError, Paradox, Records, Surprise, where

_MOST, _PART, _LEAST = 0.5, 0.2, 0.1  # of the gap
_TOO_MUCH = 2  # such a control leaves a larger gap than it found, the other way round


@dataclass(frozen=True)
class ParadoxFinding:
    """A stored format: add to its fields, and never rename or remove one."""

    paradox: str
    verdict: str  # absent, explained, partly explained, unexplained, not repeated, noisy or untested
    cause: str | None = None
    share: float | None = None
    reason: str = ""  # why it is untested
    cell: dict[str, Any] | None = None
    facts: dict[str, Any] = field(default_factory=dict)
    # Each has `name`, `slow_ms` and `fast_ms`: "seen", then "again", then a cause's, with `share` and `is_past_noise`.
    trials: list[dict[str, Any]] = field(default_factory=list)
    hardware: dict[str, Any] = field(default_factory=dict)
    versions: dict[str, str | None] = field(default_factory=dict)
    handgrad_version: str = ""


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
    return replace(finding, verdict="noisy", cause=None, share=None, trials=finding.trials[:2])


def investigate(paradox: Paradox, records: Records, measure: Measure) -> ParadoxFinding:
    finding = ParadoxFinding(paradox.name, "absent")
    try:
        surprise = paradox.detect(Evidence(records, measure))
        facts = {"on": where(surprise.cell), **surprise.facts}
        facts |= {name: fact for control in surprise.controls for name, fact in control.facts.items()}
        finding = replace(finding, cell=vars(surprise.cell), facts=facts, trials=[_trial("seen", *surprise.seen)])
        return _tested(finding, surprise, measure)
    except NotSeenError:
        return finding
    except HandgradError as error:
        return replace(finding, verdict="untested", reason=str(error))


def _tested(finding: ParadoxFinding, surprise: Surprise, measure: Measure) -> ParadoxFinding:
    """The surprise is timed again among its controls, so that no share compares two moments of a busy machine."""
    controlled = [side for control in surprise.controls for side in (control.slow, control.fast)]
    samples = measure([surprise.slow, surprise.fast, *controlled])
    names = ["again", *(control.cause.name for control in surprise.controls)]
    again, *trials = map(_trial, names, samples[::2], samples[1::2])
    if not exceeds_in_turns(again["slow_ms"], again["fast_ms"]):
        return replace(finding, verdict="not repeated", trials=[*finding.trials, again])
    for trial in trials:
        trial["share"] = 1 - gap(trial) / gap(again)
        trial["is_past_noise"] = share_interval(again, trial)[0] > _LEAST
    finding = replace(finding, verdict="unexplained", trials=[*finding.trials, again, *trials])
    telling = [trial for trial in trials if trial["is_past_noise"] and _PART <= trial["share"] <= _TOO_MUCH]
    if not telling:
        return finding
    best = max(telling, key=lambda trial: min(trial["share"], _MOST))  # the first of those that explain most of it
    verdict = "explained" if best["share"] >= _MOST else "partly explained"
    return replace(finding, verdict=verdict, cause=best["name"], share=best["share"])
