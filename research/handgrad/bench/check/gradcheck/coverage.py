"""Tries a derivation at many scales, and on both sides of every branch that its programs have.

Inputs, targets and weights are first drawn at scales from 1e-8 to 1e4. Then Newton's method steers all of them to each
branch's threshold, and the points just either side of it are tried. So a rare side is reached, and a threshold that
differs between forward and backward shows.
"""

import itertools
import math
from collections import Counter
from collections.abc import Generator, Hashable, Iterator
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from handgrad.bench.check.gradcheck import ROWS, USUAL_BATCHES
from handgrad.bench.check.gradcheck.evaluation import Evaluation, norm
from handgrad.bench.check.gradcheck.tape import Point, Tape, is_finite
from handgrad.model import Layer, Network, Program, Value, roles

_X_SCALES = (1e-6, 1e-4, 1e-2, 0.1, 3, 10, 30, 100, 300, 1e3, 1e4)
_WEIGHT_SCALES = (1e-6, 1e-3, 0.1, 3, 10, 100)
_RESIDUAL_SCALES = (1e-8, 1e-6, 1e-4, 1e-2, 10, 100, 1e4)
_MIXED_DRAWS = 12
_OFFSETS = (1e-9, 1e-12, 1e-6, 1e-3, 0.3, 3, 30)  # from a threshold, as shares of the inputs' sizes
_TRIES, _TRIES_IF_UNREACHED, _NEWTON_RUNS, _STARTS = 4, 16, 100, 3
_EDGES = 4  # how often each threshold is approached, since a test such as |z| − 2 has several zeros
_EXP_OVERFLOW = 100.0
_LEAST_SHARE = 1e-4  # of the largest gradient among a branch's elements


def _unsigned(test: Value, sign: int = 1) -> tuple[Value, int]:
    return _unsigned(test.args[0], -sign) if test.op == "negate" else (test, sign)


@dataclass(eq=False)
class Branch:
    """`if_positive`, `relu` or `abs`. An `exp` is steered like one, to where it overflows in fp32."""

    program: Program
    value: Value
    reached: set[bool] = field(default_factory=set)  # the sides, by whether the test is positive
    carrying: set[bool] = field(default_factory=set)  # those that a fair share of the gradient has passed through
    starts: list[tuple[Point, Tensor]] = field(default_factory=list)  # with the weight of each element
    nearest: float = math.inf  # to the threshold, in the last start

    @property
    def place(self) -> Hashable:
        """A loop makes many branches from one piece of code, and they share its threshold."""
        test = self.value.args[0]
        return self.program, self.value.line, self.value.op, test.op, *(a.detail for a in test.args if a.op == "number")

    def test(self, tape: Tape) -> Tensor:
        return tape.tensors[self.value.args[0]] - _EXP_OVERFLOW * (self.value.op == "exp")

    def only_guards(self, side: bool) -> bool:
        """Whether the same test always discards this side, as it does that of `abs` in if_positive(z, z, exp(−|z|))."""
        tested, sign = _unsigned(self.value.args[0])
        used = set(self.program.outputs.values())
        for value in (each for each in reversed(self.program.values) if each in used):
            if value.op == "if_positive" and (own := _unsigned(value.args[0]))[0] is tested:
                used |= {value.args[0], value.args[1 if side == (own[1] == sign) else 2]}
            else:
                used.update(value.args)
        return self.value.op != "if_positive" and self.value not in used

    def note(self, tape: Tape, influence: Tensor) -> None:
        test, selected = self.test(tape).detach(), tape.selected[self.value]
        selected = selected & test.isfinite()
        share = (influence.abs() / influence.abs().max()).nan_to_num() * selected
        for side in (True, False):
            self.reached |= {side} if (selected & ((test > 0) == side)).any() else set()
            self.carrying |= {side} if (share * ((test > 0) == side)).max() > _LEAST_SHARE else set()
        weights = ((share + 1e-9) * (selected & (test != 0))).sum_to_size(test.shape).flatten()
        if weights.any():
            distance = float(test.flatten()[weights > 0].abs().min())
            if len(self.starts) <= _STARTS or distance < self.nearest:
                self.starts[_STARTS:], self.nearest = [(tape.point, weights)], distance


class Coverage:
    def __init__(self, net: Network) -> None:
        assert net.traced.loss and net.traced.derivation
        self.net, self.plain, self.derivation = net, net.traced.loss, net.traced.derivation.pruned()
        self.branches = [*self._branches_of(self.derivation), *self._branches_of(self.plain)]
        self._random = torch.Generator().manual_seed(0)

    def _branches_of(self, program: Program) -> list[Branch]:
        """The outer ones come first. A test on labels, masks or column numbers alone has nothing to steer."""
        varied = {value for name, value in program.inputs.items() if name != "y" or self.net.target == "values"}
        for value in program.values:
            varied |= {value} if varied.intersection(value.args) else set()
        values = [value for value in program.values if value.op == "exp" or roles.kink_inputs([value])]
        return [Branch(program, value) for value in reversed(values) if value.args[0] in varied]

    def unreached(self) -> list[tuple[Value, bool]]:
        """After `evaluations`: each side that no evaluation has taken."""
        real = (branch for branch in self.branches if branch.value.op != "exp")
        sides = ((branch, side) for branch in real for side in (True, False) if side not in branch.reached)
        return [(branch.value, side) for branch, side in sides if not branch.only_guards(side)]

    def evaluations(self) -> Iterator[Evaluation]:
        yield from map(self._tried, self._draws())
        edges = Counter[Hashable]()
        for _ in range(2):  # steering one branch may uncover another that was passed over
            for branch in self.branches:
                for attempt in range(_TRIES_IF_UNREACHED):
                    is_done = len(branch.carrying) == 2 and edges[branch.place] >= _EDGES
                    may_stop = len(branch.reached) == 2 or branch.value.op == "exp"
                    if is_done or not branch.starts or (attempt >= _TRIES and may_stop):
                        break
                    edges[branch.place] += yield from self._around_threshold(branch, attempt)
            if not self.unreached():
                break

    def _tried(self, point: Point) -> Evaluation:
        evaluation = Evaluation(self.plain, self.derivation, point)
        if self.branches and evaluation.is_defined and all(map(is_finite, evaluation.got.values())):
            mixed = sum((self._normal(*got.shape) * got).sum() / (norm(got) or 1) for got in evaluation.got.values())
            tapes = (
                (evaluation.plain, evaluation.plain.adjoints),
                (evaluation.derived, evaluation.derived.gradients(torch.as_tensor(mixed))),
            )
            for branch in self.branches:
                tape, influences = tapes[branch.program is self.derivation]
                branch.note(tape, influences[branch.value])
        return evaluation

    def _normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._random, dtype=torch.float64)

    def _draws(self) -> Iterator[Point]:
        names, seeds = list(self.net.shapes), itertools.count()
        scales = [{"x": scale} for scale in _X_SCALES] + [{"y": scale} for scale in _RESIDUAL_SCALES]
        scales += [dict.fromkeys(names, scale) for scale in _WEIGHT_SCALES] + [dict.fromkeys([*names, "x"], 1e-5)]
        scales += [{name: float(10 ** self._normal()) for name in (*names, "x", "y")} for _ in range(_MIXED_DRAWS)]
        yield from (self._drawn(next(seeds), batch, {}) for batch in USUAL_BATCHES)
        yield from (self._drawn(next(seeds), ROWS, each) for each in scales)

    def _drawn(self, seed: int, batch: int, scales: dict[str, float]) -> Point:
        """The scale of y is that of the residuals."""
        net = self.net
        drawn = {name: torch.from_numpy(array).double() for name, array in net.trial_parameters(seed).items()}
        drawn["x"] = self._normal(batch, net.n)
        point = Point({name: torch.atleast_2d(each) * scales.get(name, 1) for name, each in drawn.items()}, seed)
        if net.target == "labels":
            point.inputs["y"] = torch.randint(net.outputs, (batch, 1), generator=self._random)
        elif isinstance(net, Layer):  # its y is dout
            point.inputs["y"] = scales.get("y", 1) * self._normal(batch, net.outputs)
        elif net.target == "values":
            out = Tape(net.traced.predict, point).tensors[net.traced.predict.outputs["out"]].detach()
            point.inputs["y"] = out + scales.get("y", 1) * self._normal(batch, net.outputs)
        return point

    def _around_threshold(self, branch: Branch, attempt: int) -> Generator[Evaluation, None, bool]:
        """Returns whether it found the threshold. It moves further from there only for a side that is still wanted."""
        start, weights = branch.starts[attempt % len(branch.starts)]
        if not (found := _steered(branch, start, int(torch.multinomial(weights, 1, generator=self._random)))):
            return False
        edge, direction = found
        for offset, side in itertools.product(_OFFSETS, (True, False)):
            if offset == _OFFSETS[0] or side not in (branch.reached if attempt else branch.carrying):
                yield self._tried(edge.moved(direction, offset if side else -offset))
        return True


def _steered(branch: Branch, point: Point, element: int) -> tuple[Point, dict[str, Tensor]] | None:
    """Returns a point at which this element of the test is zero, and the direction in which it rises.

    It is Newton's method, which halves a step that does not help. Each input moves in proportion to its own size.
    """
    program = replace(branch.program, outputs={"test": branch.value.args[0]}).pruned()
    best, direction, length = math.inf, dict[str, Tensor](), 0.0
    for _ in range(_NEWTON_RUNS):
        tape = Tape(program, point.moved(direction, length))
        if not abs(gap := float((test := branch.test(tape).flatten()[element]).detach())) < best:
            length /= 2
        else:
            point, best, grads = tape.point, abs(gap), tape.gradients(test) if test.requires_grad else {}
            slopes = {name: grads[value] for name, value in program.inputs.items() if value in grads}
            sizes = {name: norm(point.inputs[name]) / math.sqrt(slope.numel()) for name, slope in slopes.items()}
            rate = math.hypot(*(sizes[name] * norm(slope) for name, slope in slopes.items()))
            if not 0 < rate < math.inf:  # the result of a ReLU has no slope left at its threshold
                return (point, direction) if direction and gap == 0 else None
            direction = {name: slope * sizes[name] * (sizes[name] / rate) for name, slope in slopes.items()}
            length = -gap / rate
            if abs(length) < _OFFSETS[1] / 10:
                return point, direction
    return None
