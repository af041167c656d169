"""Sizes that are known only at run time, and the arithmetic that a network does with them.

There is no algebra here. A symbol carries its values at a dozen legal choices of the sizes, and two formulas that
agree at all of those are one symbol. So `(hidden + 1) − 1` is `hidden`, and `n % m` is 0 where m must divide n.
Every such conclusion, and the answer to every comparison, is kept as an assumption that other sizes must meet too.
"""

from __future__ import annotations

import numbers
import operator
import random
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from handgrad.errors import HandgradError, whole_number

Samples = tuple[Any, ...]
SAMPLES = 12
_ARITHMETIC = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}
_ARITHMETIC |= {"//": operator.floordiv, "%": operator.mod}
_COMPARISONS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_COMPARISONS |= {"==": operator.eq, "!=": operator.ne}
_OPPOSITES = {"<": ">=", "<=": ">", ">": "<=", ">=": "<", "==": "!=", "!=": "=="}
_PROBES = 400


def _operator(op: str, reflected: bool = False) -> Callable[[Symbol, Any], Any]:
    def method(self: Symbol, other: Any) -> Any:
        if not isinstance(other, Symbol | numbers.Real):
            return NotImplemented
        args: tuple[Any, Any] = (other, self) if reflected else (self, other)
        if op in ("//", "%") and not (all(map(is_whole, args)) and args[0] >= 0 and args[1] > 0):
            raise HandgradError(f"Python and C++ agree on {op} only for whole numbers that are not negative")
        samples = tuple(map(_ARITHMETIC[op], *map(self.samples_of, args)))
        made = Symbol(samples, self.table, "", op, args)
        result = samples[0] if len(set(samples)) == 1 else self.table.symbols.setdefault(_key(samples), made)
        if result is not made:
            self.table.assume("==", made, result)
        self.table.observe()
        return result

    return method


def _comparison(op: str) -> Callable[[Symbol, Any], bool]:
    def method(self: Symbol, other: Any) -> bool:
        answers = set(map(_COMPARISONS[op], self.samples, self.samples_of(other)))
        if len(answers) > 1:
            raise HandgradError("the network branches on a size, so no one program can serve every size")
        self.table.assume(op if all(answers) else _OPPOSITES[op], self, other)
        return all(answers)

    return method


def _key(samples: Samples) -> tuple[Any, ...]:
    return (type(samples[0]), *samples)


@dataclass(eq=False, repr=False)
class Symbol:
    """A free size, or `op` of two `args`. A result that is the same at all sizes is a plain number instead."""

    samples: Samples
    table: SymbolTable
    name: str = ""
    op: str = ""
    args: tuple[Any, ...] = ()

    __add__, __sub__, __mul__, __truediv__, __floordiv__, __mod__ = map(_operator, _ARITHMETIC)
    __radd__, __rsub__, __rmul__, __rtruediv__, __rfloordiv__, __rmod__ = (_operator(op, True) for op in _ARITHMETIC)
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ("<", "<=", ">", ">="))
    __hash__ = object.__hash__

    def __eq__(self, other: object) -> bool:
        """The compiler may treat a size as unlike every number. If the network asks, the answer must stay true."""
        if isinstance(other, numbers.Real | Symbol) and other is not self and self.table.is_network_running():
            return _comparison("==")(self, other)
        return other is self

    def __neg__(self) -> Any:
        return 0 - self

    def __bool__(self) -> bool:
        return _comparison("!=")(self, 0)

    def __index__(self) -> int:
        raise HandgradError("a size that is known only at run time can be used only with + - * / // %")

    __float__ = __int__ = __index__

    def samples_of(self, number: Any) -> Samples:
        return number.samples if isinstance(number, Symbol) else (number,) * len(self.samples)


@dataclass(eq=False)
class SymbolTable:
    symbols: dict[Samples, Symbol] = field(default_factory=dict)  # each after its arguments
    assumptions: list[Symbol] = field(default_factory=list)  # comparisons that hold at the samples
    observe: Callable[[], object] = bool  # the tracer sets these two while the network's own code runs
    is_network_running: Callable[[], bool] = bool

    def free(self, name: str, samples: Iterable[int]) -> Symbol:
        made = Symbol(tuple(samples), self, name)
        return self.symbols.setdefault(_key(made.samples), made)

    def assume(self, op: str, left: Symbol, right: Any) -> None:
        self.assumptions.append(Symbol((True,) * SAMPLES, self, "", op, (left, right)))

    def conditions(self) -> list[Symbol]:
        """Returns the assumptions that can fail, less those that follow from earlier ones. Random sizes tell which."""
        draw, names = random.Random(0), [symbol.name for symbol in self.symbols.values() if not symbol.op]
        probes = [{name: int(2 ** draw.uniform(0, 6 + 20 * (k % 2))) for name in names} for k in range(_PROBES)]
        kept = []
        for assumption in self.assumptions:
            passing = [probe for probe in probes if holds(assumption, probe)]
            if len(passing) < len(probes) or (assumption.op == "!=" and assumption.args[1] != 0):
                kept.append(assumption)
            probes = passing
        return kept


def is_whole(size: Any) -> bool:
    return isinstance(size.samples[0] if isinstance(size, Symbol) else size, numbers.Integral)


def checked_size(name: str, size: Any, least: int = 1) -> Any:
    return size if isinstance(size, Symbol) and is_whole(size) and size >= least else whole_number(name, size, least)


def evaluate(thing: Any, free: Mapping[str, int]) -> Any:
    """Puts numbers for the `free` sizes into a number, a symbol or a tuple of such."""
    if isinstance(thing, tuple):
        return getattr(type(thing), "_make", tuple)(evaluate(part, free) for part in thing)
    if not isinstance(thing, Symbol):
        return thing
    if not thing.op:
        return free.get(thing.name, thing)
    return (_ARITHMETIC.get(thing.op) or _COMPARISONS[thing.op])(*evaluate(thing.args, free))


def holds(assumption: Symbol, free: Mapping[str, int]) -> bool:
    try:
        return evaluate(assumption, free)
    except ZeroDivisionError:
        return False
