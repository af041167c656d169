"""What the assignment's 18 variants share: the sizes `n` and `m`, and the rules that those must follow."""

import copy
import math
import numbers
from collections.abc import Mapping
from typing import Any, ClassVar

from handgrad.errors import HandgradError, whole_number
from handgrad.model.networks.base import Network


class Variant(Network):
    number: ClassVar[int]
    narrowing: ClassVar[int] = 1  # the hidden width is n / narrowing, rounded down
    needs_even_n: ClassVar[bool] = False
    uses_m: ClassVar[bool] = False

    m: int
    hidden: int
    dropout: float

    def __init__(self, n: int, m: int, dropout: float) -> None:
        self.name = str(self.number)
        self._set_sizes(whole_number("n", n), whole_number("m", m))
        if isinstance(dropout, bool) or not isinstance(dropout, numbers.Real) or not 0 <= float(dropout) < 1:
            raise HandgradError(f"dropout must be a number from 0 up to but not including 1, not {dropout!r}")
        self.dropout = float(dropout)
        self._check_sizes()

    def _set_sizes(self, n: int, m: int) -> None:
        self.n, self.m, self.hidden = n, m, n // self.narrowing

    @property
    def free_sizes(self) -> dict[str, int]:
        return {"n": self.n, "m": self.m} if self.uses_m else {"n": self.n}

    def resized(self, sizes: Mapping[str, Any]) -> Network:
        other = copy.copy(self)
        other._set_sizes(sizes["n"], sizes.get("m", self.m))
        return other

    def without_dropout(self) -> Network:
        other = copy.copy(self)
        other.dropout = 0.0
        return other

    def size_conditions(self) -> dict[str, bool]:
        conditions = super().size_conditions() if self.uses_m else {f"n >= {self.least_n()}": self.n >= self.least_n()}
        return conditions | ({"n % 2 == 0": self.n % 2 == 0} if self.needs_even_n else {})

    @classmethod
    def least_n(cls) -> int:
        return cls.narrowing

    @classmethod
    def size_rule(cls) -> str:
        return f"n ≥ {cls.least_n()}" + (", even" if cls.needs_even_n else "")

    def _check_sizes(self) -> None:
        if self.n < (least := self.least_n()):
            raise HandgradError(
                f"variant {self.number} has a layer of n/{least} units, so n = {self.n} is too small; "
                f"the nearest size that works is n = {least}"
            )
        if self.needs_even_n and self.n % 2:
            raise HandgradError(
                f"variant {self.number} needs an even n, not {self.n}; "
                f"the nearest sizes that work are n = {self.n - 1} and n = {self.n + 1}"
            )

    def __repr__(self) -> str:
        return f"variant {self.number} (n = {self.n}" + (f", m = {self.m})" if self.uses_m else ")")


class GroupedVariant(Variant):
    """A variant whose input is `m` groups of `g = n/m` columns."""

    uses_m = True

    @classmethod
    def size_rule(cls) -> str:
        return "m divides n"

    @property
    def g(self) -> int:
        return self.n // self.m

    def size_conditions(self) -> dict[str, bool]:
        return super().size_conditions() | {"n % m == 0": self.n % self.m == 0}

    def fan_in(self, parameter: str) -> int:
        return self.g if parameter.endswith("1") else self.m

    def _check_sizes(self) -> None:
        n, m = self.n, self.m
        if n % m == 0:
            return
        divisors = [d for low in range(1, math.isqrt(n) + 1) if n % low == 0 for d in (low, n // low)]
        near_m = [max(d for d in divisors if d < m), min((d for d in divisors if d > m), default=0)]
        near_n = [n // m * m, n // m * m + m]
        raise HandgradError(
            f"variant {self.number} needs m to divide n, and m = {m} does not divide n = {n}; the nearest sizes that "
            f"work are n = {' or '.join(str(size) for size in near_n if size)} with this m, "
            f"or m = {' or '.join(str(size) for size in near_m if size)} with this n"
        )
