"""A bound for each tensor, from what rounding may cost for this network on these inputs, and the verdict on a result.

Inputs on which a cost exceeds the usual bound are drawn again, and the best draw is kept.
"""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from handgrad.bench.check.agreement import Reference, compute_reference, defeats_autodiff
from handgrad.bench.check.cases import Case, Probe, draw_case
from handgrad.bench.check.costs import rounding_costs, sample_rows
from handgrad.bench.check.rounding import Run, derivation_run
from handgrad.compiler.cost import step_cost
from handgrad.errors import InconclusiveError, WrongResultError
from handgrad.model import Network, Precision

Scales = tuple[float, float]  # the gain and the residual of `draw_case`

WIDEST = 0.25  # a wider bound shows nothing
CLEAR = 4e-2  # a bound up to this catches an error of 5%
_HEADROOM = 3  # a bound is this many times the cost; in a narrow precision, only within the usual bound
_HEADROOM_PAST_USUAL = 1.5  # the errors of a deep network vary more from run to run
_FEWEST_RUNS, _MOST_RUNS, _RUN_BYTES = 4, 24, 2**26  # large runs are few, and their errors vary little
_MANY_ROWS, _MANY_BYTES = 8192, 2**30  # of the runs that take a second look
# The gain and the residual of each draw. A large residual is less changed by the rounding of the outputs, but also by a
# mistake in them, so it comes late. A small one does not overflow fp16. Small weights keep products from growing, and
# large ones keep gradients from fading.
_DRAWS = ((1, 1), (1, 1), (1, 2), (1, 4), (0.5, 4), (2, 4), (1, 4), (4, 4), (0.5, 8), (8, 8), (2, 8), (0.25, 0.25))
# A large case takes seconds to draw. So it gets fewer draws, and from the second on, a clear one will do.
_LARGE_BYTES, _LARGE_DRAWS = 2**26, ((1, 1), (1, 4), (1, 16), (4, 4), (0.25, 0.25))


class Verdict(NamedTuple):
    tensor: str  # "loss", or a parameter
    error: float
    bound: float

    @property
    def share(self) -> float:
        """Of the bound, that the error takes. It is at most 1 if the tensor agrees."""
        return self.error / self.bound if math.isfinite(self.error) else math.inf

    def __str__(self) -> str:
        if not math.isfinite(self.error):
            return f"{self.tensor} is NaN, infinite or misshapen"
        return f"{self.tensor} is off by {self.error:.1e}, and the bound is {self.bound:.1e}"


@dataclass(frozen=True)
class Trial:
    """Inputs, their right results, and how far from those a back end may be."""

    net: Network
    case: Case
    reference: Reference
    bounds: dict[bool, dict[str, float]]  # by `BackendInfo.by_hand`, and then by tensor
    cost: float = 0.0  # the largest

    @property
    def widest(self) -> float:
        return max(max(bounds.values()) for bounds in self.bounds.values())

    def verdicts(self, by_hand: bool, loss: Any, grads: Mapping[str, Any]) -> list[Verdict]:
        errors = self.reference.errors(loss, grads)
        return [Verdict(name, error, self.bounds[by_hand][name]) for name, error in errors.items()]

    def judge(self, by_hand: bool, loss: Any, grads: Mapping[str, Any]) -> Verdict:
        """Returns the tensor that is furthest past its bound, or if all agree, the one with the largest error."""
        verdicts = self.verdicts(by_hand, loss, grads)
        if (worst := max(verdicts, key=lambda each: each.share)).share > 1:
            if not by_hand and self.net.traced.derivation and defeats_autodiff(self.net, self.case):
                raise InconclusiveError(
                    "autodiff gives NaN on this formula, because a side of if_positive that is not taken has no slope"
                )
            return worst
        if (widest := max(verdicts, key=lambda each: each.bound)).bound > WIDEST:
            raise InconclusiveError(
                f"rounding alone may change {widest.tensor} by more than {WIDEST:.0%} on all the inputs that were "
                "tried, so a comparison would show nothing; use a precision with more bits or a wider range"
            )
        return max(verdicts, key=lambda each: each.error)

    def require_agreement(self, by_hand: bool, loss: Any, grads: Mapping[str, Any], when: str = "") -> Verdict:
        if (verdict := self.judge(by_hand, loss, grads)).share > 1:
            raise WrongResultError(f"{when}{verdict}")
        return verdict


def usual_bound(precision: Precision, by_hand: bool) -> float:
    return precision.bound if by_hand else precision.autodiff_bound


@np.errstate(all="ignore")
def draw_trial(
    net: Network,
    batch: int,
    precision: Precision,
    kinds: Collection[bool] = (True,),
    probe: Probe | None = None,
    against: str = "numpy",
    scales: Scales | None = None,
) -> Trial:
    """`kinds` holds `by_hand` of each back end that is to be judged. `against` is a key of REFERENCES.

    With `scales`, every draw has those.
    """

    def rank(trial: Trial) -> tuple[bool, int, float]:
        """The least is the best. A gradient of 0, as behind ReLUs that are all off, shows nothing either."""
        excess = max(max(bounds.values()) / usual_bound(precision, kind) for kind, bounds in trial.bounds.items())
        return trial.widest > WIDEST, list(trial.reference.scales.values()).count(0), excess

    best: Trial | None = None
    is_large = step_cost(net, batch, precision).value_bytes > _LARGE_BYTES
    runs = _RUN_BYTES // step_cost(net, sample_rows(batch), precision).value_bytes
    for seed, (gain, residual) in enumerate([scales] * 3 if scales else _LARGE_DRAWS if is_large else _DRAWS):
        case = draw_case(net, batch, precision, probe, seed, gain, residual)
        reference = compute_reference(net, case, against)
        if best and not all(map(math.isfinite, reference.scales.values())):
            continue  # larger weights have made it overflow
        trial = _bounded(net, case, reference, precision, kinds, _FEWEST_RUNS)
        if best and rank(trial) >= rank(best):
            continue  # more runs could only widen its bounds
        if runs > _FEWEST_RUNS and (precision.is_narrow or trial.widest > precision.least_bound):
            trial = _bounded(net, case, reference, precision, kinds, min(runs, _MOST_RUNS))
        best = min(best or trial, trial, key=rank)
        _, zeros, excess = rank(best)
        if (excess <= 1 and not zeros) or (is_large and seed and best.widest <= CLEAR):
            break
    assert best is not None
    # fp32 and fp64 seldom come near their bounds. Then a few rows make most of the error, and a sample may miss them.
    if not precision.is_narrow and _HEADROOM * best.cost > precision.bound and sample_rows(batch) < batch:
        runs = _MANY_BYTES // step_cost(net, min(batch, _MANY_ROWS), precision).value_bytes
        runs = min(max(runs, _FEWEST_RUNS), _MOST_RUNS)
        return _bounded(net, best.case, best.reference, precision, kinds, runs, _MANY_ROWS)
    return best


def _bounded(
    net: Network,
    case: Case,
    reference: Reference,
    precision: Precision,
    kinds: Collection[bool],
    runs: int,
    rows: int = 0,
) -> Trial:
    # In fp32 and fp64 every back end rounds after each operation, so the derivation stands for the baselines too.
    is_derived = bool(net.traced.derivation)
    models = {by_hand: is_derived and (by_hand or not precision.is_narrow) for by_hand in kinds}
    costs = {
        model: rounding_costs(_run(net, precision, len(case.x), model), runs, case, reference, rows)
        for model in set(models.values())
    }
    bounds = {
        by_hand: {name: _bound(cost, precision, by_hand) for name, cost in costs[model].items()}
        for by_hand, model in models.items()
    }
    return Trial(net, case, reference, bounds, max(max(each.values()) for each in costs.values()))


def _bound(cost: float, precision: Precision, by_hand: bool) -> float:
    if not precision.is_narrow:
        return max(_HEADROOM * cost, precision.bound)
    if cost > (usual := usual_bound(precision, by_hand)):
        return usual + _HEADROOM_PAST_USUAL * (cost - usual)
    return min(max(_HEADROOM * cost, precision.least_bound), usual) if by_hand else usual


def _run(net: Network, precision: Precision, batch: int, of_derivation: bool) -> Run:
    if of_derivation:
        return derivation_run(net, precision)
    from handgrad.bench.check.rounding_autodiff import autodiff_run

    return autodiff_run(net, precision, batch)
