"""What rounding may cost in each tensor: the largest error of some runs that round as a back end does.

A large batch is judged by a sample of its rows. The part of the error that two halves of the sample share stays in the
whole batch. The rest is chance, and shrinks as the root of the number of rows.
"""

import math
from collections.abc import Iterator

import numpy as np

from handgrad.bench.check.agreement import Reference, norm
from handgrad.bench.check.cases import Case
from handgrad.bench.check.rounding import Run, Tensors

_SAMPLE_ROWS, _SAMPLE_SHARE = 320, 64  # a run takes that many rows, or that part of the batch if it is more


def sample_rows(batch: int) -> int:
    return min(batch, max(_SAMPLE_ROWS, batch // _SAMPLE_SHARE))


@np.errstate(all="ignore")
def rounding_costs(run: Run, runs: int, case: Case, reference: Reference, least_rows: int = 0) -> dict[str, float]:
    """In the measure of `Reference.errors`. A cost is infinite if a run overflows."""
    batch, tile = len(case.x), case.tile
    rest = max(range(tile.start), range(tile.stop, batch), key=len)[: max(least_rows, sample_rows(batch))]
    distances = dict.fromkeys(reference.values, 0.0)
    for rows, count in ((tile, len(tile)), (rest, batch - len(tile))):
        if len(rows) < count:
            found = _sampled(run, runs, case, rows, count, reference)
        else:
            found = _whole(run, runs, case.part(rows)) if count else {}
        for name, distance in found.items():
            distances[name] += distance * count / batch
    return {name: _share(distance, reference.scales[name]) for name, distance in distances.items()}


def _share(part: float, whole: float) -> float:
    return 0.0 if part == 0 else part / whole if whole > 0 and math.isfinite(part / whole) else math.inf


def _errors(run: Run, runs: int, case: Case, exact: Tensors) -> Iterator[Tensors]:
    """Where a result is not finite even with no rounding, rounding is not to blame."""
    for number in range(runs):
        yield {
            name: np.where(np.isfinite(exact[name]), got - exact[name], 0) for name, got in run(case, number).items()
        }


def _whole(run: Run, runs: int, case: Case) -> dict[str, float]:
    errors = _errors(run, runs, case, run(case, None))
    norms = [{name: norm(error) for name, error in each.items()} for each in errors]
    return {name: float(np.max([each[name] for each in norms])) for name in norms[0]}


def _joint_norm(first: np.ndarray, second: np.ndarray, is_by_row: bool) -> float:
    """Of the result for two halves of some rows together, given the result for each."""
    return (math.hypot(norm(first), norm(second)) if is_by_row else norm(first + second)) / 2


def _sampled(run: Run, runs: int, case: Case, rows: range, count: int, reference: Reference) -> dict[str, float]:
    """The distances for a mean over `count` rows like these."""
    halves = [case.part(half) for half in (rows[: len(rows) // 2], rows[len(rows) // 2 :])]
    exacts = [run(half, None) for half in halves]
    norms: dict[str, list[tuple[float, float]]] = {name: [] for name in reference.values}
    is_by_row = {name: name in ("x", "out") and "x" in norms for name in norms}  # in a layer
    for a, b in zip(*(_errors(run, runs, *pair) for pair in zip(halves, exacts, strict=True)), strict=True):
        for name, pairs in norms.items():
            pairs.append(
                (_joint_norm(a[name], b[name], is_by_row[name]), _joint_norm(a[name], -b[name], is_by_row[name]))
            )
    distances = {}
    for name, pairs in norms.items():
        total, chance = np.mean(np.square(pairs), axis=0)
        shrinks = math.sqrt(1 - min(_share(chance, total), 1) * (1 - len(rows) / count))
        # What is rounded after the sum over the batch shrinks no faster than the result does.
        of_sample = _joint_norm(exacts[0][name], exacts[1][name], is_by_row[name])
        least = 0 if case.tile else _share(reference.scales[name], of_sample)
        distances[name] = float(np.max(pairs, axis=0)[0]) * max(shrinks, min(least, 1))
    return distances
