"""Finds which forward value each backward value is the gradient of.

A hand-written backward pass does not say so, and its names need not tell. But if g is ∂L/∂v, then moving v by ε δ moves
the loss by ε Σ g ⊙ δ for every δ. That is tried with one random δ, in float64 and at small sizes.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from handgrad.model import ArrayOps, Program, Symbol, Value, dropout, evaluate, step_detail
from handgrad.model.sizes import holds

_ROWS, _WIDTH, _OTHER_SIZES = 5, 256, 16
_STEP, _TOLERANCE = 1e-6, 1e-5
_MOST_VALUES, _MOST_ELEMENTS = 1000, 2**24  # the work grows as the square of the first


def _small_sizes(program: Program, actual: Mapping[str, int]) -> dict[str, int]:
    """Returns a value for each symbol: a small one if the network allows that, or else the actual one."""
    batch, width = program.inputs["x"].shape
    small = {name: _WIDTH if name == getattr(width, "name", "") else _OTHER_SIZES for name in actual}
    small["batch"] = _ROWS
    is_allowed = all(holds(assumption, small) for assumption in batch.table.assumptions)
    symbols = {size for value in program.values for size in value.shape if isinstance(size, Symbol)}
    return small if is_allowed and all(evaluate(size, small) > 1 for size in symbols) else {**actual, "batch": _ROWS}


@np.errstate(all="ignore")
def gradients_of(
    program: Program,
    actual: Mapping[str, int],
    forward: Sequence[Value],
    candidates: Mapping[Value, bool],
    is_of_layer: bool,
) -> dict[Value, list[Value]]:
    """Returns, for each of the `candidates`, the forward values whose gradient it is. Terms of one sum share theirs.

    Each candidate comes with whether it has the factor 1/B. One that lacks it is B times a gradient.
    """
    sized = dict(zip(program.values, program.with_sizes(_small_sizes(program, actual)).values, strict=True))
    found: dict[Value, list[Value]] = {value: [] for value in candidates}
    if len(forward) > _MOST_VALUES or sum(math.prod(value.shape) for value in sized.values()) > _MOST_ELEMENTS:
        return found
    batch = program.inputs["x"].shape[0]
    random, ops = np.random.default_rng(0), ArrayOps(dropout.key_array(0, program.dropout_sites), np.float64)

    def computed(value: Value, arrays: Mapping[Value, Any]) -> Any:
        rows, columns = sized[value].shape
        if value.op == "input":
            variance = 1 if value.shape[0] is batch else 2 / rows  # then gradients do not fade through ReLU layers
            return random.standard_normal((rows, columns)) * math.sqrt(variance)
        if value.op == "one_hot":
            return 1.0 * (np.arange(_ROWS)[:, None] % columns == np.arange(columns))
        if value.op in ("batch", "dloss"):
            return _ROWS if value.op == "batch" else 1 / _ROWS
        return ops.apply(value.op, [arrays[arg] for arg in value.args], step_detail(sized[value]))

    arrays: dict[Value, Any] = {}
    for value in program.values:
        arrays[value] = computed(value, arrays)

    weights = arrays[program.inputs["dout"]] if is_of_layer else 1 / _ROWS

    def loss_with(place: int, change: np.ndarray) -> float:
        moved = {forward[place]: arrays[forward[place]] + change}
        for value in forward[place + 1 :]:
            if any(arg in moved for arg in value.args):
                moved[value] = computed(value, {arg: moved.get(arg, arrays[arg]) for arg in value.args})
        return float(np.sum(moved.get(forward[-1], arrays[forward[-1]]) * weights))

    for place, value in enumerate(forward):
        if value.args and np.ndim(arrays[value]) and (alike := [each for each in found if each.shape == value.shape]):
            direction = random.standard_normal(sized[value].shape)
            slope = (loss_with(place, _STEP * direction) - loss_with(place, -_STEP * direction)) / (2 * _STEP)
            for each in alike:
                claimed = np.sum(arrays[each] * direction) / (1 if candidates[each] else _ROWS)
                if abs(claimed - slope) < _TOLERANCE * abs(slope):
                    found[each].append(value)
    return found
