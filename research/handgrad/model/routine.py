"""A program as flat steps, which can be run on arrays and stored as JSON.

A run's folder stores `predict` this way, and records hold a digest of all the steps. So they are a stored format.
"""

import hashlib
import json
import operator
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from handgrad.model.ir import Cut, Graph, Program, Value, needed
from handgrad.model.primitives import PRIMITIVES, Shape


class Step(NamedTuple):
    op: str  # a primitive; or "linear", for a matmul and its bias, which the frameworks do as one operation
    args: tuple[int, ...]  # earlier steps
    detail: Any = None  # paired with the shape, where the primitive has no shape rule


class Routine:
    """The steps that compute `results`. It takes the `saved` values as they are given, and does not compute them."""

    def __init__(self, program: Program, results: Iterable[Value], saved: Sequence[Value] = ()) -> None:
        results, given = list(results), {value: index for index, value in enumerate(saved)}
        kept = needed(program.values, results, given)
        uses = Counter([*results, *(arg for value in kept for arg in value.args)])
        layers = {value: layer for value in kept if (layer := _layer(value)) and uses[layer[0]] == 1}
        args = {value: () if value in given else value.args for value in kept}
        args |= {value: (*matmul.args, row.args[0]) for value, (matmul, row) in layers.items()}
        used = {*results, *(arg for of_value in args.values() for arg in of_value)}
        places = {value: index for index, value in enumerate(value for value in kept if value in used)}

        def step(value: Value) -> Step:
            op = "linear" if value in layers else value.op
            return Step(op, tuple(places[arg] for arg in args[value]), step_detail(value))

        self.steps = tuple(Step("saved", (), given[value]) if value in given else step(value) for value in places)
        self.results = tuple(places[value] for value in results)
        last = {arg: index for index, step in enumerate(self.steps) for arg in step.args if arg not in self.results}
        self._spent = tuple(tuple({a for a in step.args if last.get(a) == k}) for k, step in enumerate(self.steps))

    def run(self, ops: Any, inputs: Mapping[str, Any], saved: Sequence[Any] = ()) -> list[Any]:
        """`ops` is an ArrayOps. Each array is let go after its last use."""
        arrays: list[Any] = []
        for index, (op, args, detail) in enumerate(self.steps):
            if op in ("input", "saved"):
                arrays.append(inputs[detail] if op == "input" else saved[detail])
            else:
                arrays.append(ops.apply(op, [arrays[arg] for arg in args], detail))
            for arg in self._spent[index]:
                arrays[arg] = None
        return [arrays[result] for result in self.results]

    def stored(self, target: str) -> list[list[Any]]:
        def spelt(op: str, detail: Any) -> str:
            if op == "input" and detail != "x":
                return "parameter" if detail != "y" else "labels" if target == "labels" else op
            return "product" if op == "matmul" else op

        return [
            [spelt(op, detail), args, f"saved{detail}" if op == "saved" else detail] for op, args, detail in self.steps
        ]


def _layer(value: Value) -> tuple[Value, Value] | None:
    if value.op == "+":
        for matmul, row in (value.args, value.args[::-1]):
            if (matmul.op, row.op) == ("matmul", "row") and matmul.shape[1] == row.shape[1]:
                return matmul, row
    return None


def step_detail(value: Value) -> Any:
    is_sized = value.op in PRIMITIVES and value.op != "input" and not PRIMITIVES[value.op].shape
    return (value.detail, value.shape) if is_sized else value.detail


def digest(opening: Sequence[Any], target: str, routines: Iterable[Routine]) -> str:
    text = json.dumps([*opening, *([each.stored(target), each.results] for each in routines)], default=lambda _: "B")
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def parse_steps(rows: Any, shapes: Mapping[str, Shape]) -> Program:
    """Reads a stored `predict` whose inputs have these shapes. Only primitives run, so anyone's rows are safe."""
    graph = Graph()
    inputs = {name: graph.add("input", (), name, shape) for name, shape in shapes.items()}
    values: list[Value] = []
    for index, (op, places, detail) in enumerate(rows):
        if not all(type(place) is int and 0 <= place < index for place in places):
            raise ValueError(f"step {index} takes what no earlier step has made")
        op, args, shape = "matmul" if op == "product" else op, tuple(values[place] for place in places), None
        if op in ("parameter", "input"):
            values.append(inputs[detail])
            continue
        if op == "linear":
            op, args = "+", (graph.add("matmul", args[:2]), graph.add("row", args[2:]))
        elif op not in PRIMITIVES:
            raise ValueError(f"step {index} has an unknown operation")
        elif op == "slice":
            detail = tuple(cut and Cut(*map(operator.index, cut)) for cut in detail)
        elif op in ("number", "dropout"):
            detail = float(detail) if op == "number" else tuple(detail)
        elif not PRIMITIVES[op].shape:
            detail, shape = detail[0], (operator.index(detail[1][0]), operator.index(detail[1][1]))
        values.append(graph.add(op, args, detail, shape))
    return Program(tuple(graph.values), inputs, {"out": values[-1]})
