"""`handgrad.Network`: the class that every network subclasses, and the type of what `handgrad.network` returns."""

from __future__ import annotations

import copy
import functools
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal, Self, TypeAlias

import numpy as np

from handgrad.errors import HandgradError, checked_seed, one_of, whole_number
from handgrad.model import roles, routine
from handgrad.model.arrays import Array, ArrayOps, Arrays
from handgrad.model.contract import Shapes, Traced, batch_symbol
from handgrad.model.ops import Matrices, Matrix, Ops
from handgrad.model.primitives import matrix_shape
from handgrad.model.routine import Routine
from handgrad.system.hardware.host import require_memory
from handgrad.system.words import count

if TYPE_CHECKING:
    from handgrad.model.source import NetworkSource, Sizes

Saved: TypeAlias = Any  # whatever forward hands to backward
TARGETS = ("values", "labels", "input")


class Network:
    """A subclass gives `shapes` and `predict`, and `forward` and `backward` once it has been derived.

    `x` is [B, n], one sample a row, and `p` holds the parameters, with a vector as one row. The methods run on
    placeholders, so they compute with `f` or `ops` and with operators, and never look at a value.

    `handgrad.network` traces them, and returns a Network that holds the programs as plain data. In that one, `shapes`
    is the dict itself. It is never an instance of the subclass, which may therefore use any other name for itself.
    """

    target: Literal["values", "labels", "input"] = "values"  # y is [B, outputs], or holds classes, or x is the target
    n: Any = None  # the width of x. A subclass sets it if only one will do

    if TYPE_CHECKING:
        shapes: Any
    else:

        def shapes(self, n):
            """Each parameter's shape: (rows, columns) or (length,). A keyword with a default is one more size."""
            raise NotImplementedError

    def predict(self, f: Ops, p: Matrices, x: Matrix) -> Matrix:
        """The outputs [B, outputs], by the plain formula. For classes they are the scores before the softmax."""
        raise NotImplementedError

    def loss(self, f: Ops, p: Matrices, x: Matrix, y: Matrix) -> Matrix:
        """The plain loss, which autodiff differentiates: mean cross-entropy for classes, or else Σ (out − y)² / B."""
        out = self.predict(f, p, x)
        if self.target == "labels":
            return f.cross_entropy(out, y)
        return f.mean_squares(out - (x if self.target == "input" else y))

    if TYPE_CHECKING:  # a layer's differ
        forward: Any
        backward: Any
    else:

        def forward(self, ops: Ops, p: Matrices, x: Matrix, y: Matrix) -> tuple[Matrix, Saved]:
            """Each row's loss [B, 1], and whatever `backward` is to get as `saved`."""
            raise NotImplementedError

        def backward(self, ops: Ops, p: Matrices, x: Matrix, saved: Saved, dloss: Matrix) -> Matrices:
            """For each parameter, and maybe for "x", the gradient of `dloss` times the sum of the rows' losses."""
            raise NotImplementedError

    def init(self, seed: int = 0) -> dict[str, np.ndarray]:
        """The starting parameters, in float32. An override may change those that `super().init(seed)` draws."""
        if "_built" in vars(self):
            return self._built.random_parameters(seed)
        if not (self.source and self.source.has_init):
            return self.random_parameters(seed)
        with self.source.running(self.sizes):
            instance = self.source.instance(self.sizes)
            vars(instance).update(_built=self, shapes=_CalledShapes(self.shapes))
            return _checked_parameters(instance.init(checked_seed(seed)), self.shapes)

    def sample(self, batch: int = 256, seed: int = 0) -> tuple[np.ndarray, np.ndarray | None]:
        """A batch `(x, y)` of a synthetic task. The seed picks the rows, and the task is the same for every seed."""
        batch = whole_number("batch", batch)
        random, task = np.random.default_rng([checked_seed(seed), 1]), np.random.default_rng(2)
        require_memory(self.sample_bytes(batch), f"a batch of {count(batch, 'row')} for {self}")
        x = random.standard_normal((batch, self.n), np.float32)
        if self.target == "input":  # most of the variance lies in a few directions, which a bottleneck can keep
            rank = min(8, self.n // 16)
            x *= 0.3
            x += random.standard_normal((batch, rank), np.float32) @ _directions(task, rank, self.n)
            return x, None
        if self.family == "mlp":  # a linear teacher, since a second large perceptron would double the memory
            out = x @ _directions(task, self.n, self.outputs)
        else:
            out = self.run_predict(ArrayOps(), self.trial_parameters(int(task.integers(2**63))), x)
            out = out - out.mean(0) if self.target == "labels" else out
        return x, out.argmax(1) if self.target == "labels" else out

    # All that follows is private, and only a traced network has it.

    name: str
    sizes: dict[str, Any]  # n first
    traced: Traced
    source: NetworkSource | None  # None if it is read from a run's folder
    family: str  # "variant", "mlp", "layer" (a built-in one) or "own"
    outputs: int
    gives_dx = False  # whether its step gives the gradient of x too
    _formula: Routine
    _loss: Any
    _built: Network  # on a subclass's instance, while its `init` runs

    @classmethod
    def of(cls, name: str, sizes: Sizes, traced: Traced, source: NetworkSource | None, target: Any = None) -> Self:
        net = cls()
        net.name, net.sizes, net.traced, net.source = name, dict(sizes), traced, source
        net.n, net.shapes, net.outputs = sizes["n"], dict(traced.shapes), traced.predict.outputs["out"].shape[1]
        net.target, net.family = (source.target, source.family) if source else (target, "own")
        net._formula = Routine(traced.predict, traced.predict.outputs.values())
        net._loss = traced.loss and Routine(traced.loss, traced.loss.outputs.values())
        return net

    @property
    def named_sizes(self) -> dict[str, Any]:
        """The sizes that records and runs keep by name: all but n and m, or a variant's that were changed."""
        if self.family == "mlp" or not self.source:
            return {name: size for name, size in self.sizes.items() if name == "dropout"}
        usual = self.source.defaults if self.family == "variant" else {}
        return {name: size for name, size in self.sizes.items() if name not in ("n", "m") and size != usual.get(name)}

    @property
    def differentiable(self) -> tuple[str, ...]:
        """The inputs whose gradients its step gives."""
        return (*self.shapes, *["x"] * self.gives_dx)

    def with_dx(self) -> Self:
        """Returns the network whose step also gives the gradient of x, which its derivation must have."""
        other = copy.copy(self)
        other.gives_dx = True
        return other

    def gradient_shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: self.shapes.get(name, (-1, self.n)) for name in self.differentiable}

    def run_predict(self, ops: ArrayOps, params: Arrays, x: Array) -> Array:
        return self._formula.run(ops, {**params, "x": x})[0]

    def run_loss(self, ops: ArrayOps, params: Arrays, x: Array, y: Array) -> Array:
        return self._loss.run(ops, {**params, "x": x, "y": y})[0]

    def random_parameters(self, seed: int) -> dict[str, np.ndarray]:
        """Draws them from a normal distribution with variance 1 / fan-in, and a quarter of that for biases."""
        random, (_, biases) = np.random.default_rng([checked_seed(seed), 0]), self._fan_ins
        require_memory(4 * self.parameter_count, f"holding the {self.parameter_count:,} parameters of {self}")
        params = {name: random.standard_normal(shape, np.float32) for name, shape in self.shapes.items()}
        for name, values in params.items():
            values *= (0.5 if name in biases else 1) / math.sqrt(self.fan_in(name))
        return params

    def trial_parameters(self, seed: int) -> dict[str, np.ndarray]:
        """Random ones, since the zeros and ones of an `init` would hide mistakes.

        If the formula has no value there, as with the logarithm of a parameter, they are drawn around those of `init`.
        """
        drawn = self.random_parameters(seed)
        if not self._needs_init:
            return drawn
        own = self.init(seed)
        return {k: np.where(own[k] == 0, drawn[k], own[k] * (1 + np.tanh(drawn[k]) / 4)) for k in drawn}

    @functools.cached_property
    def _needs_init(self) -> bool:
        if not (self.source and self.source.has_init and self.family == "own"):
            return False
        ops, x, params = ArrayOps(), np.random.default_rng(0).standard_normal((4, self.n)), self.random_parameters(0)
        with np.errstate(all="ignore"):
            for each in (params, {name: -values for name, values in params.items()}):
                out = self.run_predict(ops, each, x)
                y = {"values": out, "labels": out.argmax(1), "input": None}[self.target]
                if np.isnan(out).any() or (self._loss and np.isnan(self.run_loss(ops, each, x, y))):
                    return True
        return False

    def sample_bytes(self, batch: int) -> int:
        """What `sample` needs: two copies of x and y, and the teacher with its widest layer."""
        if self.target == "input":
            teacher = 2 * 8 * self.n
        elif self.family == "mlp":
            teacher = 2 * self.n * self.outputs
        else:
            teacher = self.parameter_count + batch * self.widest_layer
        return 4 * (2 * batch * (self.n + self.outputs) + teacher)

    @functools.cached_property
    def widest_layer(self) -> int:
        """The most columns that a matmul gives for each row of the batch."""
        shapes = [value.shape for value in self.traced.predict.values if value.op == "matmul"]
        return max((width for rows, width in shapes if type(rows) is not int and type(width) is int), default=0)

    def fan_in(self, parameter: str) -> int:
        return self._fan_ins[0].get(parameter, math.prod(self.shapes[parameter][:-1]))

    @functools.cached_property
    def _fan_ins(self) -> tuple[dict[str, int], set[str]]:
        return roles.fan_ins(self.traced.predict)

    @functools.cached_property
    def parameter_count(self) -> int:
        return sum(math.prod(shape) for shape in self.shapes.values())

    @functools.cached_property
    def matrix_shapes(self) -> dict[str, tuple[int, int]]:
        """The shapes in which the kernels see the parameters."""
        values = (self.traced.loss or self.traced.predict).values
        reshaped = {value.args[0].detail: value.shape for value in values if value.op == "reshape"}
        return {name: reshaped.get(name, matrix_shape(shape)) for name, shape in self.shapes.items()}

    @functools.cached_property
    def target_columns(self) -> int:
        """The width of y as a matrix, or 0 if there is no y."""
        return {"values": self.outputs, "labels": 1, "input": 0}[self.target]

    @functools.cached_property
    def dropout_sites(self) -> int:
        return max((each.dropout_sites for each in (self.traced.loss, self.traced.derivation) if each), default=0)

    @functools.cached_property
    def digest(self) -> str | None:
        """A hash of what a user's network computes, which its name does not say. Runs and sweeps resume by it."""
        if self.family != "own" or not self._loss:
            return None
        routines = [self._formula, self._loss]
        if derived := self.traced.derivation:
            losses, *grads = derived.outputs.values()
            routines += [Routine(derived, [losses, *derived.saved]), Routine(derived, grads, derived.saved)]
        return routine.digest([self.n, self.target, self.shapes], self.target, routines)

    def stored_formula(self) -> dict[str, Any]:
        """Returns what a run's folder keeps of a user's network, which is all that prediction needs."""
        steps = self._formula.stored(self.target)
        return {"outputs": self.outputs, "target": self.target, "shapes": self.shapes, "steps": steps}

    @staticmethod
    def from_formula(name: str, n: Any, fields: Mapping[str, Any], place: str) -> Network:
        try:
            n, batch, target = whole_number("n", n), batch_symbol(), one_of("target", fields["target"], TARGETS)
            shapes = {key: tuple(whole_number(key, size) for size in shape) for key, shape in fields["shapes"].items()}
            inputs = {"x": (batch, n)} | {key: matrix_shape(shape) for key, shape in shapes.items()}
            predict = routine.parse_steps(fields["steps"], inputs)
            if predict.outputs["out"].shape != (batch, fields["outputs"]):
                raise ValueError(f"it does not give {fields['outputs']} outputs for each row")
        except (HandgradError, ValueError, TypeError, LookupError, AttributeError, ArithmeticError) as error:
            raise HandgradError(f"the formula in {place} cannot be read: {error}") from None
        return Network.of(name, {"n": n}, Traced(shapes, predict), None, target)

    def _identity(self) -> Any:
        return (
            (self.name, self.target, *self.sizes.items(), self.digest, self.gives_dx) if is_traced(self) else id(self)
        )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Network) and Network._identity(other) == Network._identity(self)

    def __hash__(self) -> int:
        return hash(Network._identity(self))

    def __repr__(self) -> str:
        if not is_traced(self):
            return super().__repr__()
        return self.source.title(self.sizes) if self.source else f"{self.name} (n = {self.n})"


def is_traced(thing: object) -> bool:
    """Whether it came from `Network.of`, and is not an instance of a user's class."""
    return isinstance(thing, Network) and isinstance(vars(thing).get("traced"), Traced)


class _CalledShapes(Shapes):
    """Within `init`, `self.shapes` is the dict, as on a network, and can still be called, as in the other methods."""

    def __call__(self, *_: Any, **__: Any) -> Shapes:
        return self


def _checked_parameters(params: Any, shapes: Shapes) -> dict[str, np.ndarray]:
    if not isinstance(params, Mapping) or params.keys() != shapes.keys():
        raise HandgradError(f"init must return a dict with an array for each of {', '.join(shapes)}")
    arrays = {name: np.array(params[name], np.float32, order="C") for name in shapes}
    for name, array in arrays.items():
        if array.shape != shapes[name]:
            raise HandgradError(f"init gives {name} the shape {list(array.shape)}, and it must be {list(shapes[name])}")
        if not np.isfinite(array).all():
            raise HandgradError(f"init gives {name} a value that is not finite in float32")
    return arrays


def _directions(task: np.random.Generator, inputs: int, outputs: int) -> np.ndarray:
    return task.standard_normal((inputs, outputs), np.float32) / math.sqrt(inputs)
