from collections.abc import Mapping
from typing import Any

import numpy as np

from handgrad.model.networks.base import Network, Shapes, layer
from handgrad.model.networks.plain import Array, Arrays, Plain
from handgrad.model.ops import Matrices, Matrix, Ops

MOST_CLASSES = 2**24  # labels reach the kernels as fp32


class Perceptron(Network):
    """Layers of any sizes, with ReLU between them. Write h₀ = x, and L for the last layer.

    zₖ = hₖ₋₁ wₖ + bₖ       dz_L = (softmax(z_L) − onehot(y)) / B      for cross-entropy
    hₖ = relu(zₖ)           dz_L = 2 (z_L − y) / B                     for the squared loss
                            dwₖ = hₖ₋₁ᵀ dzₖ     dbₖ = Σ dzₖ
                            dzₖ₋₁ = dzₖ wₖᵀ where hₖ₋₁ > 0, else 0
    """

    formula = "FC_L(relu(… relu(FC1 x))), into softmax cross-entropy or the squared loss"

    def __init__(self, sizes: tuple[int, ...], classifies: bool) -> None:
        self.sizes = sizes
        self.depth = len(sizes) - 1
        self.name = "-".join(map(str, sizes))
        self.n, self.outputs = sizes[0], sizes[-1]
        self.target = "labels" if classifies else "values"
        self.relu_biases = tuple(f"b{k}" for k in range(1, self.depth))
        self.output_bias = f"b{self.depth}"

    @property
    def shapes(self) -> Shapes:
        layers = (layer(k, self.sizes[k - 1], self.sizes[k]) for k in range(1, self.depth + 1))
        return {name: shape for shapes in layers for name, shape in shapes.items()}

    @property
    def free_sizes(self) -> dict[str, int]:
        return {f"n{k}": size for k, size in enumerate(self.sizes)}

    def resized(self, sizes: Mapping[str, Any]) -> Network:
        return Perceptron(tuple(sizes.values()), self.target == "labels")

    def size_conditions(self) -> dict[str, bool]:
        if self.target != "labels":
            return super().size_conditions()
        last, classes = f"n{self.depth}", self.outputs
        return super().size_conditions() | {
            f"{last} >= 2": classes >= 2,
            f"{last} <= {MOST_CLASSES}": classes <= MOST_CLASSES,
        }

    def predict(self, f: Plain, p: Arrays, x: Array) -> Array:
        for k in range(1, self.depth):
            x = f.relu(f.linear(x, p[f"w{k}"], p[f"b{k}"]))
        return f.linear(x, p[f"w{self.depth}"], p[f"b{self.depth}"])

    def forward(self, ops: Ops, p: Matrices, x: Matrix, y: Matrix) -> tuple[Matrix, Matrices]:
        h, saved = x, {}
        for k in range(1, self.depth):
            h = saved[f"h{k}"] = ops.relu(ops.matmul(h, p[f"w{k}"]) + p[f"b{k}"])
        z = ops.matmul(h, p[f"w{self.depth}"]) + p[f"b{self.depth}"]
        if self.target == "values":
            error = z - y
            return ops.row_sum(error * error), saved | {"dz": 2 * error}
        shifted = z - ops.row_max(z)  # so that exp cannot overflow
        powers = ops.exp(shifted)
        total = ops.row_sum(powers)
        onehot = ops.if_equal(ops.column_index(self.outputs), y, 1, 0)
        return ops.log(total) - ops.row_sum(shifted * onehot), saved | {"dz": powers / total - onehot}

    def backward(self, ops: Ops, p: Matrices, x: Matrix, saved: Matrices, dloss: float) -> Matrices:
        dz = dloss * saved["dz"]
        grads: Matrices = {}
        for k in range(self.depth, 0, -1):
            h = saved[f"h{k - 1}"] if k > 1 else x
            grads |= {f"b{k}": ops.column_sum(dz), f"w{k}": ops.matmul(h.T, dz)}
            if k > 1:
                dz = ops.if_positive(h, ops.matmul(dz, p[f"w{k}"].T), 0)
        return grads

    def residuals(self, saved: Matrices) -> Matrix:
        return saved["dz"] if self.target == "labels" else 0.5 * saved["dz"]

    def _teach(self, task: np.random.Generator, x: np.ndarray) -> np.ndarray:
        """A linear teacher: a second copy of a large perceptron would cost as much memory as the first."""
        scores = x @ self._directions(task, self.n, self.outputs)
        return scores.argmax(1) if self.target == "labels" else scores

    def __repr__(self) -> str:
        return f"mlp {self.name}" + ("" if self.target == "labels" else " (squared loss)")
