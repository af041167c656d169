"""Inputs for a check. All of them are already rounded to the precision, so float64 sees what the back end sees."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from handgrad.model import ArrayOps, Network, Precision, Routine, Value, dropout, roles

Probe = Literal["first", "last", "random"]
PROBES: tuple[Probe, ...] = ("first", "last", "random")
_TILE_ROWS = 128
_DISTINCT_ROWS = 32  # of a batch for a network with ReLUs
_CANDIDATE_ROWS, _CLEAR_ROWS = 1024, 8  # where no bias can move a kink, the few rows furthest from it are taken
_LOUD = 256  # the error in a probe's tile: enough to drown the rounding noise of 65,536 other rows
_DROPOUT_SEED = 2**40 + 7  # uses both halves of the seed


@dataclass(frozen=True)
class Case:
    params: dict[str, np.ndarray]
    x: np.ndarray
    y: np.ndarray | None
    seed: int = _DROPOUT_SEED


def draw_case(net: Network, batch: int, precision: Precision, probe: Probe | None = None, seed: int = 0) -> Case:
    """With a `probe`, only that tile of rows carries any error, so that a kernel which drops it cannot pass."""
    random = np.random.default_rng([seed, batch])
    params = {
        name: precision.round(_jitter(values, random, precision))
        for name, values in net.random_parameters(seed).items()
    }
    movable, loose = roles.kinks(net.traced.predict)
    output_bias = roles.bias_of(net.traced.predict.outputs["out"]) or ""
    drawn = _DISTINCT_ROWS if movable else _CANDIDATE_ROWS if loose else batch
    rows = random.standard_normal((drawn, net.n), np.float32)
    if net.target != "values" and not output_bias:
        probe = None  # nothing else can make a row quiet
    x = precision.round(_jitter(rows, random, precision))
    loud = _loud_rows(batch, probe, random)
    if movable or loose:
        x[0] = 0 if probe and net.target == "input" else x[0]
        _clear_kinks(net, movable, params, x, precision)
        x = _clearest(_computed(net, loose, params, x[1:]), x) if loose else x
        if probe and net.target == "input":
            params[output_bias] = precision.round(params[output_bias] - net.run_predict(ArrayOps(), params, x[:1])[0])
        picks = random.integers(1, _DISTINCT_ROWS, batch)
        if probe:  # if no loud row passed the ReLUs, their gradients would be nothing but the quiet rows' rounding
            picks[loud.argmax()] = 1 + _liveliest(_computed(net, [*movable.values(), *loose], params, x[1:]))
        x = x[picks * (loud if net.target == "input" else 1)]
    if net.target == "input":
        return Case(params, x, None)
    if net.target == "labels":
        if probe:
            params[output_bias][0] = 32  # class 0 is then certain, and it is every quiet row's label
        return Case(params, x, random.integers(1 if probe else 0, net.outputs, batch) * loud)
    # Errors are near 1 and mostly of one sign, so neither a residual nor their sum is lost to cancellation.
    shape = (batch, net.outputs)
    errors = random.uniform(0.5, 1.5, shape) * random.choice([1, 1, 1, -1], shape) * loud[:, None]
    out = net.run_predict(ArrayOps(dropout.key_array(_DROPOUT_SEED, net.dropout_sites)), params, x)
    return Case(params, x, precision.round(out - errors * (_LOUD if probe else 1)))


def _jitter(values: np.ndarray, random: np.random.Generator, precision: Precision) -> np.ndarray:
    """In fp64 the values get bits that fp32 lacks, so that a detour through fp32 shows."""
    return values * np.float64(1 + 1e-3 * random.random()) if precision.name == "fp64" else values


def _loud_rows(batch: int, probe: Probe | None, random: np.random.Generator) -> np.ndarray:
    tiles = np.arange(batch) // _TILE_ROWS
    if probe is None:
        return np.ones(batch, bool)
    return tiles == {"first": 0, "last": tiles[-1], "random": random.integers(tiles[-1] + 1)}[probe]


def _computed(net: Network, values: list[Value], params: dict[str, np.ndarray], rows: np.ndarray) -> list[np.ndarray]:
    """These values of the plain formula."""
    return Routine(net.traced.predict, values).run(ArrayOps(), {**params, "x": rows})


def _liveliest(kink_inputs: list[np.ndarray]) -> int:
    """The row that leaves the most ReLUs on, in the layer where it leaves the fewest."""
    return int(np.min([(z > 0).sum(1) for z in kink_inputs], axis=0).argmax())


def _clearest(loose: list[np.ndarray], rows: np.ndarray) -> np.ndarray:
    """The first row, and then repeats of those whose inputs keep furthest from the loose kinks. An exact 0 is safe."""
    margins = np.min([np.where(z == 0, np.inf, abs(z)).min(1) for z in loose], axis=0)
    return rows[[0, *np.resize(1 + np.argsort(-margins)[:_CLEAR_ROWS], _DISTINCT_ROWS - 1)]]


def _clear_kinks(
    net: Network, movable: dict[str, Value], params: dict[str, np.ndarray], rows: np.ndarray, precision: Precision
) -> None:
    """Moves each ReLU's bias so that 0 lies in the widest gap among the middle half of its inputs on `rows`.

    An input within rounding of 0 may fall either way, which alone gives 3e-2 in a correct bf16 network. A large batch
    of distinct rows leaves no gap, so batches for these networks repeat a few rows, in random order.
    """
    for bias, test in movable.items():
        middle = np.sort(_computed(net, [test], params, rows)[0], axis=0)[len(rows) // 4 : -len(rows) // 4]
        widest, units = np.diff(middle, axis=0).argmax(0), np.arange(middle.shape[1])
        params[bias] = precision.round(params[bias] - (middle[widest, units] + middle[widest + 1, units]) / 2)
