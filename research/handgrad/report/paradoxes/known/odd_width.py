"""A smaller width that is not round is slower than a larger one that is."""

import math
from dataclasses import replace

from handgrad.bench.sweep.record import SweepRecord
from handgrad.report.language import Text
from handgrad.report.paradoxes.probes import timed
from handgrad.report.paradoxes.surprise import Cause, Control, Evidence, Paradox, Surprise, between

_ROUND = 64
_ALIGNMENT = Cause(
    "alignment",
    Text("a width that is not round", "некруглая ширина"),
    Text(
        "interpolate between the round widths n = {below} and n = {above}",
        "интерполировать между круглыми значениями n = {below} и n = {above}",
    ),
)


def _is_odd_and_smaller(slow: SweepRecord, fast: SweepRecord) -> bool:
    return _ROUND < slow.n < fast.n and slow.n % _ROUND != 0 and fast.n % _ROUND == 0


def detect(evidence: Evidence) -> Surprise | None:
    """The control uses neither of the two widths, or it would only repeat the observation."""
    if not (pair := evidence.slower_pair("n", _is_odd_and_smaller)):
        return None
    odd, larger = pair[0].cell, pair[1].cell
    unit = math.lcm(2 * _ROUND if odd.n > 2 * _ROUND else _ROUND, odd.m or 1)  # then a layer of n/16 is aligned too
    below, tests = odd.n // unit * unit, []
    if below:
        above = below + unit * (2 if below + unit == larger.n else 1)
        low, high = (timed(replace(odd, n=n)) for n in (below, above))
        in_between = low - (odd.n - below) / (above - below) * (low - high)
        tests.append(Control(_ALIGNMENT, in_between, timed(larger), {"below": below, "above": above}))
    return between(pair, tests, odd=odd.n, larger=larger.n)


PARADOX = Paradox(
    "odd-width",
    Text("A smaller width is slower than a larger round one", "Меньшая ширина медленнее большей, но круглой"),
    Text(
        "In {on}, a step takes {slow} ms at n = {odd}, and {fast} ms at n = {larger}.",
        "В {on} шаг занимает {slow} мс при n = {odd} и {fast} мс при n = {larger}.",
    ),
    (Text("n = {odd}", "n = {odd}"), Text("n = {larger}", "n = {larger}")),
    [_ALIGNMENT],
    detect,
)
