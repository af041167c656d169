"""What every network provides: shapes, a plain formula, and a forward and backward pass derived by hand."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, Literal

import numpy as np

from handgrad.errors import checked_seed, whole_number
from handgrad.model.networks.plain import Array, Arrays, Plain
from handgrad.model.ops import Matrices, Matrix, Ops
from handgrad.system.hardware.host import require_memory

Shapes = dict[str, tuple[int, ...]]


def layer(index: int, inputs: int, outputs: int) -> Shapes:
    return {f"w{index}": (inputs, outputs), f"b{index}": (outputs,)}


class _ReluWatcher(Plain):
    def __init__(self) -> None:
        super().__init__()
        self.inputs: list[Array] = []

    def relu(self, z: Array) -> Array:
        self.inputs.append(z)
        return super().relu(z)


class Network(ABC):
    """A subclass's docstring is its derivation on paper, which `handgrad show` prints.

    Users may rely on `name`, `n`, `shapes`, `init` and `sample`. The rest is private.
    """

    formula: ClassVar[str]
    reading: ClassVar[str] = ""  # how we read the assignment, where it can be read two ways
    dropout_sites: ClassVar[int] = 0
    ends_in_tanh: bool = False  # then it can learn only targets between −1 and 1
    takes_scaled_targets: bool = True  # whether its outputs and its loss suit targets of mean 0 and variance 1

    name: str
    n: int
    outputs: int = 1
    target: Literal["values", "labels", "input"] = "values"
    relu_biases: tuple[str, ...] = ()  # the bias under each ReLU of `predict`, in order
    loose_kinks: int = 0  # how many more places `predict` has where a slope may jump, with no bias under them
    output_bias: str = "b2"  # or "" if it has none
    digest: str | None = None  # of a user's network, whose name does not say what it computes

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def __hash__(self) -> int:
        return hash((self.name, self.n))

    @property
    @abstractmethod
    def shapes(self) -> Shapes:
        """The shape of each parameter."""

    @property
    def matrix_shapes(self) -> dict[str, tuple[int, int]]:
        """The shapes in which `forward` and `backward` see the parameters: a vector is one row."""
        return {name: (math.prod(shape[:-1]), shape[-1]) for name, shape in self.shapes.items()}

    @property
    def target_columns(self) -> int:
        """Of y as a matrix, or 0 if there is no y."""
        return {"values": self.outputs, "labels": 1, "input": 0}[self.target]

    @property
    def free_sizes(self) -> dict[str, int]:
        """The sizes that a printed program takes as arguments. Any other is printed as a number."""
        return {}

    def resized(self, sizes: Mapping[str, Any]) -> "Network":
        """The same network with other `free_sizes`, which are not checked and may be symbols."""
        return self

    def for_printing(self) -> "Network":
        """The same network, in which every name can be an identifier."""
        return self

    def size_conditions(self) -> dict[str, bool]:
        """What the free sizes must meet, in words that are both Python and C++, and whether these do."""
        return {f"{name} >= 1": size >= 1 for name, size in self.free_sizes.items()}

    @property
    def parameter_count(self) -> int:
        return sum(math.prod(shape) for shape in self.shapes.values())

    @abstractmethod
    def predict(self, f: Plain, p: Arrays, x: Array) -> Array:
        """The formula as written."""

    def loss(self, f: Plain, p: Arrays, x: Array, y: Array) -> Array:
        """The loss as written, for autodiff."""
        out = self.predict(f, p, x)
        if self.target == "labels":
            return f.cross_entropy(out, y)
        return f.mean_squares(out - (x if self.target == "input" else y))

    @property
    def has_usual_loss(self) -> bool:
        return type(self).loss is Network.loss

    def kink_inputs(self, p: Arrays, x: Array) -> list[Array]:
        """In NumPy: the input of each ReLU of `predict`, and then that of each loose kink."""
        watcher = _ReluWatcher()
        self.predict(watcher, p, x)
        return watcher.inputs

    @abstractmethod
    def forward(self, ops: Ops, p: Matrices, x: Matrix, y: Matrix) -> tuple[Matrix, Matrices]:
        """Each row's loss [B, 1], and the values that `backward` needs."""

    @abstractmethod
    def backward(self, ops: Ops, p: Matrices, x: Matrix, saved: Matrices, dloss: float) -> Matrices:
        """The gradient of `dloss` times the sum of the rows' losses. For their mean, `dloss` is 1/B."""

    def residuals(self, saved: Matrices) -> Matrix:
        """From what `forward` saved: the outputs less the targets, or for labels the softmax less the one-hot."""
        return saved["error"]

    def losses_and_residuals(self, ops: Ops, p: Matrices, x: Matrix, y: Matrix) -> tuple[Matrix, Matrix]:
        losses, saved = self.forward(ops, p, x, y)
        return losses, self.residuals(saved)

    def without_dropout(self) -> "Network":
        return self

    def fan_in(self, parameter: str) -> int:
        """How many inputs the layer that holds this parameter sums."""
        return self.shapes["w" + parameter[1:]][0]

    def is_bias(self, parameter: str) -> bool:
        return parameter.startswith("b")

    def init(self, seed: int = 0) -> dict[str, np.ndarray]:
        """Random float32 parameters, normal with variance 1 / fan-in (a quarter of that for biases)."""
        random = np.random.default_rng([checked_seed(seed), 0])
        require_memory(4 * self.parameter_count, f"holding the {self.parameter_count:,} parameters of {self}")
        params = {name: random.standard_normal(shape, np.float32) for name, shape in self.shapes.items()}
        for name, values in params.items():
            values *= (0.5 if self.is_bias(name) else 1) / math.sqrt(self.fan_in(name))
        return params

    def sample(self, batch: int = 256, seed: int = 0) -> tuple[np.ndarray, np.ndarray | None]:
        """A batch `(x, y)` of a synthetic task. The seed picks the rows, and the task is the same for every seed."""
        batch = whole_number("batch", batch)
        random = np.random.default_rng([checked_seed(seed), 1])
        require_memory(8 * batch * (self.n + self.outputs), f"a batch of {batch:,} rows for {self}")
        x = random.standard_normal((batch, self.n), np.float32)
        task = np.random.default_rng(2)
        if self.target == "input":
            # Most of the variance lies in a few directions, so a bottleneck can learn to keep it.
            rank = min(8, self.n // 16)
            x *= 0.3
            x += random.standard_normal((batch, rank), np.float32) @ self._directions(task, rank, self.n)
            return x, None
        return x, self._teach(task, x)

    def _teach(self, task: np.random.Generator, x: np.ndarray) -> np.ndarray:
        """Targets for `x`: the outputs of this network under parameters that the student does not know."""
        return self.predict(Plain(), self.init(seed=int(task.integers(2**63))), x)

    @staticmethod
    def _directions(task: np.random.Generator, inputs: int, outputs: int) -> np.ndarray:
        return task.standard_normal((inputs, outputs), np.float32) / math.sqrt(inputs)
