"""Inputs for a check. All of them are already rounded to the precision, so float64 sees what the back end sees."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from handgrad.bench.check.conditioning import LIVE_ROW, ancestors, condition, kinks, with_live_row
from handgrad.model import ArrayOps, Layer, Network, Precision, dropout, roles

Probe = Literal["first", "last", "random"]
PROBES: tuple[Probe, ...] = ("first", "last", "random")
_TILE_ROWS = 128
_CONDITIONED_ROWS = 32  # the parameters are adjusted to these, and a network with kinks repeats them
_UNBIASED_ROWS = 8  # of those, if a kink has no bias: a change of the weights can clear only a few rows at once
_REPEATING_BATCH = 2048  # a larger one gets more rows in fp32, where a long sum of repeats repeats its rounding errors
_MASKED_ELEMENTS = 2**19  # of a kink's inputs after dropout, which are cleared row by row
_LOUD = 256  # the error in a probe's tile: enough to drown the rounding noise of 65,536 other rows
_DROPOUT_SEED = 2**40 + 7  # uses both halves of the seed


@dataclass(frozen=True)
class Case:
    params: dict[str, np.ndarray]
    x: np.ndarray
    y: np.ndarray | None
    seed: int = _DROPOUT_SEED
    tile: range = range(0)  # the only rows that carry an error, in a probe

    def part(self, rows: range) -> "Case":
        """These rows alone, with the dropout masks that they have in the batch."""
        cut, seed = slice(rows.start, rows.stop), dropout.from_row(self.seed, rows.start)
        return replace(self, x=self.x[cut], y=None if self.y is None else self.y[cut], seed=seed, tile=range(0))


def draw_case(
    net: Network,
    batch: int,
    precision: Precision,
    probe: Probe | None = None,
    seed: int = 0,
    gain: float = 1.0,
    residual: float = 1.0,
) -> Case:
    """With a `probe`, only that tile of rows carries any error, so that a kernel which drops it cannot pass.

    The weights are multiplied by `gain`, and the outputs miss their targets by about `residual`.
    """
    random = np.random.default_rng([seed, batch])
    params = {
        name: precision.round(_jitter(values, random, precision)) for name, values in net.trial_parameters(seed).items()
    }
    tests, output_bias = kinks(net), roles.bias_of(net.traced.predict.outputs["out"]) or ""
    if net.target != "values" and not output_bias:
        probe = None  # nothing else can make a row quiet
    drawn = max(batch, _CONDITIONED_ROWS)
    if tests:  # a large batch of distinct rows would leave no gap for a kink, so it repeats a few, in random order
        drawn = _CONDITIONED_ROWS if all(map(roles.bias_of, tests)) else _UNBIASED_ROWS
        drawn *= 1 if precision.is_narrow else max(1, batch // _REPEATING_BATCH)
    rows = precision.round(_jitter(random.standard_normal((drawn, net.n), np.float32), random, precision))
    tile, loud = _tile(batch, probe, random), np.full(batch, not probe)
    loud[tile] = True
    picks: slice | np.ndarray = slice(batch)
    if tests:
        rows, picks = with_live_row(net, params, rows), random.integers(drawn - 1, size=batch)
        picks[tile.start] = LIVE_ROW  # or the gradients might be nothing but the quiet rows' rounding
        if probe and net.target == "input":
            rows[-1], picks = 0, np.where(loud, picks, -1)
    x, masked = rows[picks], ArrayOps(dropout.key_array(_DROPOUT_SEED, net.dropout_sites))
    if any(value.op == "dropout" for value in ancestors(*tests)):
        count = max(_TILE_ROWS, _MASKED_ELEMENTS // max(test.shape[1] for test in tests))
        condition(net, params, np.concatenate([x[:count], rows]), masked, precision, random, gain)
    else:
        condition(net, params, rows if tests else rows[:_CONDITIONED_ROWS], ArrayOps(), precision, random, gain)
    if net.target == "input":
        if tests and probe:
            (of_zeros,) = net.run_predict(ArrayOps(), params, rows[-1:])
            params[output_bias] = precision.round(params[output_bias] - of_zeros)
        return Case(params, x, None, tile=tile)
    if net.target == "labels":
        if probe:
            params[output_bias][0] = 32  # class 0 is then certain, and it is every quiet row's label
        # The repeats of a row share its label. Unlike labels would cancel each other's gradients.
        return Case(params, x, random.integers(1 if probe else 0, net.outputs, drawn)[picks] * loud, tile=tile)
    if isinstance(net, Layer):  # its y is dout
        dout = random.standard_normal((batch, net.outputs), np.float32) * loud[:, None]
        return Case(params, x, precision.round(dout), tile=tile)
    # Errors are mostly of one sign, so neither a residual nor their sum is lost to cancellation.
    shape = (batch, net.outputs)
    errors = random.uniform(0.5, 1.5, shape) * random.choice([1, 1, 1, -1], shape) * loud[:, None]
    y = net.run_predict(masked, params, x) - errors * (residual * (_LOUD if probe else 1))
    return Case(params, x, precision.round(y), tile=tile)


def _jitter(values: np.ndarray, random: np.random.Generator, precision: Precision) -> np.ndarray:
    """In fp64 the values get bits that fp32 lacks, so that a detour through fp32 shows."""
    return values * np.float64(1 + 1e-3 * random.random()) if precision.name == "fp64" else values


def _tile(batch: int, probe: Probe | None, random: np.random.Generator) -> range:
    if probe is None:
        return range(0)
    starts = range(0, batch, _TILE_ROWS)
    start = starts[{"first": 0, "last": -1, "random": int(random.integers(len(starts)))}[probe]]
    return range(start, min(start + _TILE_ROWS, batch))
