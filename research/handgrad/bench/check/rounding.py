"""Runs of a step that round where a back end rounds.

No run can round just as a back end does, since the order of its sums is unknown. So each run shifts the grid of
representable numbers by a random amount, anew for each value of the program. That gives errors of the true size, and
equal elements still get equal errors, which do not average out over a batch.
"""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from handgrad.backends.numpy import NumpyOps
from handgrad.bench.check.cases import Case
from handgrad.bench.check.programs import rebuilt, run_step
from handgrad.compiler.gpu.store import rounded_saved
from handgrad.compiler.lowering import step_for_any_batch
from handgrad.model import ARITHMETIC, DTYPES, FUNCTIONS, MATMULS, SUMS, Layer, Network, Precision, Program, Value, base

Tensors = dict[str, np.ndarray]  # "loss", and each parameter's gradient
Run = Callable[[Case, int | None], Tensors]  # of some rows and the number of the run; with None, nothing is rounded

# Each error is enlarged this much, so that the worst of a few runs is worse than a back end, and an input that is
# merely near a kink crosses it in some run.
_AMPLIFICATION = 2.0
_REPEATED = 4  # the errors in fp32 and fp64 are this much larger, since each sum and each function rounds many times
_EXPONENTS = {4: (np.uint32, 0xFF << 23), 8: (np.uint64, 0x7FF << 52)}  # the word of a float, and its exponent's bits
_SELECTIONS = {
    "negate",
    "if_positive",
    "row_max",
    *(name for name, row in FUNCTIONS.items() if row.is_piecewise_linear),
}


class Rounder:
    """Gives an array the errors of one rounding. What the precision holds exactly is left as it is."""

    def __init__(self, precision: Precision, seed: int) -> None:
        self.precision, self._random = precision, np.random.default_rng(seed)
        limits = np.finfo(DTYPES["fp32" if precision.name == "bf16" else precision.operand])  # those have one range
        self._least, self._most = float(limits.smallest_normal), float(limits.max) / _AMPLIFICATION
        self._epsilon = 2 * precision.roundoff * (1 if precision.is_narrow else _REPEATED)

    def __call__(self, array: np.ndarray) -> np.ndarray:
        words, mask = _EXPONENTS[array.itemsize]
        spacing = np.maximum((array.view(words) & mask).view(array.dtype), self._least) * self._epsilon
        steps = array / spacing
        fraction, halves = steps - np.trunc(steps), steps / 2
        # The shift changes its sign from step to step. Or all ties would go one way, where they really go to even.
        shifted = fraction + np.sign(halves - np.floor(halves) - 0.5) * self._random.uniform(-0.5, 0.5)
        error = np.rint(shifted) - shifted
        if self.precision.name == "tf32":  # tensor cores drop the last bits, which is half a step towards 0 on average
            error -= np.copysign(0.5, steps)
        size = abs(steps)  # no error is larger, since 0 is always there to round to
        error = np.maximum(np.minimum(error, size), -size) * (fraction != 0)
        return np.where(abs(array) > self._most, np.inf, array + _AMPLIFICATION * error * spacing)


@functools.lru_cache(16)
def derivation_run(net: Network, precision: Precision) -> Run:
    """`jax` rounds only as a matmul reads. The kernels also read back what they have stored. The runs take turns."""
    dtype = np.float32 if precision.is_narrow else np.float64
    programs = [_with_rounding(net, precision, stores) for stores in (True, False)]

    def run(case: Case, number: int | None) -> Tensors:
        rounder = None if number is None else Rounder(precision, number)
        return run_step(net, programs[(number or 0) % 2], case, functools.partial(_RoundingOps, rounder), dtype)

    return run


class _RoundingOps(NumpyOps):
    def __init__(self, rounder: Rounder | None, keys: Any, dtype: Any) -> None:
        super().__init__(keys, dtype)
        self._rounder = rounder

    def rounded(self, array: np.ndarray, *terms: Any) -> np.ndarray:
        """A sum that equals one of its `terms` is exact."""
        result = self._rounder(array) if self._rounder and isinstance(array, np.ndarray) else array
        for term in terms:
            result = np.where(array == term, array, result)
        return result


def _with_rounding(net: Network, precision: Precision, stores: bool) -> Program:
    """Returns the step with a primitive "rounded" wherever a value loses bits."""
    program = step_for_any_batch(net, precision.operand == "fp16", as_written=not (stores or precision.is_narrow))
    stored = set[Value]()
    if not precision.is_narrow:
        stored = {value for value in program.values if value.op in (ARITHMETIC | MATMULS | SUMS) - _SELECTIONS}
    elif stores and precision.operand != precision.sums:
        stored = {base(arg) for value in program.values if value.op in MATMULS for arg in value.args}
        stored |= rounded_saved(program)
        stored -= program.tied
    if isinstance(net, Layer) and precision.operand != precision.sums:  # its results have the types of its inputs
        stored |= {_before_scaling(value) for name, value in program.outputs.items() if name != "loss"}
    new: dict[Value, Value] = {}

    @functools.cache
    def rounded(value: Value) -> Value:
        source, terms = base(value), value.args if value.op in ("+", "-") and not precision.is_narrow else ()
        is_exact = source.op == "rounded" or _is_operand(source)
        return value if is_exact else Value("rounded", (value, *terms), value.shape)

    for value in program.values:
        args = tuple(new[arg] for arg in value.args)
        made = replace(value, args=tuple(map(rounded, args)) if value.op == "matmul" else args)
        new[value] = rounded(made) if value in stored else made
    return rebuilt(program, new)


def _before_scaling(result: Value) -> Value:
    """The division by B happens where the result is read, so it cannot make fp16 underflow."""
    return result.args[0] if result.op == "*" and result.args[1].op == "number" else result


def _is_operand(value: Value) -> bool:
    """x and the parameters are given in the precision."""
    return value.op == "input" and value.detail != "y"
