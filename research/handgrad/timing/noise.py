"""When two sets of samples differ by more than their noise."""

import statistics
from collections.abc import Sequence

import numpy as np

_MARGIN = 1.1  # two processes differ by more than the samples of one do


def _edges(samples: Sequence[float]) -> tuple[float, float]:
    """Without the least and the greatest, since one interruption can spoil a sample."""
    ordered, spoilt = sorted(samples), len(samples) > 4
    return ordered[spoilt], ordered[-1 - spoilt]


def are_apart(greater: Sequence[float], less: Sequence[float]) -> bool:
    """Two draws of ten from one distribution pass about once in 2,000."""
    return _edges(greater)[0] > _edges(less)[1]


def _is_large(greater: Sequence[float], less: Sequence[float]) -> bool:
    return statistics.median(greater) >= 1.25 * statistics.median(less)


def clearly_exceeds(greater: Sequence[float], less: Sequence[float]) -> bool:
    return _is_large(greater, less) and _edges(greater)[0] > _MARGIN * _edges(less)[1]


def exceeds_in_turns(greater: Sequence[float], less: Sequence[float]) -> bool:
    """For samples whose k-th are from one round. A slow spell that falls on both sides then hides nothing."""
    leads = np.subtract(greater, np.multiply(_MARGIN, less)).tolist()
    return clearly_exceeds(greater, less) or (_is_large(greater, less) and are_apart(leads, [0]))
