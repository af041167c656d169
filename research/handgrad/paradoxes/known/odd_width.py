"""A smaller width that is not round is slower than a larger one that is."""

import contextlib
import math
from dataclasses import replace

from handgrad.errors import HandgradError
from handgrad.paradoxes.probes import timed
from handgrad.paradoxes.surprise import (
    Cause,
    Control,
    Measure,
    Paradox,
    Records,
    Surprise,
    alike,
    between,
    slower_pairs,
    strongest,
)
from handgrad.precision import PRECISIONS
from handgrad.program.cost import step_cost
from handgrad.program.recorder import record
from handgrad.sweeping.grid import Cell
from handgrad.sweeping.record import SweepRecord
from handgrad.words import Text

_ROUND = 256  # then the narrowest layer, of n/32, is a multiple of 8
_ALIGNMENT = Cause(
    "alignment",
    Text("a width that is not round", "некруглая ширина"),
    Text(
        "time the round width below, n = {round}, and scale that up by the arithmetic",
        "замерить ближайшую меньшую круглую ширину, n = {round}, и увеличить время в отношении объёмов арифметики",
    ),
)


def _is_less_round(slow: SweepRecord, fast: SweepRecord) -> bool:
    return slow.n < fast.n and math.gcd(slow.n, _ROUND) < math.gcd(fast.n, _ROUND)


def _flops(cell: Cell) -> int:
    precision = PRECISIONS[cell.precision]
    return step_cost(record(cell.net, cell.batch, precision), precision).flops


def detect(records: Records, _: Measure) -> Surprise | None:
    """The control is at a third width, or it would only repeat the observation."""
    if not (pair := strongest(slower_pairs(alike(records, "n"), _is_less_round))):
        return None
    odd, larger = map(Cell.of, pair)
    unit = math.lcm(min(_ROUND, 2 ** (odd.n.bit_length() - 1)), odd.m or 1)
    below, tests = replace(odd, n=(odd.n - 1) // unit * unit), []
    with contextlib.suppress(HandgradError):  # the network may not allow a smaller width
        tests.append(Control(_ALIGNMENT, _flops(odd) / _flops(below) * timed(below), timed(larger), {"round": below.n}))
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
