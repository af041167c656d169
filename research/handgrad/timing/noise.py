"""When two sets of samples differ by more than their noise."""

import statistics
from collections.abc import Sequence


def _edges(samples: Sequence[float]) -> tuple[float, float]:
    """Without the least and the greatest, since one interruption can spoil a sample."""
    ordered, spoilt = sorted(samples), len(samples) > 4
    return ordered[spoilt], ordered[-1 - spoilt]


def are_apart(greater: Sequence[float], less: Sequence[float]) -> bool:
    """Two draws of ten from one distribution pass about once in 2,000."""
    return _edges(greater)[0] > _edges(less)[1]


def clearly_exceeds(greater: Sequence[float], less: Sequence[float]) -> bool:
    """With a margin, since two processes differ by more than the samples of one do."""
    is_large = statistics.median(greater) >= 1.25 * statistics.median(less)
    return is_large and _edges(greater)[0] > 1.1 * _edges(less)[1]
