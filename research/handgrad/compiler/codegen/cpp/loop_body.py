"""Generates the body of one loop of elementwise work."""

from collections import Counter
from collections.abc import Callable, Mapping

from handgrad.compiler.codegen.equations import Names
from handgrad.compiler.codegen.infix import Infix, binary, call, negated, number
from handgrad.compiler.cpu.listing import Loop, LoopWrite, View
from handgrad.model import ARITHMETIC, MOVES, Symbol, Value


class LoopBody:
    """What a loop does at one place. The lanes of a matrix `h` are `h_ij`, of a column `h_i`, and of a row `h_j`."""

    def __init__(
        self, loop: Loop, axis: int, names: Names, variable: Callable[[View], str], views: Mapping[Value, View]
    ) -> None:
        """The lanes run along `axis`."""
        self.loop, self.axis, self.names, self.variable, self.views = loop, axis, names, variable, views
        self.lanes: dict[Value, Infix] = {}
        self.code: list[str] = []

    def lines(self, read: list[Value], computed: list[Value], top: str) -> list[str]:
        for value in read:
            view = self.views[value]
            is_repeated = value.shape[self.axis] == 1
            how = "repeat" if is_repeated else "load" if self._is_adjacent(view) else "gather"
            self._define(value, self.variable(view), call(how, self.variable(view), "at"))
        uses = Counter([*(arg for value in computed for arg in value.args), *(w.term for w in self.loop.writes)])
        for value in computed:
            self.lanes[value] = self._expression(value, top)
            if value.op != "number" and (value in self.names or uses[value] > 1):
                self._define(value, self.names[value], self._vector(value))
        self.code += map(self._store, (write for write in self.loop.writes if write.how == "store"))
        terms = [str(self._vector(write.term)) for write in self.loop.sums]
        return [*self.code, f"return Terms<{len(terms)}>{{{', '.join(terms)}}};"] if terms else self.code

    def _is_adjacent(self, view: View) -> bool:
        return view.adjacent[self.axis] or view.shape[self.axis] == 1

    def _define(self, value: Value, name: str, text: Infix) -> None:
        subscript = "".join(letter for letter, size in zip("ij", value.shape, strict=True) if size != 1) or "0"
        self.lanes[value] = Infix(self.names.claim((value, "lanes"), f"{name}_{subscript}"))
        self.code.append(f"const Lanes {self.lanes[value]} = {text};")

    def _store(self, write: LoopWrite) -> str:
        how = "store" if self._is_adjacent(write.view) else "scatter"
        return f"{call(how, self.variable(write.view), 'at', self._vector(write.term))};"

    def _vector(self, value: Value) -> Infix:
        """An operator takes a float beside a vector, and a function does not."""
        return call("splat", self.lanes[value]) if value.op == "number" else self.lanes[value]

    def _expression(self, value: Value, top: str) -> Infix:
        if value.op in ("+", "-", "*", "/"):
            return binary(value.op, *(self.lanes[arg] for arg in value.args))
        if value.op == "negate":
            return negated(self.lanes[value.args[0]])
        if value.op in ARITHMETIC:
            return call(value.op, *map(self._vector, value.args))
        if value.op in MOVES:
            function = "shift_rows" if value.op == "shift" else "roll_columns"
            return call(function, self.variable(self.views[value.args[0]]), "at", number(value.detail, cpp=True))
        if value.op == "dropout_keep":
            return call(value.op, f"key{value.detail[0]}", f"{value.detail[1]:#x}u", top, "at")
        if value.op == "column_index":
            return call(value.op, "at")
        if isinstance(value.detail, Symbol):
            return call("float", number(value.detail, cpp=True))
        literal = number(float(value.detail))
        return Infix(f"{literal}f", literal.rank)
