"""The intermediate representation: values, the programs that they form, and the rewriting of a program."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from handgrad.errors import HandgradError
from handgrad.model.primitives import ELEMENTWISE, PRIMITIVES, SUMS, VIEWS, Shape
from handgrad.model.sizes import evaluate


class Cut(NamedTuple):
    """The indices first, first + step, …, which are `length` in all."""

    first: Any
    length: Any
    step: int = 1


@dataclass(eq=False)
class Value:
    """The result of one primitive. `detail` holds what is not a matrix, such as a name or the cuts of a slice."""

    op: str
    args: tuple[Value, ...] = field(repr=False)
    shape: Shape
    detail: Any = None
    name: str = ""  # of the variable that holds it in the network's code
    line: int | None = None

    @property
    def cuts(self) -> tuple[Cut, Cut]:
        """The rows and the columns that a slice takes."""
        rows, columns = (cut or Cut(0, size) for cut, size in zip(self.detail, self.args[0].shape, strict=True))
        return rows, columns


def shown(shape: Shape) -> str:
    sizes = (str(getattr(size, "name", size)).replace("batch", "B") for size in shape)
    return f"[{', '.join(sizes)}]" if shape else "the whole batch's loss"


def base(value: Value) -> Value:
    """Returns what `value` is a view of, or else `value` itself."""
    return base(value.args[0]) if value.op in VIEWS else value


def untransposed(value: Value) -> Value:
    return value.args[0] if value.op == "transpose" else value


def needed(values: Iterable[Value], results: Iterable[Value], given: Collection[Value] = ()) -> list[Value]:
    """Returns those of `values` that the results are made of, back to the `given` ones, in the same order."""
    wanted, ordered = set(results), list(values)
    for value in reversed(ordered):
        if value in wanted and value not in given:
            wanted.update(value.args)
    return [value for value in ordered if value in wanted]


def computed_from(values: Iterable[Value], sources: Iterable[Value]) -> list[Value]:
    """Returns the sources, and then those of `values` that depend on one, in the same order."""
    found = dict.fromkeys(sources)
    for value in values:
        if not found.keys().isdisjoint(value.args):
            found[value] = None
    return list(found)


def walk(roots: Iterable[Value], is_leaf: Callable[[Value], bool]) -> list[Value]:
    """Returns all that the roots are made of, down to the leaves. Each value comes after its arguments."""
    order: dict[Value, None] = {}
    waiting = list(roots)[::-1]
    while waiting:
        if missing := [arg for arg in (() if is_leaf(waiting[-1]) else waiting[-1].args) if arg not in order]:
            waiting += missing[::-1]
        else:
            order[waiting.pop()] = None
    return list(order)


class Graph:
    """Makes values. One that repeats another of the same `scope`, or changes nothing, is not made again."""

    def __init__(self) -> None:
        self.values: list[Value] = []
        self.scope = ""
        self._known: dict[Hashable, Value] = {}

    def add(self, op: str, args: tuple[Value, ...] = (), detail: Hashable = None, shape: Shape | None = None) -> Value:
        if op == "slice":
            detail = tuple(map(_plainest, detail, args[0].shape))  # type: ignore[call-overload]
        if rule := PRIMITIVES[op].shape:
            shape = rule([arg.shape for arg in args], detail)
        if shape is None:
            shapes = " and ".join(shown(arg.shape) for arg in args)
            raise HandgradError(f"the shapes do not fit for {'@' if op == 'matmul' else op}: {shapes}")
        if op == "transpose" and args[0].op == "transpose":
            return args[0].args[0]
        if (op == "transpose" and shape == (1, 1)) or (op in SUMS and detail is None and shape == args[0].shape):
            return args[0]
        if op == "slice" and detail == (None, None):
            return args[0]
        key = (self.scope, op, args, detail, shape)
        if key not in self._known:
            self.values.append(self._known.setdefault(key, Value(op, args, shape, detail)))
        return self._known[key]

    def transposed(self, value: Value) -> Value:
        return self.add("transpose", (value,))


def _plainest(cut: Cut | None, size: Any) -> Cut | None:
    cut = Cut(cut.first, 1) if cut and cut.length == 1 else cut
    return None if cut == Cut(0, size) else cut


@dataclass(frozen=True, eq=False)
class Program:
    """A function from named inputs to named outputs. Its values stand in order, each after its arguments.

    A loss with its gradients is one, and so are a lone matmul and an optimizer's update. A run-time scalar is an input
    of shape [1, 1]. Matmuls round their operands to the run's precision, and all other arithmetic is in fp32.
    """

    values: tuple[Value, ...]
    inputs: dict[str, Value]
    outputs: dict[str, Value]
    dtypes: Mapping[str, str] = field(default_factory=dict)  # of the inputs that are not in the run's precision
    output_dtypes: Mapping[str, str] = field(default_factory=dict)  # of the outputs that are not in fp32
    aliases: Mapping[str, str] = field(default_factory=dict)  # the input whose memory an output overwrites
    saved: tuple[Value, ...] = ()  # what a backward pass takes from the forward pass, which gives the first output

    @functools.cached_property
    def forward(self) -> list[Value]:
        """The inputs, and what the first output and the saved values need."""
        return needed(self.values, [*self.inputs.values(), next(iter(self.outputs.values())), *self.saved])

    @functools.cached_property
    def backward(self) -> list[Value]:
        forward = set(self.forward)
        return [value for value in self.values if value not in forward]

    @functools.cached_property
    def tied(self) -> set[Value]:
        """What a branch compares with a maximum or with a clipped value, as in `if_positive(z - clipped, 0, dh)`.

        The two are often exactly equal, so none of it may be held in 16 bits.
        """

        def formula(value: Value) -> list[Value]:
            return walk([value], lambda each: each.op not in ELEMENTWISE | VIEWS)

        def is_tie(value: Value) -> bool:
            compares = value.op == "-" or (value.op == "+" and any(arg.op == "number" for arg in value.args))
            return compares and any(each.op in ("row_max", "if_positive", "relu") for each in formula(value))

        tests = (formula(value.args[0]) for value in self.values if value.op == "if_positive")
        return {each for parts in tests for tie in filter(is_tie, parts) for each in formula(tie)}

    @functools.cached_property
    def dropout_sites(self) -> int:
        return max((value.detail[0] + 1 for value in self.values if value.op.startswith("dropout")), default=0)

    def renewed(self, new: Mapping[Value, Value]) -> Program:
        """Returns it with a new value for each old one, in the order of `new`."""
        inputs, outputs = ({name: new[value] for name, value in ends.items()} for ends in (self.inputs, self.outputs))
        saved = tuple(new[value] for value in self.saved)
        return replace(self, values=tuple(new.values()), inputs=inputs, outputs=outputs, saved=saved)

    def with_sizes(self, sizes: Mapping[str, int]) -> Program:
        """Returns it with numbers for its symbols. No value is dropped or merged, even at a size of 1."""
        new: dict[Value, Value] = {}
        for value in self.values:
            shape, detail = evaluate((value.shape, value.detail), sizes)
            new[value] = replace(value, args=tuple(new[arg] for arg in value.args), shape=shape, detail=detail)
        return self.renewed(new)

    def pruned(self) -> Program:
        """Returns it without the values that no output needs."""
        values = needed(self.values, [*self.inputs.values(), *self.outputs.values()])
        return replace(self, values=tuple(values), saved=tuple(needed(self.saved, values, values)))


class Rewriter:
    """Makes a program anew, value by value. That drops dead code and merges common subexpressions.

    A subclass overrides `rule`, which is given an old value and the new forms of its arguments.
    """

    def __init__(self, program: Program) -> None:
        self.old, self.graph = program.pruned(), Graph()
        self.new: dict[Value, Value] = {}

    def rule(self, value: Value, args: tuple[Value, ...]) -> Value:
        return self.graph.add(value.op, args, value.detail, value.shape)

    def run(self) -> Program:
        for value in self.old.values:
            made = self.new[value] = self.rule(value, tuple(self.new[arg] for arg in value.args))
            made.name, made.line = made.name or value.name, made.line or value.line
        return replace(
            self.old,
            values=tuple(self.graph.values),
            inputs={(new := self.new[value]).detail: new for value in self.old.inputs.values()},
            outputs={name: self.new[value] for name, value in self.old.outputs.items()},
            saved=tuple(dict.fromkeys(kept for value in self.old.saved for kept in self.stands_for(value))),
        ).pruned()

    def stands_for(self, saved: Value) -> Iterable[Value]:
        """Returns what the new program saves in place of an old value."""
        return [self.new[saved]]
