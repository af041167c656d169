"""Names for a derivation's values, and their equations in NumPy's notation: code in nn.py, and comments in C++."""

import itertools
import keyword
import re
from collections.abc import Iterable
from typing import Any

from handgrad.compiler.codegen.infix import Text, binary, call, negated, number
from handgrad.compiler.cpu.general import Cut, General
from handgrad.model.recorder import ELEMENTWISE, Shape, Value

_PREFIXES = {"row_sum": "sum", "row_max": "max", "column_sum": "total", "join": "joined", "roll": "rolled"}
# What the printed programs use themselves, and the short keywords of C++ that a derivation might take for a name.
_TAKEN = """at block first_row gather gradients inputs keys load loss_value memory np p parameters matmul repeat
roll_columns rows saved scatter shift_rows sizes stack store team auto bool case char const do double float int long new
short this void"""
_RESERVED = {*keyword.kwlist, *ELEMENTWISE, *_PREFIXES, *_TAKEN.split()}


def take_name(wish: str, taken: set[str]) -> str:
    """The first of wish, wish_2, … that is free, which then joins `taken`."""
    choices = itertools.chain([wish], (f"{wish}_{k}" for k in itertools.count(2)))
    name = next(name for name in choices if name not in taken)
    taken.add(name)
    return name


class Names:
    """Gives each thing one name, which no other thing has."""

    def __init__(self, general: General) -> None:
        self._taken = {*_RESERVED, *general.sizes, *(symbol.name for symbol in general.derived_sizes)}
        self._names: dict[Any, str] = {}
        for value, name in general.names.items():
            self.claim(value, name)
        self._taken |= {f"d{name}" for name in general.recording.grads}

    def claim(self, thing: Any, wish: str) -> str:
        if thing not in self._names:
            self._names[thing] = take_name(re.sub(r"\W", "_", wish, flags=re.ASCII), self._taken)
        return self._names[thing]

    def __contains__(self, value: Value) -> bool:
        return value in self._names

    def __getitem__(self, value: Value) -> str:
        """A value that the derivation did not name is named after what it is made of."""
        return self._names.get(value) or self.claim(value, self.stem(value))

    def stem(self, value: Value) -> str:
        if value in self._names:
            return self._names[value]
        if value.op == "transpose":
            return f"{self.stem(value.args[0])}_T"
        if value.op == "slice":
            is_reversed = any(cut.step < 0 for cut in value.detail)
            return self.stem(value.args[0]).removesuffix("_part") + ("_reversed" if is_reversed else "_part")
        words = list(dict.fromkeys(self._ingredients(value.args)))[:2]
        prefix = "of" if value.op in ELEMENTWISE - {"*"} else _PREFIXES.get(value.op)
        return "_".join([prefix, *words] if prefix else words) or value.op

    def _ingredients(self, args: Iterable[Value]) -> Iterable[str]:
        for arg in args:
            if arg in self._names or arg.op not in ELEMENTWISE:
                yield self.stem(arg)
            else:
                yield from self._ingredients(arg.args)


def _bounds(cut: Cut, size: Any) -> str:
    first, end = cut.first, cut.first + cut.length * cut.step
    starts_at_edge = first == (0 if cut.step > 0 else size - 1)
    reaches_edge = any(end == (size + extra if cut.step > 0 else -1 - extra) for extra in range(abs(cut.step)))
    bounds = f"{'' if starts_at_edge else number(first)}:{'' if reaches_edge else number(end)}"
    return bounds if cut.step == 1 else f"{bounds}:{cut.step}"


def numpy_cuts(cuts: Iterable[Cut], shape: Shape) -> str:
    down, across = map(_bounds, cuts, shape)
    return f"[{down}]" if across == ":" else f"[{down}, {across}]"


def cpp_cuts(cuts: Iterable[Cut], shape: Shape) -> str:
    """The calls that cut a C++ matrix of this shape."""
    return "".join(
        f".{call(f'cut_{axis}', number(cut.first, True), number(cut.length, True), *[cut.step] * (cut.step != 1))}"
        for axis, cut, size in zip(("rows", "columns"), cuts, shape, strict=True)
        if cut != Cut(0, size)
    )


def formula(value: Value, names: Names, cpp: bool = False) -> Text:
    """The value in terms of named ones. With `cpp`, for a C++ class of matrices that has the same functions."""
    args = [Text(names[arg]) if arg in names else formula(arg, names, cpp) for arg in value.args]
    rows, columns = (number(size, cpp) for size in value.shape)
    match value.op:
        case "+" | "-" | "*" | "/":
            return binary(value.op, *args)
        case "matmul":
            return call("matmul", *args) if cpp else binary("@", *args)
        case "negate":
            return negated(*args)
        case "number":
            return number(value.detail, cpp)
        case "input":
            return Text(names[value])
        case "transpose":
            return Text(f"{args[0].within()}.T{'()' * cpp}")
        case "slice" if cpp:
            return Text(args[0].within() + cpp_cuts(value.detail, value.args[0].shape))
        case "slice":
            return Text(args[0].within() + numpy_cuts(value.detail, value.args[0].shape))
        case "join":
            return call("join" if value.detail else "stack", *args)
        case "shift":
            return call("shift_rows", *args, number(value.detail, cpp), rows)
        case "roll":
            return call("roll_columns", *args, value.detail, columns)
        case "column_index":
            return call(value.op, columns)
        case "dropout_keep":
            return call(value.op, f"keys[{value.detail[0]}]", hex(value.detail[1]), rows, columns)
    return call(value.op, *args)
