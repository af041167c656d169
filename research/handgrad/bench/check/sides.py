"""Finds the sizes of weights and residuals at which a formula takes the sides of its branches that usual inputs miss.

A user's program cannot be steered as a traced derivation is, since it takes only whole cases and may round to 16 bits.
"""

from typing import NamedTuple

import numpy as np

from handgrad.bench.check.bounds import WIDEST, Scales, draw_trial
from handgrad.bench.check.cases import Case, draw_case
from handgrad.bench.check.conditioning import ancestors
from handgrad.model import ArrayOps, Network, Precision, Routine, Value, dropout, roles

_LEAST_SHARE = 0.1  # of a test's elements, so that a mistake on that side stands out from the rounding
# The mildest come first. A small residual needs small outputs beside it, or it would be lost in their rounding.
_SCALES: list[Scales] = [
    scales for size in 4.0 ** np.arange(1, 11) for scales in ((size, 1), (1, size), (1, 1 / size), (1 / size, 1 / size))
]


class Side(NamedTuple):
    test: Value
    line: int
    is_positive: bool


def _sides(net: Network) -> list[Side]:
    """A test on labels, masks or column numbers alone does not depend on any scale."""
    assert net.traced.loss is not None
    varied = {value for name, value in net.traced.loss.inputs.items() if name != "y" or net.target == "values"}
    tests = [(test, value.line or 0) for value in net.traced.loss.values for test in roles.kink_inputs([value])]
    return [Side(*each, side) for each in tests if varied.intersection(ancestors(each[0])) for side in (True, False)]


@np.errstate(all="ignore")
def _taken(net: Network, case: Case, sides: list[Side]) -> list[Side]:
    assert net.traced.loss is not None
    inputs = case.params | {"x": case.x} | ({} if case.y is None else {"y": case.y})
    ops = ArrayOps(dropout.key_array(case.seed, net.dropout_sites))
    tests = Routine(net.traced.loss, [side.test for side in sides]).run(ops, inputs)
    return [s for s, test in zip(sides, tests, strict=True) if np.mean((test > 0) == s.is_positive) >= _LEAST_SHARE]


def rare_sides(net: Network, usual: Case, precision: Precision, against: str) -> dict[Scales | None, list[Side]]:
    """The sides that `usual` misses, by the scales of a case that takes them. None stands for no such case."""
    sides, batch, found = _sides(net), len(usual.x), dict[Scales | None, list[Side]]()
    taken = _taken(net, usual, sides)
    for scales in _SCALES:
        if not (sides := [side for side in sides if side not in taken]):
            return found
        with np.errstate(all="ignore"):
            taken = _taken(net, draw_case(net, batch, precision, None, 0, *scales), sides)
        if taken:
            trial = draw_trial(net, batch, precision, (True, False), None, against, scales)
            if taken := _taken(net, trial.case, sides) if trial.widest <= WIDEST else []:
                found[scales] = taken
    return found | ({None: left} if (left := [side for side in sides if side not in taken]) else {})
