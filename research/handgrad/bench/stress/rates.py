"""Rates with their confidence intervals, and arithmetic that carries the intervals along.

A rate is work ÷ time, so it is a `Ratio`. Nothing may rest on one that is not `is_known`.
"""

import math
from collections.abc import Callable, Iterable, Sequence

from handgrad.bench.timing.noise import Ratio, median_interval, ratio

Interval = tuple[float, float]


def are_enough(samples: Sequence[float]) -> bool:
    """Whether so many have an interval."""
    return math.isfinite(median_interval(samples)[1])


def exactly(value: float) -> Ratio:
    return Ratio(value, value, value)


def around(mean: float, samples: Sequence[float], is_disturbed: bool = False) -> Ratio:
    """What work costs follows from its mean rate. The interval is that of the median, widened to hold the mean."""
    median = ratio(samples or [mean], 1)
    return Ratio(mean, min(mean, median.low), max(mean, median.high), is_disturbed)


def joined(combine: Callable[[Sequence[float]], float], ratios: Iterable[Ratio]) -> Ratio:
    """`combine` must not fall when one of its values rises, as with `sum` or `max`."""
    values, lows, highs, disturbed = zip(*(vars(each).values() for each in ratios), strict=True)
    return Ratio(combine(values), combine(lows), combine(highs), any(disturbed))


def times(rate: Ratio, factor: float) -> Ratio:
    return joined(lambda values: factor * values[0] if factor else 0, [rate])


def over(top: Ratio, bottom: Ratio) -> Ratio:
    return joined(lambda values: math.prod(values) if all(values) else 0, [top, bottom.inverse])


def known_value(found: Ratio) -> float | None:
    return found.value if found.is_known else None


def known_interval(found: Ratio) -> Interval | None:
    return (found.low, found.high) if found.is_known else None
