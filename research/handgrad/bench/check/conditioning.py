"""Adjusts random parameters so that rounding changes the gradients as little as it must.

- Signals that fade or grow from layer to layer end outside the range of fp16. So a weight is rescaled where it must be.
- An input within rounding of a kink may fall on either side, which alone gives 3e-2 in a right bf16 network. So each
  kink's inputs are moved away from 0, by small random changes to the last parameter before it.
"""

import math

import numpy as np

from handgrad.model import (
    ARITHMETIC,
    ArrayOps,
    Network,
    Precision,
    Routine,
    Value,
    base,
    computed_from,
    roles,
    step_detail,
    walk,
)

_FAINT, _STRONG = 0.25, 2.0  # the root mean squares of a matmul's result between which its weight is left as it is
# The margin between a kink and its inputs is a share of their root mean square. More rows leave narrower gaps.
_LEAST_MARGIN, _MARGIN_OF_ALL_ROWS = 0.02, 0.64
_MARGIN = 3.0  # in unit roundoffs, times the root of the number of operations on the longest path to the kink
_STEPS = np.geomspace(0.05, 3, 24)  # the sizes of the changes that are tried, as shares of a root mean square
LIVE_ROW = 0  # this row passes a quarter of the ReLUs of each layer, so that its gradient reaches every layer


def before_targets(net: Network) -> list[Value]:
    """Returns the values of the plain loss that x and the parameters alone decide, in order."""
    assert net.traced.loss is not None
    known: dict[Value, None] = {}
    for value in net.traced.loss.values:
        if value.shape and (value.op, value.detail) != ("input", "y") and all(arg in known for arg in value.args):
            known[value] = None
    return list(known)


def kinks(net: Network) -> list[Value]:
    """Returns the inputs of the kinks that each row meets on its way to the loss."""
    batch = net.traced.predict.inputs["x"].shape[0]
    return [test for test in roles.kink_inputs(before_targets(net)) if test.shape[0] == batch]


def ancestors(*values: Value) -> list[Value]:
    return walk(values, lambda _: False)


def with_live_row(net: Network, params: dict[str, np.ndarray], rows: np.ndarray) -> np.ndarray:
    """Turns the rows so that LIVE_ROW passes the first kink in most columns. Then that kink need hardly move for it."""
    assert net.traced.loss is not None
    (z,) = Routine(net.traced.loss, kinks(net)[:1]).run(ArrayOps(), params | {"x": rows})
    return np.roll(rows, LIVE_ROW - (z > 0).sum(1).argmax(), axis=0)


def condition(
    net: Network,
    params: dict[str, np.ndarray],
    rows: np.ndarray,
    ops: ArrayOps,
    precision: Precision,
    random: np.random.Generator,
    gain: float,
) -> None:
    """Replaces arrays of `params`, to suit these rows of x. Each matmul's result gets a size near `gain`."""
    with np.errstate(all="ignore"):
        _Conditioner(net, params, rows, ops, precision, random).run(gain)


def _size(array: np.ndarray) -> float:
    return math.sqrt(np.mean(np.square(array), dtype=np.float64))


def _is_parameter(value: Value) -> bool:
    return value.op == "input" and value.detail != "x"


def _of_columns(test: Value) -> list[Value]:
    """Returns the parameters whose column j moves column j of `test`, through elementwise work."""
    path = walk([test], lambda value: value.op not in (*ARITHMETIC, "dropout"))
    ends = (value.args[-1] for value in path if value.op in ("row", "matmul") and value.shape[1] == test.shape[1])
    return [end for end in ends if _is_parameter(end)]


class _Conditioner:
    """Goes through the plain formula in order, so that a change never undoes the work on the layers before it."""

    def __init__(
        self,
        net: Network,
        params: dict[str, np.ndarray],
        rows: np.ndarray,
        ops: ArrayOps,
        precision: Precision,
        random: np.random.Generator,
    ) -> None:
        self.params, self.rows, self.ops, self.precision, self.random = params, rows, ops, precision, random
        self.values, self.kinks = before_targets(net), set(kinks(net))
        self.relus = {value.args[0] for value in self.values if value.op == "relu"}
        self.arrays: dict[Value, np.ndarray] = {}
        self.depths: dict[Value, int] = {}
        self.first_uses: dict[Value, int] = {}  # of the parameters, as places in `values`
        self.margins: dict[Value, float] = {}
        self.must_pass: dict[Value, np.ndarray] = {}  # the columns in which LIVE_ROW is to be positive

    def run(self, gain: float) -> None:
        for place, value in enumerate(self.values):
            self._compute([value])
            self.depths[value] = max((self.depths[arg] + 1 for arg in value.args), default=0)
            for arg in filter(_is_parameter, value.args):
                self.first_uses.setdefault(arg, place)
            if value.op == "matmul" and _is_parameter(weight := base(value.args[1])) and self._is_new(weight, value):
                self._rescale(weight, _size(self.arrays[value]), gain)
            if value in self.kinks:
                self._clear(value)

    def _compute(self, values: list[Value]) -> None:
        for value in values:
            if value.op == "input":
                self.arrays[value] = self.params.get(value.detail, self.rows)
            else:
                self.arrays[value] = self.ops.apply(value.op, [self.arrays[a] for a in value.args], step_detail(value))

    def _downstream(self, parameter: Value) -> list[Value]:
        """Returns the parameter, and what has been computed from it so far."""
        return computed_from(self.values[self.first_uses.get(parameter, 0) : len(self.arrays)], [parameter])

    def _is_new(self, weight: Value, matmul: Value) -> bool:
        return all(value is matmul or base(value) is weight for value in self._downstream(weight))

    def _rescale(self, weight: Value, size: float, gain: float) -> None:
        """By a power of two, which keeps the bits of the weight."""
        factor = gain if _FAINT <= size <= _STRONG or not 0 < size < math.inf else gain / 2 ** round(math.log2(size))
        if factor != 1:
            self.params[weight.detail] = self.precision.round(self.params[weight.detail] * factor)
            self._compute(self._downstream(weight))

    def _clear(self, test: Value) -> None:
        of_columns = _of_columns(test)
        if not (choices := of_columns or list(filter(_is_parameter, ancestors(test)))):
            return
        moved, size = max(choices, key=self.first_uses.__getitem__), _size(self.arrays[test])
        needed = _MARGIN * self.precision.roundoff * math.sqrt(self.depths[test])
        self.margins[test] = size * max(needed, min(_LEAST_MARGIN, _MARGIN_OF_ALL_ROWS / len(self.rows)))
        downstream = self._downstream(moved)
        tests = [value for value in downstream if value in self.margins]
        by_column = all(moved in _of_columns(each) and each.shape == test.shape for each in tests)
        ranks = np.argsort(np.argsort(-(live := self.arrays[test][LIVE_ROW])))
        self.must_pass[test] = (ranks < len(ranks) / 4) & (test in self.relus)
        if roles.bias_of(test) == moved.detail:
            lift = self.must_pass[test] * np.maximum(-live, 0)
            self.params[moved.detail] = self.precision.round(self.params[moved.detail] + lift)
            self._compute(downstream)
        start = best = self.params[moved.detail]
        unit = size if start.ndim == 1 else _size(start)

        def shortfall() -> np.ndarray:
            """By how many margins the inputs are too near. An exact 0 is safe, since zeros are not rounded."""
            near = ((self.arrays[each], self.margins[each]) for each in tests)
            sums = [(np.maximum(1 - abs(z) / margin, 0) * (z != 0)).sum(0) for z, margin in near]
            sums += [len(self.rows) * (self.must_pass[each] & (self.arrays[each][LIVE_ROW] <= 0)) for each in tests]
            return np.sum(sums, axis=0) if by_column else np.sum(np.concatenate(sums))

        least = shortfall()
        for step in _STEPS:
            if not (unclear := np.broadcast_to(least > 0, start.shape[-1:])).any():
                break
            drawn = start[..., unclear]
            tried = drawn + step * unit * self.random.standard_normal(drawn.shape, np.float32)
            self.params[moved.detail] = trial = best.copy()
            trial[..., unclear] = self.precision.round(tried / math.hypot(1, step * (start.ndim > 1)))
            self._compute(downstream)
            now = shortfall()
            best, least = np.where(now < least, trial, best), np.fmin(now, least)
        self.params[moved.detail] = best
        self._compute(downstream)
