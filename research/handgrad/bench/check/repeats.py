"""The check that precedes the timing of a large layer, whose whole batch would take minutes in float64.

Its batch holds each of a few hundred rows equally often, in random order. The means over the rows are then those of
the few. Repeats have the same rounding errors, so the bounds are those of the few too.
"""

from dataclasses import replace

import numpy as np

from handgrad.bench.check.agreement import Reference, compute_reference, distinct_rows
from handgrad.bench.check.bounds import Trial, draw_trial
from handgrad.bench.check.cases import draw_case
from handgrad.model import Network, Precision

_WIDEST = 256  # the bounds are found at sizes up to this, since they are shares, and hardly depend on the widths


def repeated_trial(net: Network, batch: int, precision: Precision, against: str) -> Trial | None:
    """Returns None if the batch is to be checked as it is."""
    if (rows := distinct_rows(net, batch)) == batch or not net.source:
        return None
    narrow = net.source.near(_WIDEST, net, {name: min(size, _WIDEST) for name, size in net.sizes.items()})
    bounds = draw_trial(narrow, rows, precision, (True, False), against=against).bounds
    few = draw_case(net, rows, precision)
    reference, picks = compute_reference(net, few, against), np.random.default_rng(0).permutation(batch) % rows
    by_row, share = [name for name in ("x", "out") if name in reference.values], rows / batch
    values = reference.values | {name: reference.values[name][picks] * share for name in by_row}
    scales = reference.scales | {name: reference.scales[name] * share**0.5 for name in by_row}
    assert few.y is not None
    return Trial(net, replace(few, x=few.x[picks], y=few.y[picks]), Reference(values, scales), bounds)
