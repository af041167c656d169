"""Loss scaling for fp16, with a run-time scale for each matrix that the step computes and then rounds to fp16.

Such a matrix v is held as s v, and what is made of it is divided by s in fp32. The step also sums (s v)² where it
computes v, which needs no launch of its own and no pass over memory. If a sum shows that fp16 could not hold s v, the
loss becomes NaN. The step returns the scales that would have fitted, so that its caller can try again with those.
In the first try every scale is the constant 1. So the usual step is that of `step_program`, and those sums.
"""

import functools
import math
from dataclasses import replace
from typing import Any

from handgrad.compiler.lowering import step_for_any_batch
from handgrad.model import MATMULS, MOVES, VIEWS, Cut, Network, Program, Rewriter, Value, base, needed

# No parameter's name can have a tab.
SCALES = "\tscales"  # an input, and an output with the next try's. Its last entry is a copy of the checked loss
CHECKED_LOSS = "\tchecked loss"  # the loss, or NaN if the scales did not fit

_LARGEST = 65504.0
_LEAST_RMS = 2.0**-16  # small values are rounded to multiples of 2⁻²⁴, which here costs about 1e-3 of the norm
_AIMED_RMS = 2.0**-5  # of the next try. A matrix that borrows this factor may be 5e-4 to 5e5 times as large
# The square of a value that overflows counts this many times, so that one sum shows both the overflow and its size.
_OVERFLOW_WEIGHT = 2.0**40
_OVERFLOWED = _OVERFLOW_WEIGHT * _LARGEST**2 / 2  # a larger sum has such a square in it
_LEAST_SUM, _LARGEST_SUM = 1e-37, 3e38  # fp32's own range
_GROWING = frozenset({*"+-*/", "exp"})  # these can overflow fp16 though their arguments fit


@functools.lru_cache(256)
def scaled_step(net: Network, batch: int, is_first: bool, checks: bool = True, wide: float = math.inf) -> Program:
    """Returns one try of the step in fp16. A later try has the input SCALES.

    With `checks`, it has the outputs CHECKED_LOSS and SCALES. The back end may hold a saved value in fp16 if that
    has `wide` columns or more.
    """
    step = _Constants(step_for_any_batch(net, True)).run()
    return _Scaler(step, is_first, wide).scaled(checks).with_sizes({"batch": batch})


def _pieces(value: Value) -> list[Value]:
    """Returns the computed values or inputs that `value` is a view or a join of."""
    value = base(value)
    return [piece for arg in value.args for piece in _pieces(arg)] if value.op == "join" else [value]


def _operands(value: Value) -> tuple[Value, ...]:
    """Returns the arguments that it takes in fp16."""
    return value.args[: 1 if value.op == "group_outer" else 2] if value.op in MATMULS else ()


class _Arithmetic(Rewriter):
    def _add(self, op: str, *operands: Any) -> Value:
        args = tuple(a if isinstance(a, Value) else self.graph.add("number", (), a) for a in operands)
        if op in ("*", "/") and (args[1].op, args[1].detail) == ("number", 1):
            return args[0]
        return self.graph.add(op, args)

    def _times(self, value: Value, factor: Value) -> Value:
        """Multiplies under transposes and joins, since the product of one of those would need it stored first."""
        if value.op in ("transpose", "join"):
            return self.graph.add(value.op, tuple(self._times(arg, factor) for arg in value.args), value.detail)
        product = self._add("*", value, factor)
        product.name = product.name or (value.name and f"scaled_{value.name}")
        return product


class _Constants(_Arithmetic):
    """Moves constant factors to where they cost nothing. `dloss * x.T @ dz` would round a copy of x, and check it."""

    def rule(self, value: Value, args: tuple[Value, ...]) -> Value:
        if value.op == "*" and args[0].op == "join" and args[1].op == "number":
            return self._times(*args)
        if value.op == "matmul" and args[0].op == "*":
            for factor, rest in (args[0].args, args[0].args[::-1]):
                if factor.op == "number" and base(rest).op == "input":
                    return self._add("*", self._add("matmul", rest, args[1]), factor)
        return super().rule(value, args)


class _Scaler(_Arithmetic):
    def __init__(self, program: Program, is_first: bool, wide: float) -> None:
        super().__init__(program)
        old = self.old
        self._for_loss, self._backward = set(needed(old.values, [old.outputs["loss"]])), set(old.backward)
        self._derived: set[Value] = set()  # from a matmul or from y
        for value in old.values:
            if value.op in MATMULS or value is old.inputs.get("y") or self._derived.intersection(value.args):
                self._derived.add(value)
        rounded = (value for value in old.saved if isinstance(value.shape[1], int) and value.shape[1] >= wide)
        self._saved = {
            value for value in set(rounded) - old.tied if value.args and value.op != "join" and self._needs_scale(value)
        }
        operands = {base(operand) for value in old.values for operand in _operands(value)}
        sources = [value for value in old.values if value in operands | self._saved and self._needs_scale(value)]
        self._inputs = {} if is_first else {SCALES: self.graph.add("input", (), SCALES, (1, len(sources) + 1))}
        self._scales = {source: self._scale_at(place) for place, source in enumerate(sources)}
        self._unfinished: dict[Value, tuple[Value, Value]] = {}  # a matmul's result or a view of one, and its 1 / s

    def _scale_at(self, place: int) -> Value:
        if not self._inputs:
            return self.graph.add("number", (), 1)
        return self.graph.add("slice", (self._inputs[SCALES],), (None, Cut(place, 1)))

    def _needs_scale(self, value: Value) -> bool:
        """A sigmoid has the scale 1, and what forward makes of x or of the parameters alone has theirs."""

        def is_settled(piece: Value) -> bool:
            is_plain = piece in self._for_loss or not piece.args or piece.op in MOVES
            return piece.op == "sigmoid" or (is_plain and piece not in self._derived)

        return not all(map(is_settled, _pieces(value)))

    def rule(self, value: Value, args: tuple[Value, ...]) -> Value:
        if value.op in MATMULS:
            made = self._matmul(value, args)
        elif value.op in VIEWS | MOVES and value.args[0] in self._unfinished:
            source, inverse = self._unfinished[value.args[0]]
            made = self._finished(value, super().rule(value, (source,)), inverse)
        elif value in self._backward and value.op not in VIEWS:
            is_test = value.op == "if_positive" and base(value.args[0]) in self._saved  # s v has the sign of v
            first = [self._held(value.args[0])] if is_test else []
            made = super().rule(value, (*first, *map(self._restored, value.args[is_test:])))
        else:
            made = super().rule(value, args)
        if value in self._scales:  # here, since the planner fuses only with what is ready
            made.name = made.name or value.name
            self._times(made, self._scales[value])
        return made

    def stands_for(self, saved: Value) -> list[Value]:
        return [self._held(saved) if saved in self._saved else self.new[saved]]

    def _held(self, value: Value) -> Value:
        """Returns s v, for a matrix that has a scale or for a view of one."""
        if value.op in VIEWS:
            return self.graph.add(value.op, (self._held(value.args[0]),), value.detail)
        return self._times(self.new[value], self._scales[value])

    def _inverse(self, value: Value) -> Value:
        return self._add("/", 1, self._scales[base(value)])

    def _restored(self, value: Value) -> Value:
        """Returns it as backward is to read it, so that only s v is saved."""
        is_held = base(value) in self._saved
        return self._add("*", self._held(value), self._inverse(value)) if is_held else self.new[value]

    def _matmul(self, value: Value, args: tuple[Value, ...]) -> Value:
        scaled = [operand for operand in _operands(value) if base(operand) in self._scales]
        operands = (self._held(old) if old in scaled else new for old, new in zip(value.args, args, strict=True))
        result = super().rule(value, tuple(operands))
        unchecked = (base(operand) for operand in _operands(value) if operand not in scaled)
        if value in self._for_loss and any(operand.op in _GROWING for operand in unchecked):
            result = self._add("+", result, self._add("*", 0, result))  # ∞ becomes NaN, which no activation hides
        if not scaled:
            return result
        inverse = functools.reduce(functools.partial(self._add, "*"), map(self._inverse, scaled))
        return self._finished(value, result, inverse)

    def _finished(self, value: Value, scaled: Value, inverse: Value) -> Value:
        """A view is taken before the division, since a view of the quotient would need that stored first."""
        self._unfinished[value] = scaled, inverse
        return self._add("*", scaled, inverse)

    # The check, and the next scales

    def scaled(self, checks: bool) -> Program:
        step = self.run()
        outputs = step.outputs | (self._verdict(step.outputs["loss"]) if checks else {})
        inputs = step.inputs | self._inputs
        values, dtypes = tuple(self.graph.values), {**step.dtypes, SCALES: "fp32"}
        return replace(step, values=values, inputs=inputs, outputs=outputs, dtypes=dtypes).pruned()

    def _verdict(self, loss: Value) -> dict[str, Value]:
        add, sums = self._add, {source: self._squares(source) for source in self._scales}
        for source, total in sums.items():
            least = _LEAST_RMS**2 * source.shape[0] * source.shape[1]
            if_small = add("if_positive", add("-", total, _LEAST_SUM), math.nan, loss)  # zeros are held exactly
            if_finite = add("if_positive", add("-", total, least), loss, if_small)
            loss = add("if_positive", add("-", _OVERFLOWED, total), if_finite, math.nan)
        scales = [add("*", self._factor(source, sums), self._scales[source]) for source in sums]
        return {CHECKED_LOSS: loss, SCALES: self.graph.add("join", (*scales, loss), 1) if scales else loss}

    def _squares(self, source: Value) -> Value:
        detail = _LARGEST**2, _OVERFLOW_WEIGHT
        totals = (self.graph.add("square_sum", (piece,), detail) for piece in _pieces(self._held(source)))
        return functools.reduce(functools.partial(self._add, "+"), totals)

    def _factor(self, source: Value, sums: dict[Value, Value]) -> Value:
        """Returns what its scale is to be multiplied by.

        After a matrix that overflowed or was flushed to zero, the sums are NaN or zero. Such a matrix takes the factor
        of one of the two before it, or else that of the first of its pass.
        """
        of_pass = [other for other in sums if (other in self._for_loss) == (source in self._for_loss)]
        add, end = self._add, of_pass.index(source) + 1
        factor = add("if_positive", add("-", sums[of_pass[0]], _LARGEST_SUM), 1 / _OVERFLOW_WEIGHT, 1)
        for other in dict.fromkeys([of_pass[0], *of_pass[:end][-3:]]):
            total, norm = sums[other], add("sqrt", _AIMED_RMS**2 * other.shape[0] * other.shape[1])
            aim = add("if_positive", add("-", total, _OVERFLOWED), add("*", _OVERFLOW_WEIGHT**0.5, norm), norm)
            if_finite = add("if_positive", add("-", total, _LEAST_SUM), add("*", aim, add("rsqrt", total)), factor)
            factor = add("if_positive", add("-", _LARGEST_SUM, total), if_finite, factor)
        return factor
