"""Sizes that are known only at run time, and the arithmetic that a derivation does with them.

There is no algebra here. A symbol carries its values at a dozen legal choices of the sizes, and two formulas that
agree at all of those are one symbol. So `(hidden + 1) − 1` is `hidden`, and `n % m` is 0 where m must divide n.
"""

from __future__ import annotations

import numbers
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from handgrad.errors import HandgradError

Samples = tuple[Any, ...]
_OPERATORS = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "//": operator.floordiv,
    "%": operator.mod,
}


def _operator(op: str, reflected: bool = False) -> Callable[[Symbol, Any], Any]:
    def method(self: Symbol, other: Any) -> Any:
        if not isinstance(other, Symbol | numbers.Real):
            return NotImplemented
        args = (other, self) if reflected else (self, other)
        samples = tuple(map(_OPERATORS[op], *map(self.samples_of, args)))
        if len(set(samples)) == 1:
            return samples[0]
        return self.table.setdefault(samples, Symbol(samples, self.table, "", op, args))

    return method


def _comparison(holds: Callable[[Any, Any], bool]) -> Callable[[Symbol, Any], bool]:
    def method(self: Symbol, other: Any) -> bool:
        answers = set(map(holds, self.samples, self.samples_of(other)))
        if len(answers) > 1:
            raise HandgradError("the derivation branches on a size, so no one program can serve every size")
        return answers.pop()

    return method


@dataclass(eq=False, repr=False)
class Symbol:
    """A free size, or `op` of two `args`. A result that is the same at all sizes is a plain number instead."""

    samples: Samples
    table: dict[Samples, Symbol]  # every symbol so far, each after its arguments
    name: str = ""
    op: str = ""
    args: tuple[Any, ...] = ()

    __add__, __radd__ = _operator("+"), _operator("+", reflected=True)
    __sub__, __rsub__ = _operator("-"), _operator("-", reflected=True)
    __mul__, __rmul__ = _operator("*"), _operator("*", reflected=True)
    __truediv__, __rtruediv__ = _operator("/"), _operator("/", reflected=True)
    __floordiv__, __rfloordiv__ = _operator("//"), _operator("//", reflected=True)
    __mod__, __rmod__ = _operator("%"), _operator("%", reflected=True)
    __lt__, __le__, __gt__, __ge__ = map(_comparison, (operator.lt, operator.le, operator.gt, operator.ge))

    def __neg__(self) -> Any:
        return 0 - self

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __bool__(self) -> bool:
        return _comparison(operator.ne)(self, 0)

    def __index__(self) -> int:
        raise HandgradError("a derivation may use a size only in shapes, slices and + - * / // %")

    __float__ = __int__ = __index__

    def samples_of(self, number: Any) -> Samples:
        return number.samples if isinstance(number, Symbol) else (number,) * len(self.samples)

    @property
    def is_whole(self) -> bool:
        return isinstance(self.samples[0], int)


def free_symbols(samples: Mapping[str, Samples]) -> dict[str, Any]:
    table: dict[Samples, Symbol] = {}
    return {name: table.setdefault(values, Symbol(values, table, name)) for name, values in samples.items()}


def evaluate(size: Any, free: Mapping[str, int]) -> Any:
    if not isinstance(size, Symbol):
        return size
    return _OPERATORS[size.op](*(evaluate(arg, free) for arg in size.args)) if size.op else free[size.name]
