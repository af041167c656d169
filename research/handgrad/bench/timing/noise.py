"""When two sets of samples differ by more than their noise."""

import statistics
from collections.abc import Sequence

import numpy as np

_MARGIN = 1.1  # two processes differ by more than the samples of one do


def _edges(samples: Sequence[float]) -> tuple[float, float]:
    """Returns the range without the least and the greatest sample, since one interruption can spoil a sample."""
    ordered, spoilt = sorted(samples), len(samples) > 4
    return ordered[spoilt], ordered[-1 - spoilt]


def are_apart(greater: Sequence[float], less: Sequence[float]) -> bool:
    """Two sets of ten samples from one distribution pass this test about once in 2,000."""
    return _edges(greater)[0] > _edges(less)[1]


def _is_past_noise(greater: Sequence[float], less: Sequence[float]) -> bool:
    return _edges(greater)[0] > _MARGIN * _edges(less)[1]


def clearly_exceeds(greater: Sequence[float], less: Sequence[float]) -> bool:
    """The difference must be past the noise, and large enough to be a surprise."""
    return statistics.median(greater) >= 1.25 * statistics.median(less) and _is_past_noise(greater, less)


def exceeds_in_turns(greater: Sequence[float], less: Sequence[float]) -> bool:
    """The k-th samples of both sides must be from one round. A slow spell that falls on both then hides nothing.

    The gap need only be past the noise: one that was picked as the largest of many tends to shrink when timed again.
    """
    leads = np.subtract(greater, np.multiply(_MARGIN, less)).tolist()
    return _is_past_noise(greater, less) or are_apart(leads, [0])
