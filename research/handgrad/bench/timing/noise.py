"""Confidence intervals of medians and of their ratios. Every judgement of noise is made from these.

A median's interval lies between two of its samples, chosen by rank, so it assumes no distribution. It holds the true
median 97.5% of the time, and so a ratio's interval, which is from the ends of two such, holds the true ratio 95%.
"""

import math
import statistics
from collections.abc import Callable, Iterable, Sequence
from dataclasses import astuple, dataclass

import numpy as np

_TAIL = 0.0125  # the chance that the true median lies beyond one end of its interval
_FEWEST = 5  # samples; the range of five holds the true median 94% of the time, and that of four only 88%
_STEADY = 1.25  # the greatest ratio of the two ends of a steady median's interval
_WIDEST = 2  # and of a ratio's interval, if the ratio is to be given
_MARGIN = 1.1  # two processes differ by more than the samples of one do
_SURPRISING = 1.25


def median_interval(samples: Sequence[float]) -> tuple[float, float]:
    """Of ten samples, it is from the second least to the second greatest. Too few samples give no bounds."""
    ordered, count = sorted(samples), len(samples)
    if count < _FEWEST:
        return -math.inf, math.inf
    rank, ways, below = 0, count, 1 + count  # `below` of the 2ⁿ outcomes have at most rank + 1 samples under the median
    while below / 2**count <= _TAIL:
        rank += 1
        ways = ways * (count - rank) // (rank + 1)
        below += ways
    return ordered[rank], ordered[-1 - rank]


def is_steady(samples: Sequence[float]) -> bool:
    low, high = median_interval(samples)
    return high <= _STEADY * low


@dataclass(frozen=True)
class Ratio:
    """A ratio with its 95% confidence interval."""

    value: float
    low: float
    high: float
    is_disturbed: bool = False  # by other programs, which slow each side by another factor, however steady its samples

    @property
    def is_known(self) -> bool:
        """Whether the interval is narrow enough for the value to be given."""
        return not self.is_disturbed and 0 < self.high <= _WIDEST * self.low < math.inf

    @property
    def has_winner(self) -> bool:
        """Whether it is clear which side is the greater."""
        return not self.is_disturbed and not self.low <= 1 <= self.high

    @property
    def is_swallowed(self) -> bool:
        """Such a ratio must not be given as a gain or a loss, and no verdict may rest on its value."""
        return not (self.is_known and self.has_winner)

    @property
    def inverse(self) -> "Ratio":
        return Ratio(_over(1, self.value), _over(1, self.high), _over(1, self.low), self.is_disturbed)


def _over(top: float, bottom: float) -> float:
    return max(0, top) / bottom if bottom > 0 else math.inf


def ratio(top: Sequence[float], bottom: Sequence[float] | float, is_disturbed: bool = False) -> Ratio:
    """The median of `top` ÷ the median of `bottom`, which may also be an exact number. Both are times or rates."""
    if not isinstance(bottom, Sequence):
        bottom = [bottom] * _FEWEST
    (top_low, top_high), (bottom_low, bottom_high) = median_interval(top), median_interval(bottom)
    value = _over(statistics.median(top), statistics.median(bottom))
    return Ratio(value, _over(top_low, bottom_high), _over(top_high, bottom_low), is_disturbed)


def _combined(ratios: Iterable[Ratio], combine: Callable[[Sequence[float]], float]) -> Ratio:
    values, lows, highs, disturbed = zip(*map(astuple, ratios), strict=True)
    return Ratio(combine(values), combine(lows), combine(highs), any(disturbed))


def geometric_mean(ratios: Iterable[Ratio]) -> Ratio:
    return _combined(ratios, lambda values: statistics.geometric_mean(values) if min(values) > 0 else 0)


def least(ratios: Iterable[Ratio]) -> Ratio:
    return _combined(ratios, min)


def clearly_exceeds(greater: Sequence[float], less: Sequence[float]) -> bool:
    """The difference must be past the noise, and large enough to be a surprise."""
    found = ratio(greater, less)
    return found.value >= _SURPRISING and found.low > _MARGIN


def exceeds_in_turns(greater: Sequence[float], less: Sequence[float]) -> bool:
    """The k-th samples of both sides must be from one round. A slow spell that falls on both then hides nothing.

    The gap need only be past the noise: one that was picked as the largest of many tends to shrink when timed again.
    """
    return max(ratio(greater, less).low, ratio(np.divide(greater, less).tolist(), 1).low) > _MARGIN
