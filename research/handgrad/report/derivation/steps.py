"""A traced program as lines of mathematics: each forward line, with the backward lines that come from it.

A line is a value that the network's code has named. The chain rule takes a forward line v = f(a, b) to the gradients of
a and b. So the gradient of a value stands beside the first line that uses the value, where its last term arises.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from handgrad.compiler.cpu.general import generalised
from handgrad.model import VIEWS, Layer, Network, Program, Symbol, Value, evaluate, needed
from handgrad.model.contract import Traced
from handgrad.report.derivation import notation
from handgrad.report.derivation.gradients import gradients_of
from handgrad.report.derivation.notation import Formula, Rank, symbol

_MOST_OPERANDS = 12  # in a line; a longer formula is cut into several lines
_FREE = (*VIEWS, "row", "reshape", "column_index", "dropout_keep", "one_hot")  # these are as short as a name


@dataclass(frozen=True)
class Line:
    """Both are LaTeX."""

    equation: str
    shape: str


@dataclass(frozen=True)
class Step:
    forward: Line
    backward: list[Line]  # in the order in which they are computed


@dataclass(frozen=True)
class Derivation:
    steps: list[Step]
    sizes: list[str]  # an equation for each size that the lines name
    ops: list[str]  # the primitives that they use
    renamed: list[str]  # for each parameter that the lines spell in another way, an arrow from its own name


def plain_formula(net: Network, traced: Traced) -> Program:
    """That of a network ends in its loss, and that of a layer in its outputs."""
    return traced.predict if isinstance(net, Layer) and not net.is_loss else traced.loss or traced.predict


def derive(net: Network) -> Derivation:
    """A network that has no forward and backward gets the lines of its plain loss."""
    general, sizes = generalised(net)
    traced, is_of_layer = general.traced, isinstance(net, Layer)
    program = traced.passes or traced.derivation or plain_formula(net, traced)
    outputs = {name: value for name, value in program.outputs.items() if is_of_layer or name != "x"}
    program = replace(program, outputs=outputs).pruned()  # a training step computes no gradient of x
    steps, ops = _Lines(program, sizes, is_of_layer).steps(), sorted({value.op for value in program.values})
    names = zip(map(symbol, net.shapes), map(symbol, general.shapes), strict=True)
    renamed = [rf"{own}\to {written}" for own, written in names if own != written]
    return Derivation(steps, _size_equations(program, sizes), ops, renamed)


def _size_equations(program: Program, sizes: Mapping[str, int]) -> list[str]:
    def named_in(thing: Any) -> Iterable[Symbol]:
        for part in thing if isinstance(thing, tuple) else thing.args if isinstance(thing, Symbol) else ():
            yield from named_in(part)
        if isinstance(thing, Symbol) and thing.name and thing.name != "batch":
            yield thing

    used = dict.fromkeys(named_in(tuple((value.shape, value.detail) for value in program.values)))
    return [
        " = ".join(
            dict.fromkeys(notation.size(*each).latex for each in ([size], [size, True], [evaluate(size, sizes)]))
        )
        for size in sorted(used, key=lambda size: bool(size.op))
    ]


def _stem(name: str) -> str:
    return name.rstrip("0123456789_")


class _Lines:
    def __init__(self, program: Program, sizes: Mapping[str, int], is_of_layer: bool) -> None:
        (_, self._result), *gradients = program.outputs.items()
        self._is_of_layer, self._dout = is_of_layer, program.inputs.get("dout") if is_of_layer else None
        self._forward = needed(program.values, [self._result])
        self._inputs = {value: name for name, value in program.inputs.items()}
        self._taken = {"B", "L", "i", "j", *map(symbol, [*sizes, *program.inputs])}

        values, self._subject = list(program.values), dict[Value, Value]()  # what each value is the gradient of
        for name, value in gradients:
            if value in self._subject or value in self._forward or value in self._inputs:
                values.append(value := Value("row", (value,), value.shape))  # it needs a line of its own
            self._subject[value] = program.inputs[name]
        self._outputs, forward = set(self._subject), set(self._forward)
        self._backward = [value for value in values if value not in forward and value not in self._inputs]
        self._users: dict[Value, list[Value]] = defaultdict(list)
        for value in values:
            for arg in dict.fromkeys(value.args):
                self._users[arg].append(value)

        self._numbers, self._has_dloss = set[Value](), set[Value]()
        for value in values:
            if value.op == "dloss" or value is self._dout or self._has_dloss.intersection(value.args):
                self._has_dloss.add(value)
            if self._numbers.issuperset(value.args) if value.args else value.op in ("number", "batch", "dloss"):
                self._numbers.add(value)
        unnamed = self._numbers | self._outputs | set(self._inputs)
        self._names = {v: v.name for v in values if v.name and v.op not in ("row", "column_index") and v not in unnamed}
        if is_of_layer:
            self._names.pop(self._result, None)
            self._taken |= {symbol("out"), f"d{symbol('out')}"}
        named = {value: value in self._has_dloss for value in self._backward if value in self._names}
        self._match(gradients_of(program, sizes, self._forward, named, is_of_layer) if named else {})
        self._cut_long_formulas()

    def _match(self, gradients: Mapping[Value, Sequence[Value]]) -> None:
        """If `dz` is the gradient of a value with no name, that value becomes the line `z`."""
        names, counts = self._names, Counter([*self._names.values(), *self._inputs.values()])
        for gradient, subjects in gradients.items():
            name, latest_first = names[gradient], subjects[::-1]
            is_final = bool(subjects) and gradient in self._has_dloss
            if not is_final and counts[name] > 1 and len(self._users[gradient]) == 1:
                del names[gradient]  # as in dz = dloss * dz, which is then one line
            if not subjects or gradient not in names:
                continue
            of = name[1:].lstrip("_") if name.startswith("d") else ""
            subject = next((v for v in latest_first if of and v in names and _stem(names[v]) == _stem(of)), None)
            is_free = of[:1].isalpha() and (not counts[of] or counts[name] > 1)
            if not subject and is_free and (subject := next((v for v in latest_first if v not in names), None)):
                names[subject] = of
            self._subject[gradient] = subject or next((v for v in latest_first if v in names), latest_first[0])

    def _cut_long_formulas(self) -> None:
        """Names what is too long for a line, and what would otherwise be written out several times."""
        operands: dict[Value, int] = defaultdict(lambda: 1)
        for value in (*self._forward, *self._backward):
            if value in self._numbers or not value.args:
                continue
            args = sorted(dict.fromkeys(value.args), key=lambda arg: operands[arg])
            while sum(operands[arg] for arg in args) > _MOST_OPERANDS and operands[args[-1]] > 1:
                self._names[args[-1]], operands[args[-1]] = "t", 1
                args.sort(key=lambda arg: operands[arg])
            count = sum(operands[arg] for arg in args)
            if len(self._users[value]) > 1 and count > 2 and value.op not in _FREE and value not in self._outputs:
                self._names.setdefault(value, "t")
            is_line = value in self._names or value in self._outputs
            operands[value] = 1 if is_line else 0 if notation.is_column_test(value) else count

    def _is_named_after_subject(self, gradient: Value) -> bool:
        subject = self._subject.get(gradient)
        if gradient in self._outputs or subject not in self._names:
            return gradient in self._outputs
        return _stem(self._names[gradient]).replace("d_", "d", 1) == f"d{_stem(self._names[subject])}"

    def _symbols(self) -> dict[Value, str]:
        """A name that a loop gives to several values is numbered."""
        symbols = {
            value: f"d{symbol('out')}" if value is self._dout else symbol(name) for value, name in self._inputs.items()
        }
        derived = [value for value in self._backward if self._is_named_after_subject(value)]
        derived = list({self._subject[value]: value for value in reversed(derived)}.values())
        own = [value for value in (*self._forward, *self._backward) if value in self._names and value not in derived]
        counts = Counter(self._names[value] for value in own)
        for value in own:
            name, is_gradient = self._names[value], value in self._subject or value not in self._forward
            prefix, name = ("d", name[1:]) if is_gradient and name[0] == "d" and name[1:2].isalpha() else ("", name)
            choices = itertools.chain(
                [name] * (counts[prefix + name] == 1), (f"{name}_{k}" for k in itertools.count(1))
            )
            symbols[value] = next(each for choice in choices if (each := prefix + symbol(choice)) not in self._taken)
            self._taken |= {symbols[value], *(f"d{symbols[value]}" for each in derived if self._subject[each] is value)}
        return symbols | {value: f"d{symbols[self._subject[value]]}" for value in derived}

    def _places(self, lines: Sequence[Value]) -> dict[Value, int]:
        """Returns the number of the forward line beside which each backward value stands. One more follows `lines`."""
        line_of, first_use = {value: number for number, value in enumerate(lines)}, dict[Value, int]()
        forward, last = set(self._forward), len(lines)
        for value in reversed([*self._inputs, *self._forward]):
            uses = (line_of.get(user, first_use.get(user, last)) for user in self._users[value] if user in forward)
            first_use[value] = min(uses, default=last)
        places: dict[Value, int] = {}
        for value in reversed(self._backward):  # what is no gradient stands where it is first needed
            subject = self._subject.get(value)
            places[value] = first_use[subject] if subject else max(places[user] for user in self._users[value])
        for value in self._backward:  # and nothing comes before what it is made of
            places[value] = min([places[value], *(places[arg] for arg in value.args if arg in places)])
        return places

    def _last_line(self, result: Formula) -> Line:
        if self._is_of_layer:
            return Line(f"{symbol('out')} = {result.latex}", notation.shape(self._result.shape))
        mean = rf"\frac{{1}}{{B}} \sum_{{i}} {result.within(Rank.REDUCTION)}" if self._result.shape else result.latex
        return Line(f"L = {mean}", notation.shape((1, 1)))

    def steps(self) -> list[Step]:
        symbols = self._symbols()
        formulas = {value: Formula(symbols[value]) for value in self._inputs}
        lines: dict[Value, Line] = {}
        for value in (value for value in (*self._forward, *self._backward) if value not in self._inputs):
            formulas[value] = made = notation.formula(value, formulas)
            if value in symbols:
                sides = [symbols[value], made.latex]
                factor = "" if value in self._has_dloss or value in self._outputs else r"B\,"
                if (subject := self._subject.get(value)) and (factor or sides[0] != f"d{formulas[subject].latex}"):
                    sides.insert(1, rf"{factor}\partial L/\partial {formulas[subject].within(Rank.ATOM)}")
                lines[value] = Line(" = ".join(sides), notation.shape(value.shape))
                formulas[value] = Formula(symbols[value])
        forward = [value for value in self._forward if value in lines]
        steps = [Step(line, []) for line in (*map(lines.__getitem__, forward), self._last_line(formulas[self._result]))]
        places = self._places(forward)
        for value in (value for value in self._backward if value in lines):
            steps[places[value]].backward.append(lines[value])
        return steps
