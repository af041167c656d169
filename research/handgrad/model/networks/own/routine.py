"""A method's calls as plain data, to be replayed on a back end's ops or on a plain formula's functions.

A run's folder stores `predict` this way, so the ops' names and details are a stored format.
"""

import operator
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from handgrad.model.networks.own.tracing import Call
from handgrad.model.networks.plain import Plain
from handgrad.model.ops import OPERATORS

_LEAVES = ("parameter", "saved", "input", "labels", "dloss", "batch")
_METHODS = (
    *("exp", "log", "abs", "sigmoid", "tanh", "relu", "if_positive", "matmul", "row_sum", "row_max", "column_sum"),
    *("mean_squares", "mean_sum", "cross_entropy"),
)


class Step(NamedTuple):
    op: str
    args: tuple[int, ...]  # earlier steps
    detail: Any = None


@dataclass(frozen=True)
class Routine:
    steps: tuple[Step, ...]
    results: tuple[int, ...]
    names: tuple[str, ...] = field(default=(), repr=False)  # the user's for each step, or ""
    _spent: tuple[tuple[int, ...], ...] = field(init=False, repr=False)  # the values that each step is the last to use

    def __post_init__(self) -> None:
        last = {arg: index for index, step in enumerate(self.steps) for arg in step.args if arg not in self.results}
        spent = tuple(tuple({arg for arg in step.args if last.get(arg) == k}) for k, step in enumerate(self.steps))
        object.__setattr__(self, "_spent", spent)

    def run(self, f: Any, p: Mapping[str, Any], given: Mapping[str, Any]) -> list[Any]:
        """`f` is Ops or Plain. `given` holds the leaves other than the parameters, by name."""
        values: list[Any] = []
        for index, (op, args, detail) in enumerate(self.steps):
            if op in _LEAVES:
                values.append(p[detail] if op == "parameter" else given[detail])
            else:
                values.append(_computed(f, op, [values[arg] for arg in args], detail))
                if self.names and self.names[index]:
                    f.suggest_name(values[-1], self.names[index])
            for arg in self._spent[index]:
                values[arg] = None
        return [values[result] for result in self.results]


def _computed(f: Any, op: str, args: list[Any], detail: Any) -> Any:
    if op in OPERATORS:
        return OPERATORS[op](*args)
    if op in _METHODS:
        return getattr(f, op)(*args)
    if op == "number":
        return detail
    if op == "one_hot":
        return f.if_equal(f.column_index(detail), args[0], 1, 0)
    if not isinstance(f, Plain):
        return _on_ops(f, op, args, detail)
    if op == "row":
        return args[0][None, :]
    if op == "linear":
        return f.linear(*args)
    if op == "join":
        return f.join(*args) if detail else f.join(*[piece.T for piece in args]).T
    # PyTorch has no negative steps
    a = args[0][_slice(_rising(detail[0])), _slice(_rising(detail[1]))]
    a = f.reverse_rows(a) if detail[0] and detail[0][2] < 0 else a
    return f.reverse_rows(a.T).T if detail[1] and detail[1][2] < 0 else a


def _on_ops(ops: Any, op: str, args: list[Any], detail: Any) -> Any:
    if op == "row":
        return args[0]
    if op == "linear":
        return ops.matmul(args[0], args[1]) + args[2]
    return ops.join(*args, axis=detail) if op == "join" else args[0][_slice(detail[0]), _slice(detail[1])]


def _rising(span: Any) -> Any:
    """A span is (first, length, step), or None for all."""
    return (span[0] + (span[1] - 1) * span[2], span[1], -span[2]) if span and span[2] < 0 else span


def _slice(span: Any) -> slice:
    if span is None:
        return slice(None)
    first, length, step = span
    stop = first + (length - 1) * step + (1 if step > 0 else -1)
    return slice(first, None if stop < 0 else stop, None if step == 1 else step)


def needed(calls: Iterable[Call], results: Iterable[Call], stop_at: Iterable[Call] = ()) -> list[Call]:
    """Those of `calls` that the results are made of, in order."""
    wanted, leaves, ordered = set(results), set(stop_at), list(calls)
    for call in reversed(ordered):
        if call in wanted and call not in leaves:
            wanted.update(call.args)
    return [call for call in ordered if call in wanted]


def routine_of(calls: Iterable[Call], results: list[Call], saved: Mapping[Call, str] | None = None) -> Routine:
    """It takes the values in `saved` by those keys. A matmul and its bias become one step, as in a framework."""
    saved = saved or {}
    kept = needed(calls, results, saved)
    uses = Counter([*results, *(arg for call in kept for arg in call.args)])
    layers = {call: layer for call in kept if (layer := _layer(call)) and uses[layer[0]] == 1}
    args = {call: () if call in saved else call.args for call in kept}
    args |= {call: (*matmul.args, row.args[0]) for call, (matmul, row) in layers.items()}
    used = {*results, *(arg for of_call in args.values() for arg in of_call)}
    places = {call: index for index, call in enumerate(call for call in kept if call in used)}
    steps = (
        Step("saved", (), saved[call])
        if call in saved
        else Step("linear" if call in layers else call.op, tuple(places[arg] for arg in args[call]), call.detail)
        for call in places
    )
    names = tuple(call.name if len(call.shape) == 2 else "" for call in places)
    return Routine(tuple(steps), tuple(places[call] for call in results), names)


def _layer(call: Call) -> tuple[Call, Call] | None:
    if call.op == "+":
        for matmul, row in (call.args, call.args[::-1]):
            if (matmul.op, row.op) == ("matmul", "row") and matmul.shape[1] == row.shape[1]:
                return matmul, row
    return None


def parse_routine(rows: Any) -> Routine:
    """Of stored steps, whose last is the result. Raises ValueError or TypeError for what `predict` cannot hold."""
    steps = []
    for index, (op, args, detail) in enumerate(rows):
        op = "matmul" if op == "product" else op
        if op not in (*OPERATORS, *_METHODS, "parameter", "input", "number", "row", "linear", "join", "slice"):
            raise ValueError(f"step {index} has an unknown operation")
        if not all(type(arg) is int and 0 <= arg < index for arg in args):
            raise ValueError(f"step {index} takes what no earlier step has made")
        if op == "slice":
            detail = tuple(span and tuple(map(operator.index, span)) for span in detail)
        steps.append(Step(op, tuple(args), float(detail) if op == "number" else detail))
    return Routine(tuple(steps), (len(steps) - 1,))
