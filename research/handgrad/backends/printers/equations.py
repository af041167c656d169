"""Names for a derivation's values, and their equations in NumPy's notation: code in nn.py, and comments in C++."""

import itertools
import keyword
import re
from collections.abc import Iterable
from typing import Any

from handgrad.backends.printers.infix import Text, binary, call, negated, number
from handgrad.program.general import Cut, General
from handgrad.program.recorder import ELEMENTWISE, Value

_FUNCTIONS = {"shift": "shift_rows", "roll": "roll_columns"}
_PREFIXES = {"row_sum": "sum", "row_max": "max", "column_sum": "total", "join": "joined", "roll": "rolled"}
# What the printed programs use themselves, and the short keywords of C++ that a derivation might take for a name.
_RESERVED = {
    *keyword.kwlist,
    *(
        "at",
        "block",
        "rows",
        "first_row",
        "inputs",
        "stack",
        "team",
        "sizes",
        "keys",
        "parameters",
        "gradients",
        "saved",
        "np",
        "p",
        "f",
        "self",
    ),
    *(*ELEMENTWISE, *_PREFIXES, *_FUNCTIONS.values(), "product", "load", "store", "repeat", "gather", "scatter"),
    *("auto", "bool", "case", "char", "const", "do", "double", "float", "int", "long", "new", "short", "this", "void"),
}


class Names:
    """Gives each thing one name, which no other thing has."""

    def __init__(self, general: General) -> None:
        self._given = general.names
        self._taken = {*_RESERVED, *general.sizes, *(symbol.name for symbol in general.derived_sizes)}
        self._names: dict[Any, str] = {}
        for value, name in self._given.items():
            self.claim(value, name)
        self._taken |= {f"d{name}" for name in general.recording.grads}

    def claim(self, thing: Any, wish: str) -> str:
        if thing not in self._names:
            wish = re.sub(r"\W", "_", wish, flags=re.ASCII)
            choices = itertools.chain([wish], (f"{wish}_{k}" for k in itertools.count(2)))
            self._names[thing] = next(name for name in choices if name not in self._taken)
            self._taken.add(self._names[thing])
        return self._names[thing]

    def __contains__(self, value: Value) -> bool:
        return value in self._names

    def __getitem__(self, value: Value) -> str:
        """A value that the derivation did not name is named after what it is made of."""
        return self._names.get(value) or self.claim(value, self._stem(value))

    def _stem(self, value: Value) -> str:
        if value in self._names:
            return self._names[value]
        if value.op in ("transpose", "slice"):
            return self._stem(value.args[0]) + ("_T" if value.op == "transpose" else "_part")
        words = list(dict.fromkeys(self._ingredients(value.args)))[:2]
        prefix = "of" if value.op in ELEMENTWISE - {"*"} else _PREFIXES.get(value.op)
        return "_".join([prefix, *words] if prefix else words) or value.op

    def _ingredients(self, args: Iterable[Value]) -> Iterable[str]:
        for arg in args:
            if arg in self._names or arg.op not in ELEMENTWISE:
                yield self._stem(arg)
            else:
                yield from self._ingredients(arg.args)


def _slice(cut: Cut, size: Any) -> str:
    first, end = cut.first, cut.first + cut.length * cut.step
    starts_at_edge = first == (0 if cut.step > 0 else size - 1)
    reaches_edge = any(end == (size + extra if cut.step > 0 else -1 - extra) for extra in range(abs(cut.step)))
    bounds = f"{'' if starts_at_edge else number(first)}:{'' if reaches_edge else number(end)}"
    return bounds if cut.step == 1 else f"{bounds}:{cut.step}"


def formula(value: Value, names: Names) -> Text:
    """The value in terms of named ones."""
    args = [Text(names[arg]) if arg in names else formula(arg, names) for arg in value.args]
    match value.op:
        case "+" | "-" | "*" | "/":
            return binary(value.op, *args)
        case "product":
            return binary("@", *args)
        case "negate":
            return negated(*args)
        case "number":
            return number(value.detail)
        case "input":
            return Text(names[value])
        case "transpose":
            return Text(f"{args[0].within()}.T")
        case "slice":
            rows, columns = map(_slice, value.detail, value.args[0].shape)
            return Text(f"{args[0].within()}[{rows if columns == ':' else f'{rows}, {columns}'}]")
        case "join":
            return call("join" if value.detail else "stack", *args)
        case "shift":
            return call("shift_rows", *args, number(value.detail), number(value.shape[0]))
        case "roll":
            return call("roll_columns", *args, value.detail, number(value.shape[1]))
        case "column_index":
            return call(value.op, number(value.shape[1]))
        case "dropout_keep":
            return call(value.op, f"keys[{value.detail[0]}]", hex(value.detail[1]), *map(number, value.shape))
    return call(value.op, *args)
