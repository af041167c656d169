"""What each parameter does in the plain formula. The package's own networks state these things by hand."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from handgrad.model.networks.own.tracing import BATCH, Call


def terms(value: Any) -> Iterator[Any]:
    """What is added, with a plus sign, to make a traced or a recorded value."""
    if value.op in ("+", "-"):
        for arg in value.args[: 2 if value.op == "+" else 1]:
            yield from terms(arg)
    else:
        yield value


def kink_inputs(values: Iterable[Any]) -> list[Any]:
    """Those at whose zeros the slope may jump, in order."""
    tests = (value.args[0] for value in values if value.op in ("relu", "abs", "if_positive"))
    return list(dict.fromkeys(test.args[0] if test.op == "negate" else test for test in tests))


def bias_of(value: Call) -> str | None:
    """A vector that moves each column of `value` by just its own change."""
    rows = [term for term in terms(value) if term.op == "row" and term.shape[1] == value.shape[1]]
    return next((row.args[0].detail for row in rows if rows.count(row) == 1), None)


def kinks(calls: Sequence[Call]) -> tuple[dict[str, Call], list[Call]]:
    """The kinks' inputs that a bias of their own can move, by that bias; and the others."""
    movable: dict[str, Call] = {}
    others = []
    for test in (test for test in kink_inputs(calls) if test.shape[0] == BATCH):
        if (bias := bias_of(test)) and bias not in movable:
            movable[bias] = test
        else:
            others.append(test)
    return movable, others


def _parameters_in(value: Call) -> list[str]:
    """Those that `value` is a rearrangement of."""
    if value.op in ("transpose", "slice", "join", "row"):
        return [name for arg in value.args for name in _parameters_in(arg)]
    return [value.detail] if value.op == "parameter" else []


def _summed_over(value: Call) -> tuple[int, Sequence[Call]]:
    """If `value` is a weighted sum: of how many terms, and its factors."""
    if value.op == "matmul":
        return value.args[0].shape[1], value.args
    if value.op == "row_sum" and value.args[0].op == "*":
        return value.args[0].shape[1], value.args[0].args
    return 0, ()


def fan_ins(calls: Sequence[Call]) -> tuple[dict[str, int], set[str]]:
    """How many inputs each parameter's layer sums, by its first use in one; and which parameters are biases."""
    found: dict[str, int] = {}
    biases = set()
    for call in calls:
        depth, factors = _summed_over(call)
        if call.op == "+":
            depth, factors = sum(_summed_over(term)[0] for term in terms(call)), call.args
        for name in (name for factor in factors for name in _parameters_in(factor) if name not in found):
            found[name] = depth or 1
            biases |= {name} if call.op == "+" else set()
    return found, biases
