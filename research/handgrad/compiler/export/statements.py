"""Each equation as statements: matmuls, sums, and loops that give each element by a formula in i and j.

Every matrix in memory is dense and row-major. Slices, joins and shifts are arithmetic on the indices.
"""

import re
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from handgrad.compiler.codegen.equations import Names
from handgrad.compiler.codegen.infix import Infix, binary, call, negated, number
from handgrad.compiler.export.step import Equation, Step, passes
from handgrad.model import FUNCTIONS, MATMULS, SUMS, VIEWS, Symbol, Value, is_whole, untransposed

I, J, _ZERO = Infix("i"), Infix("j"), Infix("0")  # noqa: E741
_CHOICE = -1  # the rank of `?:`, which is below that of every other operator


@dataclass(frozen=True)
class Loop:
    """`out` gets the term at each place, if the function is "fill", or its sum or maximum over `count` places."""

    function: str
    out: str
    count: str
    term: str
    reads: list[str]


@dataclass(frozen=True)
class Matmul:
    function: str  # "matmul", "group_dot" or "group_outer"
    out: str
    operands: tuple[str, str]
    transposed: tuple[bool, bool]


Statement = str | Loop | Matmul  # a string is the equation that the next statements compute


def function_name(op: str) -> str:
    """Returns the standard library's function if it has one, and else the name of the one that the program defines."""
    if found := re.fullmatch(r"(std::\w+)\(\{0\}\)", FUNCTIONS[op].c):
        return found[1]
    return "inverse_sqrt" if op == "rsqrt" else op  # CUDA has an rsqrt of its own


def size_text(size: Any) -> str:
    return str(_size(size))


def _size(size: Any) -> Infix:
    return number(size, cpp=True)


def _real(value: Any) -> Infix:
    """Writes a number, so that no part of it is computed in double or rounded down."""
    if isinstance(value, float):
        return Infix(f"{np.float32(value)!s}f", number(value).rank)
    if not isinstance(value, Symbol) or is_whole(value):
        return _size(value)
    left, right = value.args
    return binary(value.op, _as_float(left) if is_whole(right) else _real(left), _real(right))


def _as_float(value: Any) -> Infix:
    if isinstance(value, Symbol):
        return call("float", _size(value)) if is_whole(value) else _real(value)
    return _real(float(value))


def _choice(test: object, then: Infix, otherwise: Infix) -> Infix:
    return Infix(f"{test} ? {then.within(0)} : {otherwise}", _CHOICE)


def _moved(first: Any, step: int, index: Infix) -> Infix:
    """Writes first + step · index."""
    if index == _ZERO:
        return _size(first)
    term = index if abs(step) == 1 else binary("*", number(abs(step)), index)
    return term if step > 0 and first == 0 else binary("+" if step > 0 else "-", _size(first), term)


@dataclass
class Statements:
    step: Step
    matrices: dict[str, tuple[Any, Any]] = field(init=False)  # the shape of everything that is in memory
    forward: list[Statement] = field(init=False)
    backward: list[Statement] = field(init=False)

    def __post_init__(self) -> None:
        general = self.step.derivation
        self.names = Names(general)
        forward, backward = passes(general, self.names)
        self._stored = {value: name for name, value in general.program.inputs.items()}
        self.matrices = {name: value.shape for value, name in self._stored.items()}
        self._reads: list[str] = []
        self.forward, self.backward = self._pass(forward), self._pass(backward)
        for name, value in general.gradients.items():
            if name not in self.matrices:  # two parameters have the same gradient
                self.backward.append(f"{name} = {self.names[value]}")
                self._loop("fill", name, value, None, lambda value=value: self._element(value, I, J))

    def _pass(self, found: list[Equation]) -> list[Statement]:
        self._code: list[Statement] = []
        general = self.step.derivation
        for value, name, text in found:
            self._code.append(f"{name} = {text}")
            if value.op not in VIEWS or value in general.program.outputs.values():  # a view is read where it lies
                self._store(value)
        return self._code

    def _store(self, value: Value) -> str:
        if value in self._stored:
            return self._stored[value]
        name, a, b = self.names[value], value.args[0] if value.args else value, (value.args or (value,))[-1]
        if value.op in SUMS:
            count = a.shape[value.op != "column_sum"]
            self._loop(value.op, name, value, count, lambda: self._element(a, I, J))
        elif value.op not in MATMULS or self._is_outer(value):
            self._loop("fill", name, value, None, lambda: self._computed(value, I, J))
        elif value.op == "matmul" and 1 in value.shape:
            self._matrix_by_vector(name, value)
        else:
            left, right = (untransposed(arg) if value.op == "matmul" else arg for arg in (a, b))
            operands = self._store(left), self._store(right)
            self._code.append(Matmul(value.op, name, operands, (left is not a, right is not b)))
            self.matrices[name] = value.shape
        self._stored[value] = name
        return name

    @staticmethod
    def _is_outer(value: Value) -> bool:
        return value.op == "matmul" and value.args[0].shape[1] == 1

    def _matrix_by_vector(self, name: str, value: Value) -> None:
        """The sum runs along the rows or down the columns of the matrix as it lies in memory."""
        (a, b), is_column = value.args, value.shape[1] == 1
        runs_down = (a.op == "transpose") if is_column else (b.op != "transpose")
        inner, outer = (I, J) if runs_down else (J, I)
        row, column = (outer, _ZERO) if is_column else (_ZERO, outer)

        def term() -> Infix:
            return binary("*", self._element(a, row, inner), self._element(b, inner, column))

        self._loop("column_sum" if runs_down else "row_sum", name, value, a.shape[1], term)

    def _loop(self, function: str, name: str, value: Value, count: Any, term: Any) -> None:
        """Writing the term may store other values first."""
        outer_reads, self._reads = self._reads, []
        text = str(term())
        counted = "" if count is None else size_text(count)
        self._code.append(Loop(function, name, counted, text, list(dict.fromkeys(self._reads))))
        self.matrices[name], self._reads = value.shape, outer_reads

    def _element(self, value: Value, i: Infix, j: Infix) -> Infix:
        i, j = (_ZERO if size == 1 else index for size, index in zip(value.shape, (i, j), strict=True))
        if value in self._stored or (value.op in SUMS | MATMULS and not self._is_outer(value)):
            name = self._store(value)
            self._reads.append(name)
            return call(name, i, j)
        return self._computed(value, i, j)

    def _computed(self, value: Value, i: Infix, j: Infix) -> Infix:
        i, j = (_ZERO if size == 1 else index for size, index in zip(value.shape, (i, j), strict=True))
        op, args, at = value.op, value.args, self._element
        match op:
            case "number":
                return _real(value.detail)
            case "+" | "-" | "*" | "/" | "matmul":  # a matmul with K = 1 is a product of two elements
                return binary("*" if op == "matmul" else op, at(args[0], i, j), at(args[1], i, j))
            case "negate":
                return negated(at(args[0], i, j))
            case "if_positive":
                then, otherwise = (_as_float(arg.detail) if arg.op == "number" else at(arg, i, j) for arg in args[1:])
                test = args[0]
                if test.op == "-" and test not in self._stored and test.args[1].op == "number":  # a − 2 > 0 is a > 2
                    is_index = test.args[0].op == "column_index" and test.shape[1] != 1
                    bounded = j if is_index else at(test.args[0], i, j)
                    return _choice(binary(">", bounded, at(test.args[1], i, j)), then, otherwise)
                return _choice(binary(">", at(test, i, j), _ZERO), then, otherwise)
            case "column_index":
                return call("float", j)
            case "one_hot":
                return call("float", binary("==", at(args[0], i, j), j))
            case "transpose":
                return at(args[0], j, i)
            case "slice":
                rows, columns = value.cuts
                return at(args[0], _moved(rows.first, rows.step, i), _moved(columns.first, columns.step, j))
            case "join":
                return self._joined(list(args), 0, value.detail, (i, j))
            case "shift":
                by = value.detail
                row = binary("-" if by > 0 else "+", i, number(abs(by))) if by else i
                tests = [f"{i} >= {by}"] * (by > 0)
                tests += [f"{row} < {size_text(args[0].shape[0])}"] * (by < 0 or value.shape != args[0].shape)
                element = at(args[0], row, j)
                return _choice(" && ".join(tests), element, _real(0.0)) if tests else element
            case "roll":
                length = _size(value.shape[0])
                row = binary("+", binary("-", i, j), length) if value.detail > 0 else binary("+", i, j)
                return at(args[0], binary("%", row, length), j)
        return call(function_name(op), at(args[0], i, j))

    def _joined(self, pieces: list[Value], first: Any, axis: int, place: tuple[Infix, Infix]) -> Infix:
        inside = place[axis] if first == 0 else binary("-", place[axis], _size(first))
        element = self._element(pieces[0], *((place[0], inside) if axis else (inside, place[1])))
        if len(pieces) == 1:
            return element
        end = first + pieces[0].shape[axis] if first != 0 else pieces[0].shape[axis]
        return _choice(binary("<", place[axis], _size(end)), element, self._joined(pieces[1:], end, axis, place))
