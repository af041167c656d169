"""What each parameter does in the plain formula, as far as drawing weights and checking need to know."""

from collections.abc import Iterable, Iterator
from typing import Any

from handgrad.model.ir import Program, Value
from handgrad.model.primitives import FUNCTIONS

_KINKS = {"if_positive", *(name for name, row in FUNCTIONS.items() if row.is_piecewise_linear)}


def terms(value: Value) -> Iterator[Value]:
    """Yields what is added, with a plus sign, to make `value`."""
    waiting = [value]
    while waiting:
        if (term := waiting.pop()).op in ("+", "-"):
            waiting += term.args[::-1] if term.op == "+" else term.args[:1]
        else:
            yield term


def kink_inputs(values: Iterable[Value]) -> list[Value]:
    """Returns the values at whose zeros the slope may jump, in order."""
    tests = (value.args[0] for value in values if value.op in _KINKS)
    return list(dict.fromkeys(test.args[0] if test.op == "negate" else test for test in tests))


def bias_of(value: Value) -> str | None:
    """Returns the name of a vector that moves each column of `value` by just its own change."""
    rows = [term for term in terms(value) if term.op == "row" and term.shape[1] == value.shape[1]]
    return next((row.args[0].detail for row in rows if rows.count(row) == 1), None)


def kinks(formula: Program) -> tuple[dict[str, Value], list[Value]]:
    """Returns the kinks' inputs that a bias of their own can move, by that bias, and then the others."""
    movable: dict[str, Value] = {}
    others = []
    for test in (test for test in kink_inputs(formula.values) if test.shape[0] is formula.inputs["x"].shape[0]):
        if (bias := bias_of(test)) and bias not in movable:
            movable[bias] = test
        else:
            others.append(test)
    return movable, others


def _parameters_in(value: Value) -> list[str]:
    """Returns the parameters that `value` is a rearrangement of."""
    if value.op in ("transpose", "slice", "join", "row", "reshape", "shift", "roll"):
        return [name for arg in value.args for name in _parameters_in(arg)]
    return [value.detail] if value.op == "input" and value.detail != "x" else []


def _summed_over(value: Value) -> tuple[Any, tuple[Value, ...]]:
    """If `value` is a weighted sum, returns the number of its terms, and its factors."""
    if value.op in ("matmul", "group_dot"):
        return value.args[value.op == "group_dot"].shape[1], value.args
    if value.op == "row_sum" and value.args[0].op == "*":
        return value.args[0].shape[1], value.args[0].args
    return 0, ()


def fan_ins(formula: Program) -> tuple[dict[str, Any], set[str]]:
    """Returns how many inputs each parameter's first layer sums, and which parameters are biases."""
    found: dict[str, Any] = {}
    biases = set()
    for value in formula.values:
        summed, factors = _summed_over(value)
        if value.op == "+":
            summed, factors = sum(_summed_over(term)[0] for term in terms(value)), value.args
        for name in (name for factor in factors for name in _parameters_in(factor) if name not in found):
            found[name] = summed or 1
            biases |= {name} if value.op == "+" else set()
    return found, biases
