"""Preprocessing: missing numbers are filled in, and columns are standardised, from one survey of the training rows."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import reduce
from threading import Event
from typing import Any, NamedTuple

import jax.numpy as jnp
import ml_dtypes
import numpy as np

from handgrad.backends.numpy import NumpyOps
from handgrad.errors import HandgradError
from handgrad.model import DTYPES, Network, Precision
from handgrad.system.hardware.host import cpu_count
from handgrad.system.words import count
from handgrad.training.data import Dataset, Rows, Schema
from handgrad.training.data.cells import listed
from handgrad.training.display import Display
from handgrad.training.problem import Problem

_TANH_REACH = 0.9  # where the targets' extremes go, so that the slope there is not yet 0
_TRIED_ROWS, _LARGE, _DEVIATIONS = 64, 30, 2  # an output must pass so many deviations when its inputs are so large
# A narrow network's outputs may all have one sign under a few draws of its weights. A large one is slow to draw.
_MOST_DRAWS, _MOST_DRAWN = 32, 2**23
_LEAST_SCALE = 1e-30  # a device may take anything much smaller for 0
_BLOCK_ELEMENTS = 2**20  # with a quarter of this, 16 threads wait for the GIL and take three times as long
_STRIPES = 64  # fixed, so that the sums do not depend on the number of cores

Locate = Callable[[int, int], str]  # a row and a column, in the user's terms


class Scaling(NamedTuple):
    """The network sees (x − x_shift) / x_scale, and learns (y − y_shift) / y_scale. All are float32 vectors.

    x and y are counted from the schema's origins.
    """

    x_fill: Any  # stands in for a missing number
    x_shift: Any
    x_scale: Any
    y_shift: Any
    y_scale: Any

    def inputs(self, x: Any) -> Any:
        x = x.astype(jnp.float32)
        return (jnp.where(jnp.isnan(x), self.x_fill[None], x) - self.x_shift[None]) * (1 / self.x_scale)[None]

    def targets(self, net: Network, y: Any) -> Any:
        if net.target == "values":
            return (y - self.y_shift[None]) / self.y_scale[None]
        return y[:, 0] if net.target == "labels" else None

    @property
    def error_unit(self) -> Any:
        """A power of two near the targets' scale. Errors are squared in this unit, or float32 might overflow."""
        xp = np if isinstance(self.y_scale, np.ndarray) else jnp
        return xp.ldexp(xp.float32(1), xp.frexp(self.y_scale.max())[1] - 1)

    def squared_errors(self, errors: Any) -> Any:
        """[rows]: the mean over the outputs, in squares of `error_unit`."""
        return jnp.square(errors * (self.y_scale / self.error_unit)[None]).mean(1)

    def in_users_units(self, outputs: Any) -> Any:
        return outputs * self.y_scale[None] + self.y_shift[None]


def scaling_shapes(net: Network) -> dict[str, tuple[int, ...]]:
    return {name: (net.n if name.startswith("x") else net.outputs,) for name in Scaling._fields}


@dataclass(frozen=True)
class Survey:
    """The vectors are [columns], over the cells that are not missing."""

    count: np.ndarray
    mean: np.ndarray
    squares: np.ndarray  # Σ (value − mean)²
    least: np.ndarray
    most: np.ndarray
    incomplete_rows: int  # of all rows

    @property
    def deviation(self) -> np.ndarray:
        return np.sqrt(self.squares / np.maximum(self.count, 1))

    def __add__(self, other: "Survey") -> "Survey":
        """Chan's parallel variance formula, which stays accurate when the mean is much larger than the deviation."""
        count, step = self.count + other.count, other.mean - self.mean
        share = other.count / np.maximum(count, 1)
        squares = self.squares + other.squares + step * step * self.count * share
        least, most = np.fmin(self.least, other.least), np.fmax(self.most, other.most)
        incomplete_rows = self.incomplete_rows + other.incomplete_rows
        return Survey(count, self.mean + step * share, squares, least, most, incomplete_rows)


def missing_words(rows: int, data: Dataset) -> str:
    return f"Values are missing in {count(rows, 'row')} of {data.origin}. Each is taken as its column's training mean."


def read_block(rows: Rows, start: int, stop: int, locate: Locate) -> tuple[np.ndarray, int]:
    """The rows as float32, and how many have a missing cell. An infinity is refused."""
    block = np.empty((stop - start, rows.width), np.float32)
    rows.take(np.arange(start, stop), block)
    if rows.dtype.kind != "f" or np.isfinite(block).all():
        return block, 0
    if len(wrong := np.argwhere(np.isinf(block))):
        raise HandgradError(f"{locate(start + wrong[0, 0], wrong[0, 1])}: the value is outside the range of float32")
    return block, int(np.isnan(block).any(axis=1).sum())


def survey(
    rows: Rows,
    is_training: Callable[[np.ndarray], np.ndarray],
    locate: Locate,
    advance: Callable[[int], object] = lambda _: None,
) -> Survey:
    """One pass over a matrix, by many threads: each column's moments and range on the training rows."""
    size, stopped = max(1, _BLOCK_ELEMENTS // rows.width), Event()
    starts = range(0, len(rows), size)
    stripe = -(-len(starts) // _STRIPES)

    def of_stripe(first: int) -> Survey:
        total = _of_block(np.empty((0, rows.width), np.float32), 0)
        for start in starts[first : first + stripe]:
            if stopped.is_set():
                break
            stop = min(start + size, len(rows))
            block, incomplete = read_block(rows, start, stop, locate)
            total += _of_block(block[is_training(np.arange(start, stop))], incomplete)
            advance(stop - start)
        return total

    with ThreadPoolExecutor(cpu_count()) as pool:
        try:
            return reduce(Survey.__add__, pool.map(of_stripe, range(0, len(starts), stripe)))
        finally:
            stopped.set()


def _of_block(block: np.ndarray, incomplete_rows: int) -> Survey:
    values, count = block.astype(np.float64), np.full(block.shape[1], len(block))
    missing = np.isnan(block) if incomplete_rows else None
    if missing is not None:
        values[missing], count = 0, count - missing.sum(0)
    mean = values.sum(0) / np.maximum(count, 1)
    values -= mean
    if missing is not None:
        values[missing] = 0
    least, most = np.fmin.reduce(block, initial=np.inf), np.fmax.reduce(block, initial=-np.inf)
    return Survey(count, mean, np.einsum("rc,rc->c", values, values), least, most, incomplete_rows)


def fit_scaling(problem: Problem, precision: Precision, display: Display) -> Scaling:
    """One-hot columns, sines and cosines are not scaled. A constant column has no effect, whatever it holds later."""
    net, data, schema, standardize = problem.net, problem.data, problem.data.schema, bool(problem.settings.standardize)

    scales_targets = standardize and net.target != "labels" and _may_scale_targets(net)
    if standardize and net.target != "labels" and not scales_targets:
        standardize, what = (False, "The data is") if net.target == "input" else (True, "The targets are")
        display.note(f"{what} not scaled, since this network's outputs are bounded or its loss depends on their units.")

    def surveyed(part: Dataset, counts: Any) -> Survey:
        with display.counting(f"reading {part.origin}", len(part.x)) as advance:
            found = survey(part.x, counts, part.locate, advance)
        if found.incomplete_rows and not part.is_scanned:
            display.note(missing_words(found.incomplete_rows, part))
        return found

    x = surveyed(data, problem.split.is_training)
    for part in (data.validation, data.test):
        if part and not part.is_scanned:
            surveyed(part, lambda rows: np.zeros(len(rows), bool))
    y = survey(data.y, problem.split.is_training, data.locate) if data.y and net.target == "values" else None
    is_number = np.array([f.role != "category" and not part for f in schema.features for part in range(f.width)])
    origins, y_origins = np.array(schema.origins), np.array(schema.target_origins or [0.0] * net.outputs)
    is_constant = is_number & standardize & _is_constant(x, origins)
    x_shift, x_scale = _where(is_number & standardize, x.mean, np.where(is_constant, 1, x.deviation), origins)
    if (constant := np.flatnonzero(is_constant)).size:
        names = listed([schema.feature_at(column).name for column in constant[:3]])
        more = f" and {len(constant) - 3:,} more" * (len(constant) > 3)
        display.note(f"The network does not use what is constant in the training rows: {names}{more}.")
    if y is None:
        of_y = (x_shift, x_scale) if net.target == "input" else (np.zeros(net.outputs), np.ones(net.outputs))
    elif _ends_in_tanh(net):
        of_y = _where(scales_targets, y.most / 2 + y.least / 2, (y.most / 2 - y.least / 2) / _TANH_REACH, y_origins)
    else:
        of_y = _where(scales_targets, y.mean, y.deviation, y_origins)
    vectors = (x.mean, x_shift, np.where(is_constant, np.inf, x_scale), *of_y)
    scaling = Scaling(*(vector.astype(np.float32) for vector in vectors))
    _require_in_range(x, scaling, schema, precision)
    return scaling


def _where(wanted: Any, shift: np.ndarray, scale: np.ndarray, origins: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A column that is not scaled gets its origin back."""
    return np.where(wanted, shift, 0 - origins), np.where(wanted & (scale > _LEAST_SCALE), scale, 1)


def _is_constant(x: Survey, origins: np.ndarray) -> np.ndarray:
    """Also if the values differ by no more than float32's rounding. Centred whole numbers, such as times, do differ."""
    rounding = 4 * np.finfo(np.float32).eps * abs(origins + x.mean)
    rounding = np.where(origins != 0, np.minimum(rounding, 0.5), rounding)
    return (x.most.astype(np.float64) - x.least <= rounding) | (x.deviation <= _LEAST_SCALE)


def _ends_in_tanh(net: Network) -> bool:
    return net.traced.predict.outputs["out"].op == "tanh"


def _may_scale_targets(net: Network) -> bool:
    if net.target == "input":
        return _is_unbounded(net)
    return (_ends_in_tanh(net) or _is_unbounded(net)) and _fits_by_difference(net)


def _is_unbounded(net: Network) -> bool:
    """Whether each output reaches standardised targets on both sides. It is tried, with large weights of both signs."""
    if net.family == "mlp":
        return True
    net = net.source.at() if net.family == "variant" and net.source else net  # whose own size may be huge
    ops, x = NumpyOps(dtype=np.float64), _LARGE * np.random.default_rng(0).standard_normal((_TRIED_ROWS, net.n))
    reached, draws = np.zeros((2, net.outputs), bool), min(_MOST_DRAWS, 1 + _MOST_DRAWN // net.parameter_count)
    for params, gain in ((p, g) for p in map(net.trial_parameters, range(draws)) for g in (1, _LARGE, -_LARGE)):
        with np.errstate(all="ignore"):
            out = net.run_predict(ops, {name: gain * values for name, values in params.items()}, x)
        reached |= [(out < -_DEVIATIONS).any(0), (out > _DEVIATIONS).any(0)]
        if reached.all():
            return True
    return False


def _fits_by_difference(net: Network) -> bool:
    """Whether y enters the loss only as out − y, so that it may be shifted and scaled.

    It is tried, since such a loss can be written in many ways: a miss must cost the same whatever the outputs are.
    """
    if net.family != "own":
        return True
    ops, random, params = NumpyOps(dtype=np.float64), np.random.default_rng(0), net.trial_parameters(0)
    miss, costs = random.standard_normal((4, net.outputs)), []
    with np.errstate(all="ignore"):
        for x in random.standard_normal((2, 4, net.n)):
            out = net.run_predict(ops, params, x)
            costs.append(net.run_loss(ops, params, x, out + miss) - net.run_loss(ops, params, x, out))
    return bool(np.allclose(costs[0], costs[1], rtol=1e-6, atol=0))


def _require_in_range(x: Survey, scaling: Scaling, schema: Schema, precision: Precision) -> None:
    limit = float(ml_dtypes.finfo(DTYPES[precision.operand]).max)
    for extremes in (x.least, x.most):
        scaled = np.where(x.count > 0, (extremes.astype(np.float64) - scaling.x_shift) / scaling.x_scale, 0)
        if abs(scaled[column := int(abs(scaled).argmax())]) > limit:
            name, value = schema.feature_at(column).name, extremes[column] + schema.origins[column]
            raise HandgradError(
                f"the feature {name!r} reaches {value:,g}, "
                f"and {precision.name} goes up to only {limit:,g}; add --standardize, or train in bf16 or fp32"
            )
