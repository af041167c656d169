"""Names for a derivation's values, and their equations in NumPy's notation: code in nn.py, and comments in C++."""

import re
from collections.abc import Iterable
from typing import Any

from handgrad.compiler.codegen.infix import Infix, binary, call, negated, number
from handgrad.compiler.cpu.general import General
from handgrad.compiler.identifiers import RESERVED, take_name
from handgrad.model import ELEMENTWISE, FUNCTIONS, Cut, Shape, Symbol, Value

_LONGEST = 24  # characters, of a name that is made from other names
_PREFIXES = {"row_sum": "sum", "row_max": "max", "column_sum": "total", "join": "joined", "roll": "rolled"}


class Names:
    """Gives each thing one name, which no other thing has."""

    def __init__(self, general: General) -> None:
        sizes = [*general.sizes, *(symbol.name for symbol in general.derived_sizes)]
        self._taken = {*RESERVED - {"x", "y", "loss"}, *_PREFIXES, *sizes}
        self._taken |= set(general.aliases)  # these name the outputs' memory, and a derivation may use them too
        self._names: dict[Any, str] = {}
        for value, name in general.names.items():
            self.claim(value, name)
        self._taken |= set(general.gradients)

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
            is_reversed = any(cut.step < 0 for cut in value.cuts)
            return self.stem(value.args[0]).removesuffix("_part") + ("_reversed" if is_reversed else "_part")
        words = list(dict.fromkeys(self._ingredients(value.args)))[:2]
        prefix = "of" if value.op in ELEMENTWISE - {"*"} else _PREFIXES.get(value.op)
        return "_".join([prefix, *words] if prefix else words)[:_LONGEST].rstrip("_") or value.op

    def _ingredients(self, args: Iterable[Value]) -> Iterable[str]:
        for arg in args:
            if arg in self._names or arg.op not in ELEMENTWISE:
                yield self.stem(arg)
            else:
                yield from self._ingredients(arg.args)


def _bounds(cut: Cut, size: Any) -> tuple[str, str]:
    """Writes a slice, and a second one to follow it where the end may be negative, and so would count from the back."""
    first, end = cut.first, cut.first + cut.length * cut.step
    starts_at_edge = first == (0 if cut.step > 0 else size - 1)
    reaches_edge = any(end == (size + extra if cut.step > 0 else -1 - extra) for extra in range(abs(cut.step)))
    is_trimmed = cut.step < 0 and isinstance(end, Symbol)
    bounds = f"{'' if starts_at_edge else number(first)}:{'' if reaches_edge or is_trimmed else number(end)}"
    return bounds + f":{cut.step}" * (cut.step != 1), f":{number(cut.length) if is_trimmed else ''}"


def numpy_cuts(cuts: Iterable[Cut], shape: Shape) -> str:
    pairs = zip(*map(_bounds, cuts, shape), strict=True)
    return "".join(f"[{down}]" if across == ":" else f"[{down}, {across}]" for down, across in pairs).replace("[:]", "")


def cpp_cuts(cuts: Iterable[Cut], shape: Shape) -> str:
    """Returns the calls that cut a C++ matrix of this shape."""
    return "".join(
        f".{call(f'cut_{axis}', number(cut.first, True), number(cut.length, True), *[cut.step] * (cut.step != 1))}"
        for axis, cut, size in zip(("rows", "columns"), cuts, shape, strict=True)
        if cut != Cut(0, size)
    )


def formula(value: Value, names: Names, language: str = "numpy") -> Infix:
    """Writes the value in terms of named ones: in "numpy", with the functions of `Ops`, or in "torch"."""
    args = [Infix(names[arg]) if arg in names else formula(arg, names, language) for arg in value.args]
    sizes = [number(size) for size in value.shape]
    if language == "torch" and (text := _in_torch(value, args, sizes)):
        return text
    match value.op:
        case "+" | "-" | "*" | "/":
            return binary(value.op, *args)
        case "matmul":
            return binary("@", *args)
        case "negate":
            return negated(*args)
        case "number":
            return number(value.detail)
        case "input":
            return Infix(names[value])
        case "transpose":
            return Infix(f"{args[0].within()}.T")
        case "slice":
            return Infix(args[0].within() + numpy_cuts(value.cuts, value.args[0].shape))
        case "join":
            return call("join" if value.detail else "stack", *args)
        case "shift":
            return call("shift_rows", *args, value.detail, sizes[0])
        case "roll":
            return call("roll_columns", *args, value.detail, sizes[1])
        case "column_index" | "one_hot":
            return call(value.op, *args, sizes[1])
        case "dropout_keep":
            return call(value.op, f"keys[{value.detail[0]}]", hex(value.detail[1]), *sizes)
    return call(value.op, *args)


_TORCH = {
    "if_positive": "torch.where({0} > 0, {1} * x.new_ones(()), {2})",
    "row_sum": "{0}.sum(1, keepdim=True)",
    "row_max": "{0}.amax(1, keepdim=True)",
    "column_sum": "{0}.sum(0, keepdim=True)",
    "group_dot": "({0}.reshape(batch, {columns}, -1) * {1}).sum(2)",
    "shift": "torch.nn.functional.pad({0}, (0, 0, {detail}, {rows} - {detail} - len({0})))",
    "roll": "torch_roll({0}, {detail}, {columns})",
    "cross_entropy": "torch.nn.functional.cross_entropy({0}, {1}[:, 0].long())",
}


def _in_torch(value: Value, args: list[Infix], sizes: list[Infix]) -> Infix | None:
    """Returns None where NumPy's notation serves."""
    op, detail = value.op, value.detail
    if op in FUNCTIONS:
        return Infix(FUNCTIONS[op].torch.format(*args))
    if op in _TORCH:
        fields = dict(zip(("rows", "columns"), (size.within() for size in sizes), strict=False))
        return Infix(_TORCH[op].format(*(arg.within() for arg in args), detail=detail, **fields))
    if op in ("mean_sum", "mean_squares"):
        return binary("/", Infix(f"{args[0].within()}{'.square()' * (op == 'mean_squares')}.sum()"), Infix("batch"))
    if op == "join":
        return Infix(f"torch.cat([{', '.join(map(str, args))}], dim={detail})")
    if op == "slice" and (axes := [axis for axis, cut in enumerate(value.cuts) if cut.step < 0]):
        shape = value.args[0].shape  # PyTorch has no negative steps
        pairs = zip(value.cuts, shape, strict=True)
        cuts = [Cut(size - 1 - cut.first, cut.length, -cut.step) if cut.step < 0 else cut for cut, size in pairs]
        return Infix(f"{args[0].within()}.{call('flip', *axes)}" + numpy_cuts(cuts, shape))
    return None
