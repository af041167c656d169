"""Formulas as text, with no more brackets than they need. Python and C++ rank their operators alike."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from handgrad.model import Symbol, Value, is_whole

_PRECEDENCE = ("< <= > >= == !=", "+ -", "* / // % @")  # from the weakest
_RANKS = {op: rank for rank, ops in enumerate(_PRECEDENCE) for op in ops.split()}
_NEGATED, _ATOM = 3, 4


class Infix(NamedTuple):
    text: str
    rank: int = _ATOM

    def __str__(self) -> str:
        return self.text

    def within(self, rank: int = _ATOM) -> str:
        return self.text if self.rank >= rank else f"({self.text})"


def binary(op: str, left: Infix, right: Infix) -> Infix:
    """Brackets on the right stay even between equals, since floats are not associative."""
    return Infix(f"{left.within(_RANKS[op])} {op} {right.within(_RANKS[op] + 1)}", _RANKS[op])


def negated(operand: Infix) -> Infix:
    return Infix(f"-{operand.within()}", _NEGATED)


def call(function: str, *args: object) -> Infix:
    return Infix(f"{function}({', '.join(map(str, args))})")


def arithmetic(value: Value, names: Mapping[Value, str], functions: Mapping[str, str]) -> str:
    """Writes one op on named arguments. `functions` gives each op that is not an operator as a format string."""
    args = [names[arg] for arg in value.args]
    if value.op in ("+", "-", "*", "/"):
        return f" {value.op} ".join(args)
    return f"-{args[0]}" if value.op == "negate" else functions[value.op].format(*args)


def number(value: Any, cpp: bool = False, define: bool = False, expand: bool = False) -> Infix:
    """Writes a number or a symbol. `define` gives a symbol's formula, and `expand` gives it in free sizes alone."""
    if not isinstance(value, Symbol):
        return Infix(repr(value), _NEGATED if value < 0 else _ATOM)
    if value.name and not (value.op and (define or expand)):
        return Infix(value.name)
    left, right = (number(arg, cpp, expand=expand) for arg in value.args)
    if cpp and value.op == "/" and is_whole(value.args[0]):  # on integers, C++ would round
        left = call("double", left) if isinstance(value.args[0], Symbol) else number(float(value.args[0]))
    return binary("/" if cpp and value.op == "//" else value.op, left, right)
