"""Finds which part of a derivation is wrong, and how it differs from the right one, in float64.

Forward is judged against the plain loss, and backward against autograd of forward itself. So each of the two is blamed
for its own mistakes only.

A pattern is named only if it reproduces every draw to rounding. There are several draws, of other parameters and other
batch sizes, since any one number is a multiple of another.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
from torch import Tensor

from handgrad.bench.check.gradcheck import USUAL_BATCHES
from handgrad.bench.check.gradcheck.blame import culprits
from handgrad.bench.check.gradcheck.coverage import Coverage
from handgrad.bench.check.gradcheck.evaluation import TOLERANCE, Evaluation
from handgrad.bench.check.gradcheck.finding import Finding
from handgrad.model import Layer, Network

_ROUNDING = 1e-9  # relative, in float64
_MOST_RUNS = 3  # a region in more pieces than these is no clue
_UNREACHED = {True: "never-positive", False: "always-positive"}  # by the side
Pair = tuple[Evaluation, Evaluation]  # at one point: against the plain loss, and against forward itself
Draws = np.ndarray  # [draws, rows, columns]


def _multiple(
    got: Draws, model: Draws, right: Draws, batches: Sequence[int], rounding: float
) -> tuple[float, int] | None:
    """The factor and the power of the batch size that make `model` into `got`."""
    for power in (0, -1, 1):
        scaled = model * np.array(batches, float)[:, None, None] ** power
        if not (size := np.vdot(scaled, scaled)):
            return None
        factor = float(np.vdot(scaled, got) / size)
        left = np.linalg.norm(got - factor * scaled)
        if left <= min(rounding * np.linalg.norm(got), max(1e-3, 10 * rounding) * np.linalg.norm(got - right)):
            shortened = (float(f"{factor:.{digits}g}") for digits in range(11 if rounding == _ROUNDING else 2, 18))
            return next(each for each in shortened if abs(each - factor) <= rounding * abs(factor) / 2), power
    return None


def _slices(wrong: np.ndarray) -> str | None:
    """Of the true places: "" for all, and None if they are scattered."""
    if wrong.all():
        return ""
    places = np.flatnonzero(wrong)
    steps = np.diff(places)
    if len(places) > _MOST_RUNS and steps[0] > 1 and (steps == steps[0]).all():
        return f"{places[0]}:{places[-1] + 1}:{steps[0]}"
    runs = np.split(places, 1 + np.flatnonzero(steps > 1))
    return ", ".join(f"{run[0]}:{run[-1] + 1}" for run in runs) if len(runs) <= _MOST_RUNS else None


def _region(got: Draws, right: Draws, rounding: float) -> tuple[tuple[np.ndarray, ...], str, str] | None:
    """Rows and columns within which nearly all is wrong, and outside which something other than zeros is right."""
    noise = rounding * abs(right).max()
    least = noise / 1000 if rounding == _ROUNDING else noise  # float64 rounds far less than it is allowed to
    wrong, is_live = (abs(got - right) > least).any(0), (abs(right) > noise).any(0)
    inside = np.outer(wrong.any(1), wrong.any(0))
    if not wrong.any() or not is_live[~inside].any() or wrong.sum() < 0.9 * (inside & (is_live | wrong)).sum():
        return None
    rows, columns = _slices(wrong.any(1)), _slices(wrong.any(0))
    if rows is None or columns is None:
        return None
    return np.ix_(np.ones(len(got), bool), wrong.any(1), wrong.any(0)), rows, columns


def pattern(
    name: str,
    got: Draws,
    references: Mapping[str, Draws],
    batches: Sequence[int],
    error: float,
    rounding: float = _ROUNDING,
) -> Finding:
    """For a tensor that is off by `error`. `references` has its right value, and those that it may be mistaken for.

    `rounding` is the relative error that a right result may have. A file has no shape, so any matrix may be transposed.
    """
    right = references[name]
    if not np.isfinite(right).all():
        return Finding(name, "undefined")
    if not np.isfinite(got).all():
        return Finding(name, "not-finite")
    size = error if math.isfinite(error) else None
    models = [("multiple", "", right), ("transpose", "", right.swapaxes(1, 2).reshape(right.shape))]
    models += [("swap", other, values) for other, values in references.items() if other != name]
    for kind, other, model in models:
        if model.shape == got.shape and (fit := _multiple(got, model, right, batches, rounding)):
            return Finding(name, kind, size, *fit, other)
    if not (region := _region(got, right, rounding)):
        return Finding(name, "unknown", size)
    places, rows, columns = region
    fit = _multiple(got[places], right[places], right[places], batches, rounding)
    return Finding(name, "multiple" if fit else "unknown", size, *(fit or (1.0, 0)), "", rows, columns)


def diagnose(net: Network) -> tuple[float, list[Finding]]:
    """Returns the largest error that was seen, and what is wrong, which is nothing in a right derivation.

    If a result is wrong, there is one finding for the loss, and then one for each gradient. Otherwise they are FLAWS.
    """
    coverage, errors, flaws = Coverage(net), list[float](), dict[tuple[int | None, str], Finding]()
    for evaluation in coverage.evaluations():
        if evaluation.wrong:
            return max(evaluation.errors.values()), _mistakes(net)
        errors += evaluation.errors.values()
        for value, argument in evaluation.overflows():
            finding = Finding("", "overflow", lines=[value.line or 0], op=value.op, at=float(f"{argument:.3g}"))
            flaws.setdefault((value.line, value.op), finding)
        for value in evaluation.ties():
            flaws.setdefault((value.line, value.op), Finding("", "tie", lines=[value.line or 0], op=value.op))
    if not errors:
        return math.inf, [Finding("loss", "undefined")]
    unreached = {
        (value.line, value.op, side): Finding("", _UNREACHED[side], lines=[value.line or 0], op=value.op)
        for value, side in coverage.unreached()
    }
    return max(errors), [*flaws.values(), *unreached.values()]


def _mistakes(net: Network) -> list[Finding]:
    """The evaluations are drawn again for each pass, because all of them together might not fit in memory."""

    def passes() -> Iterator[Pair]:
        for evaluation in Coverage(net).evaluations():
            yield evaluation, Evaluation(coverage.derivation, coverage.derivation, evaluation.point)

    coverage = Coverage(net)
    worst, wrong, usual = dict.fromkeys(coverage.derivation.outputs, 0.0), dict[str, Evaluation](), list[Pair]()
    for of_forward, of_backward in passes():
        usual += [(of_forward, of_backward)] * (len(usual) < len(USUAL_BATCHES))
        for name in worst:
            evaluation = of_forward if name == "loss" else of_backward
            worst[name] = max(worst[name], error := evaluation.errors.get(name, 0))
            if error > TOLERANCE and not (name in wrong and wrong[name].right[name].any()):  # zeros give no clue
                wrong[name] = evaluation
    blamed = culprits(wrong)
    tests = [branch.value.args[0] for branch in coverage.branches if branch.value.op != "exp"]
    for of_forward, of_backward in passes() if tests else ():
        for culprit in set(blamed.values()):
            culprit.observe(of_forward if culprit.of_loss else of_backward, tests)

    def finding(name: str) -> Finding:
        if name not in wrong:  # if only their slopes differ, it is still forward that is not the plain formula
            return Finding(name, "unknown" if name == "loss" and not wrong else "right", worst[name])
        (variable, ranges), evaluations = blamed[name].ranges(), [pair[name != "loss"] for pair in usual]
        if wrong[name] in evaluations:  # a rare mistake has no pattern
            found = _pattern_of(name, evaluations, worst[name])
        else:
            found = Finding(name, "unknown", worst[name] if math.isfinite(worst[name]) else None)
        return replace(found, lines=blamed[name].lines, variable=variable, ranges=ranges)

    first, *of_gradients = map(finding, worst)
    return [
        replace(first, tensor="out") if isinstance(net, Layer) and not net.is_loss else first,
        *of_gradients,
    ]


def _pattern_of(name: str, evaluations: Sequence[Evaluation], error: float) -> Finding:
    def draws(name: str, results: Iterable[Mapping[str, Tensor]]) -> Draws:
        rows = min(USUAL_BATCHES) if name == "x" else None  # the rows are alike, so any of them will do
        sums = np.stack([np.atleast_2d(each[name].detach().numpy())[:rows] for each in results])
        return sums / np.array(USUAL_BATCHES)[:, None, None]

    names = [name] if name in ("loss", "x") else [other for other in evaluations[0].got if other not in ("loss", "x")]
    right = {other: draws(other, (evaluation.right for evaluation in evaluations)) for other in names}
    return pattern(name, draws(name, (evaluation.got for evaluation in evaluations)), right, USUAL_BATCHES, error)
