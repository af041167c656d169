"""A user's network as plain data, so that it can be compared, hashed and sent to a worker without their code."""

import copy
import dataclasses
import hashlib
import json
import math
from collections import Counter
from collections.abc import Mapping
from typing import Any, NoReturn

import numpy as np

from handgrad.errors import HandgradError, one_of, whole_number
from handgrad.model.networks.base import Network, Shapes
from handgrad.model.networks.own import roles
from handgrad.model.networks.own.contract import TARGETS, Traced
from handgrad.model.networks.own.routine import Routine, needed, parse_routine, routine_of
from handgrad.model.networks.own.spelling import identifier, parameter_identifiers
from handgrad.model.networks.own.tracing import Call
from handgrad.model.networks.plain import Array, Arrays, Plain
from handgrad.model.ops import Matrices, Matrix, Ops

_REMADE = ("parameter", "number", "batch", "transpose", "slice")  # backward can have these for nothing


class Predictor(Network):
    """The shapes and the plain formula: what a run's folder keeps, and all that prediction needs."""

    formula = "predict(x)"

    def __init__(self, name: str, n: int, outputs: int, target: Any, shapes: Shapes, formula: Routine) -> None:
        self.name, self.n, self.outputs, self.target = name, n, outputs, target
        self._shapes, self._formula = shapes, formula

    def as_json(self) -> dict[str, Any]:
        steps = [list(step) for step in self._formula.steps]
        return {"outputs": self.outputs, "target": self.target, "shapes": self._shapes, "steps": steps}

    @staticmethod
    def from_json(name: str, n: Any, fields: Mapping[str, Any], place: str) -> "Predictor":
        try:
            sizes = whole_number("n", n), whole_number("outputs", fields["outputs"])
            shapes = {key: tuple(whole_number(key, size) for size in shape) for key, shape in fields["shapes"].items()}
            target = one_of("target", fields["target"], TARGETS)
            return Predictor(name, *sizes, target, shapes, parse_routine(fields["steps"]))
        except (HandgradError, ValueError, TypeError, KeyError, AttributeError, OverflowError) as error:
            raise HandgradError(f"the formula in {place} cannot be read: {error}") from None

    @property
    def shapes(self) -> Shapes:
        return dict(self._shapes)

    def predict(self, f: Plain, p: Arrays, x: Array) -> Array:
        return self._formula.run(f, p, {"x": x})[0]

    def _underived(self, *_: Any) -> NoReturn:
        raise HandgradError(f"a run's folder holds no derivation of {self.name}; name the file itself")

    forward: Any = _underived
    backward: Any = _underived

    def __repr__(self) -> str:
        return f"{self.name} (n = {self.n})"


class OwnNetwork(Predictor):
    """At one width. Its printed programs have every size but the batch as a number, so the user's code may do
    anything with `n`."""

    def __init__(self, name: str, n: int, target: str, has_usual_loss: bool, traced: Traced) -> None:
        out, calls = traced.out, traced.derivation
        super().__init__(name, n, out.shape[1], target, traced.shapes, routine_of(traced.formula, [out]))
        self._has_usual_loss, self._loss = has_usual_loss, routine_of(traced.plain, [traced.loss])
        saved = _saved(calls, list(traced.grads.values()))
        self._saved_keys = tuple(saved.values())
        self._forward = routine_of(calls, [traced.row_losses, *saved])
        self._backward = routine_of(calls, list(traced.grads.values()), saved)
        routines = (self._formula, self._loss, self._forward, self._backward)
        maths = json.dumps([n, target, traced.shapes, *([each.steps, each.results] for each in routines)])
        maths = maths.replace('["matmul", [', '["product", [')
        self.digest = hashlib.sha256(maths.encode()).hexdigest()[:16]  # stored, so that a run or a sweep can resume

        movable, others = roles.kinks(traced.formula)
        self.relu_biases, self.loose_kinks = tuple(movable), len(others)
        self._kinks = routine_of(traced.formula, [*movable.values(), *others])
        self.output_bias = roles.bias_of(out) or ""
        self.ends_in_tanh = has_usual_loss and out.op == "tanh"
        self.takes_scaled_targets = has_usual_loss and out.op not in ("sigmoid", "relu", "exp", "abs")
        self._fan_ins, self._biases = roles.fan_ins(traced.formula)

    @property
    def has_usual_loss(self) -> bool:
        return self._has_usual_loss

    def loss(self, f: Plain, p: Arrays, x: Array, y: Array) -> Array:
        return self._loss.run(f, p, {"x": x, "y": y})[0]

    def forward(self, ops: Ops, p: Matrices, x: Matrix, y: Matrix) -> tuple[Matrix, Matrices]:
        results = self._forward.run(ops, p, {"x": x, "y": y})
        return results[0], dict(zip(self._saved_keys, results[1:], strict=True))

    def backward(self, ops: Ops, p: Matrices, x: Matrix, saved: Matrices, dloss: float) -> Matrices:
        given = {**saved, "x": x, "dloss": dloss, "B": x.shape[0]}
        return dict(zip(self._shapes, self._backward.run(ops, p, given), strict=True))

    def losses_and_residuals(self, ops: Ops, p: Matrices, x: Matrix, y: Matrix) -> tuple[Matrix, Matrix]:
        """For labels, the scores stand in for the softmax: their greatest is in the same place."""
        wanted = ops.if_equal(ops.column_index(self.outputs), y, 1, 0) if self.target == "labels" else y
        losses, out = self.forward(ops, p, x, y)[0], self._formula.run(ops, p, {"x": x})[0]
        return losses, out - (x if wanted is None else wanted)

    def kink_inputs(self, p: Arrays, x: Array) -> list[Array]:
        return self._kinks.run(Plain(), p, {"x": x})

    def fan_in(self, parameter: str) -> int:
        return self._fan_ins.get(parameter, math.prod(self._shapes[parameter][:-1]))

    def is_bias(self, parameter: str) -> bool:
        return parameter in self._biases

    def _teach(self, task: np.random.Generator, x: np.ndarray) -> np.ndarray:
        out = super()._teach(task, x)
        return (out - out.mean(0)).argmax(1) if self.target == "labels" else out

    def for_printing(self) -> "OwnNetwork":
        other, words = copy.copy(self), parameter_identifiers(self._shapes)
        other._shapes = {words[name]: shape for name, shape in self._shapes.items()}
        other._fan_ins = {words[name]: self.fan_in(name) for name in self._shapes}
        other.relu_biases = tuple(words[name] for name in self.relu_biases)
        other._forward, other._backward = _respelt(self._forward, words), _respelt(self._backward, words)
        other._formula, other._loss = _respelt(self._formula, words), _with_shared_named(_respelt(self._loss, words))
        return other


def _saved(calls: list[Call], grads: list[Call]) -> dict[Call, str]:
    """What backward takes from forward, with a key for each."""
    held = [
        c for c in calls if c.method != "backward" and c.op not in _REMADE and len(c.shape) == 2 and c.detail != "x"
    ]
    taken = [call for call in needed(calls, grads, held) if call in held]
    return {call: f"saved{index}" for index, call in enumerate(taken)}


def _respelt(routine: Routine, words: Mapping[str, str]) -> Routine:
    steps = tuple(s._replace(detail=words[s.detail]) if s.op == "parameter" else s for s in routine.steps)
    return dataclasses.replace(routine, steps=steps, names=tuple(name and identifier(name) for name in routine.names))


def _with_shared_named(routine: Routine) -> Routine:
    """A value with no name is printed in full wherever it is used, which would double the text at each layer."""
    uses = Counter(arg for step in routine.steps for arg in step.args if routine.steps[arg].op not in ("number", "row"))
    names = tuple(name or ("shared" if uses[index] > 1 else "") for index, name in enumerate(routine.names))
    return dataclasses.replace(routine, names=names)
