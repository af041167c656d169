"""Compares a derivation with autograd at one point, in float64, however large or small the point's numbers are."""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from handgrad.bench.check.gradcheck.tape import Point, Tape, is_finite
from handgrad.model import MATMULS, Program, Value

# A right formula may drop a term of this size, as softplus(z) = z does above 20.
TOLERANCE = 1e-8
_NEGLIGIBLE = 1e-12  # then the noise is not worth measuring
_UNDERFLOW = 1e-150  # a smaller number has no square in float64
_NOISE_MARGIN = 16
_TIE = 1e-14  # what rounding leaves of a difference between equal numbers of ordinary size
_ORDINARY = 1e-6, 1e4  # the largest element of each input, and of each matmul's result
_LARGEST_RESULT = 1e12


class Overflow(NamedTuple):
    value: Value  # the first that is not finite in fp32
    argument: float  # its last argument there, in float64


def norm(tensor: Tensor) -> float:
    return float(tensor.detach().norm())


class Evaluation:
    """`formula` is the program whose loss autograd differentiates: the plain loss, or the derivation's own."""

    def __init__(self, formula: Program, derivation: Program, point: Point) -> None:
        self.point, self.plain, self.derived = point, Tape(formula, point), Tape(derivation, point)
        self.got, self.right = self.derived.outputs, self.plain.by_autograd
        self.is_defined = all(is_finite(self.right[name]) for name in self.got)

    @functools.cached_property
    def errors(self) -> dict[str, float]:
        """The relative error of each output, except where rounding could have caused it."""
        found = {name: self._error(name) for name in self.got} if self.is_defined else {}
        return {name: error for name, error in found.items() if error is not None}

    @property
    def wrong(self) -> list[str]:
        return [name for name, error in self.errors.items() if error > TOLERANCE]

    def _error(self, name: str) -> float | None:
        if not is_finite(self.got[name]):
            return math.inf if self.is_ordinary else None
        distance, size = norm(self.got[name] - self.right[name]), norm(self.right[name])
        if distance < _UNDERFLOW:
            return 0.0
        if distance <= _NEGLIGIBLE * size or distance > _NOISE_MARGIN * self._noise[name]:
            return distance / max(size, norm(self.got[name]))
        return None

    @functools.cached_property
    def _noise(self) -> dict[str, float]:
        """How far coarse rounding moves each output. In a saturated unit, that can be more than the output itself."""
        got = Tape(self.derived.program, self.point, is_coarse=True).outputs
        right = Tape(self.plain.program, self.point, is_coarse=True).by_autograd
        return {name: norm(got[name] - self.got[name]) + norm(right[name] - self.right[name]) for name in got}

    @functools.cached_property
    def is_ordinary(self) -> bool:
        """Whether fp32 should cope. Any network overflows if its numbers are large enough."""
        layers = [t for v, t in self.plain.tensors.items() if v.op in (*MATMULS, "input") and t.is_floating_point()]
        sizes = [float(tensor.detach().abs().max()) for tensor in layers]
        is_modest = all(norm(self.right[name]) < _LARGEST_RESULT for name in self.got)
        return is_modest and all(size == 0 or _ORDINARY[0] < size < _ORDINARY[1] for size in sizes)

    def ties(self) -> list[Value]:
        """Finds the branches whose test is 0 but for rounding in several places, and so spoils the results."""

        def agrees(got: dict[str, Tensor]) -> bool:
            return all(norm(got[name] - self.right[name]) <= TOLERANCE * norm(self.right[name]) for name in got)

        found, program = [], self.derived.program
        for value in program.values if self.is_defined and not agrees(self.got) else ():
            if value.op == "if_positive":
                is_tiny = ((test := self.derived.tensors[value.args[0]]) > 0) & (test < _TIE)
                if is_tiny.sum() > 1 and agrees(
                    Tape(program, self.point, replaced={value.args[0]: test * ~is_tiny}).outputs
                ):
                    found.append(value)
        return found

    def overflows(self) -> list[Overflow]:
        """Finds what fp32 cannot hold. The plain formula counts too, because prediction runs it."""
        found = []
        for wide in (self.derived, self.plain) if self.is_ordinary else ():
            with torch.no_grad():
                narrow = Tape(wide.program, self.point, torch.float32)
            for name, output in narrow.outputs.items():
                if not is_finite(output) and is_finite(wide.outputs[name]):
                    value = narrow.first_not_finite(name)
                    spoilt = ~narrow.tensors[value].isfinite() & narrow.selected[value]
                    arguments = wide.tensors[value.args[-1]].detach()
                    arguments = arguments.expand_as(spoilt)[spoilt] if value.op not in MATMULS else arguments.flatten()
                    found.append(Overflow(value, float(arguments[arguments.abs().argmin()])))
        return found
