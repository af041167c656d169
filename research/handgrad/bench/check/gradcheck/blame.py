"""Finds the lines, and the range of a variable, where a derivation parts from autograd.

Most values of a backward pass are the adjoint of some forward value, and most values of a forward pass occur in the
plain formula. Such a match clears all that led to it. Among the rest, the culprit is the first value that can be
replaced by one of those true ones so that the result comes out right.
"""

import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from handgrad.bench.check.gradcheck.evaluation import TOLERANCE, Evaluation, norm
from handgrad.bench.check.gradcheck.tape import Tape, is_finite
from handgrad.model import ARITHMETIC, Value, needed, walk

Range = tuple[float | None, float | None]  # None stands for no limit
Truth = tuple[Value, bool]  # a value of the formula, and whether it is transposed
_MOST_RANGES, _EDGE_SHARE = 2, 1e-3


@dataclass(eq=False)
class Culprit:
    value: Value
    lines: list[int]
    truth: Truth | None = None
    of_loss: bool = False  # then `truth` is the value itself, and otherwise its adjoint
    _samples: dict[Value, list[Tensor]] = field(default_factory=dict)  # rows of (a variable, whether it was wrong)

    def observe(self, evaluation: Evaluation, tests: Iterable[Value]) -> None:
        """Notes where the value is right and wrong, against each named variable that one of the `tests` is made of."""
        if not (self.truth and evaluation.is_defined and len(evaluation.errors) == len(evaluation.got)):
            return
        got, right = evaluation.derived.tensors[self.value].detach(), _true(evaluation, self.truth, self.of_loss)
        gap, size = (got - right).abs(), torch.maximum(got.abs(), right.abs())
        is_clear, is_used = size > 1e-6 * size.nan_to_num().max(), evaluation.derived.selected[self.value]
        is_wrong = is_clear & is_used & (gap > 100 * TOLERANCE * size)
        is_right = is_clear & (~is_used | (gap < TOLERANCE * size))
        tensors, known = evaluation.plain.tensors | evaluation.derived.tensors, is_wrong | is_right
        for variable in walk(tests, lambda value: value.op not in ARITHMETIC):
            rows, columns = variable.shape
            if variable.name and variable in tensors and rows == self.value.shape[0] and columns in (1, got.shape[1]):
                pairs = torch.stack([tensors[variable].detach().expand_as(got)[known], is_wrong[known]], 1)
                self._samples.setdefault(variable, []).append(pairs)

    def ranges(self) -> tuple[str, list[Range]]:
        """Returns the variable that best separates wrong from right, and its ranges in which the value was wrong."""
        found = [(variable.name, _ranges(torch.cat(pairs).tolist())) for variable, pairs in self._samples.items()]
        telling = [each for each in found if 0 < len(each[1]) <= _MOST_RANGES and each[1] != [(None, None)]]
        return min(telling, key=lambda each: len(each[1]), default=("", []))


def _ranges(samples: list[list[float]]) -> list[Range]:
    if {at for at, is_wrong in samples if is_wrong} & {at for at, is_wrong in samples if not is_wrong}:
        return []
    runs = [list(run) for _, run in itertools.groupby(sorted(samples), lambda sample: sample[1])]
    edges = [None, *(_edge(left[-1], right[0]) for left, right in itertools.pairwise(runs)), None]
    return [ends for ends, run in zip(itertools.pairwise(edges), runs, strict=False) if run[0][1]]


def _edge(left: list[float], right: list[float]) -> float:
    """Returns a round number between two samples. If they are far apart, it is near the one that was right."""
    (low, is_low_wrong), (high, _) = left, right
    reach = _EDGE_SHARE * max(abs(low), abs(high), 0.01)
    low, high = (max(low, high - reach), high) if is_low_wrong else (low, min(high, low + reach))
    middles = (float(f"{(low + high) / 2:.{digits}g}") for digits in range(1, 18))
    return next((number for number in (0.0, *middles) if low <= number <= high), low)


def _true(evaluation: Evaluation, truth: Truth, of_loss: bool) -> Tensor:
    tensor = (evaluation.plain.tensors if of_loss else evaluation.plain.adjoints)[truth[0]].detach()
    return tensor.T if truth[1] else tensor


def _agree(got: Tensor, right: Tensor) -> bool:
    return got.shape == right.shape and norm(got - right) <= TOLERANCE * norm(right)


def culprits(wrong: Mapping[str, Evaluation]) -> dict[str, Culprit]:
    """Takes an evaluation in which each output is wrong. A mistake that explains one output is not sought again."""
    found: dict[str, Culprit] = {}
    results = {name: evaluation.derived.program.outputs[name] for name, evaluation in wrong.items()}
    sources = {name: walk([result], lambda _: False) for name, result in results.items()}
    for name in sorted(wrong, key=lambda name: len(sources[name])):
        known = (
            culprit
            for culprit in found.values()
            if culprit.value in sources[name] and culprit.of_loss == (name == "loss")
        )
        found[name] = next(known, None) or _culprit(wrong[name], name, _suspects(wrong[name], name, results[name]))
    return found


def _truths(evaluation: Evaluation, name: str, shape: torch.Size) -> dict[Truth, Tensor]:
    """The adjoint of y is left out: it is that of the outputs with the wrong sign."""
    values = (value for value in evaluation.plain.adjoints if name == "loss" or value.detail != "y")
    matrices = [value for value in values if evaluation.plain.tensors[value].dim()]
    tensors = {truth: _true(evaluation, truth, name == "loss") for truth in itertools.product(matrices, (False, True))}
    return {truth: tensor for truth, tensor in tensors.items() if tensor.shape == shape and tensor.any()}


def _suspects(evaluation: Evaluation, name: str, result: Value) -> list[Value]:
    """Returns the values that lead to `result`, back to those that are cleared, in order."""
    program, tensors = evaluation.derived.program, evaluation.derived.tensors
    cleared = set() if name == "loss" else set(needed(program.values, [program.outputs["loss"]]))
    suspects, wanted = [], {result}
    for value in (value for value in reversed(program.values) if value in wanted):
        is_computed = value not in cleared and value.args and tensors[value].dim()
        truths = _truths(evaluation, name, tensors[value].shape).values() if is_computed else ()
        if is_computed and (value is result or not any(_agree(tensors[value], truth) for truth in truths)):
            suspects.append(value)
            wanted.update(value.args)
    return suspects[::-1]


def _culprit(evaluation: Evaluation, name: str, suspects: list[Value]) -> Culprit:
    tape = evaluation.derived
    if not is_finite(evaluation.got[name]):
        return Culprit(value := tape.first_not_finite(name), _lines([value]))
    # A cleared value may be the adjoint of the wrong thing, as dz is if it lacks its slope.
    cleared = [arg for value in suspects for arg in value.args if arg not in suspects and arg in tape.program.backward]
    by_row = [value for value in suspects if tape.program.inputs["x"].shape[0] in value.shape]
    wanted = {name, *(evaluation.errors.keys() - evaluation.wrong)}
    for value in dict.fromkeys([*by_row, *cleared, *suspects]):
        for truth, tensor in _truths(evaluation, name, tape.tensors[value].shape).items():
            with torch.no_grad():
                repaired = Tape(tape.program, tape.point, replaced={value: tensor}).outputs
            if all(_agree(repaired[output], evaluation.right[output]) for output in wanted):
                users = [user for user in tape.program.values if value in user.args]
                could_be_misused = value in cleared and len(users) == 1
                lines = _lines(_suspects(evaluation, name, value) + users * could_be_misused)
                return Culprit(value, lines, truth, name == "loss")
    return Culprit(result := tape.program.outputs[name], _lines([result, *suspects]))


def _lines(values: Iterable[Value]) -> list[int]:
    return sorted({value.line for value in values if value.line})
