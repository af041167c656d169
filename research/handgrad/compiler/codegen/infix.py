"""Formulas as text, with no more brackets than they need. Python and C++ rank their operators alike."""

from typing import Any, NamedTuple

from handgrad.model.sizes import Symbol, is_whole

_RANKS = {
    **dict.fromkeys(("<", "<=", ">", ">=", "==", "!="), -1),
    "+": 0,
    "-": 0,
    "*": 1,
    "/": 1,
    "//": 1,
    "%": 1,
    "@": 1,
}
_NEGATED, _ATOM = 2, 3


class Text(NamedTuple):
    text: str
    rank: int = _ATOM

    def __str__(self) -> str:
        return self.text

    def within(self, rank: int = _ATOM) -> str:
        return self.text if self.rank >= rank else f"({self.text})"


def binary(op: str, left: Text, right: Text) -> Text:
    """Brackets on the right stay even between equals, since floats are not associative."""
    return Text(f"{left.within(_RANKS[op])} {op} {right.within(_RANKS[op] + 1)}", _RANKS[op])


def negated(operand: Text) -> Text:
    return Text(f"-{operand.within()}", _NEGATED)


def call(function: str, *args: object) -> Text:
    return Text(f"{function}({', '.join(map(str, args))})")


def number(value: Any, cpp: bool = False, define: bool = False, expand: bool = False) -> Text:
    """A number or a symbol. With `define`, a symbol's formula and not its name; with `expand`, in free sizes alone."""
    if not isinstance(value, Symbol):
        return Text(repr(value), _NEGATED if value < 0 else _ATOM)
    if value.name and not (value.op and (define or expand)):
        return Text(value.name)
    left, right = (number(arg, cpp, expand=expand) for arg in value.args)
    if cpp and value.op == "/" and is_whole(value.args[0]):  # on integers, C++ would round
        left = call("double", left) if isinstance(value.args[0], Symbol) else number(float(value.args[0]))
    return binary("/" if cpp and value.op == "//" else value.op, left, right)
