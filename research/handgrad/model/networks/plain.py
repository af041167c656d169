"""What a network's plain formula is written in. Autodiff differentiates that formula, which uses none of the ops.

This class serves NumPy. The JAX and PyTorch back ends subclass it, each with its own library's usual functions.
"""

from typing import Any, TypeAlias

import numpy as np

from handgrad.model import dropout

Array: TypeAlias = Any
Arrays: TypeAlias = dict[str, Array]


class Plain:
    xp: Any = np

    def __init__(self, keys: Any = None) -> None:
        """`keys` holds each dropout site's pair of keys, as uint32. With none, dropout is off, as in prediction."""
        self.keys = keys

    def linear(self, a: Array, w: Array, b: Array) -> Array:
        return a @ w + b

    def matmul(self, a: Array, w: Array) -> Array:
        return a @ w

    def exp(self, z: Array) -> Array:
        return self.xp.exp(z)

    def log(self, z: Array) -> Array:
        return self.xp.log(z)

    def abs(self, z: Array) -> Array:
        return abs(z)

    def if_positive(self, test: Array, then: Array, otherwise: Array) -> Array:
        return self.xp.where(test > 0, then, otherwise).astype(self.xp.result_type(test, then, otherwise))

    def row_sum(self, a: Array) -> Array:
        return a.sum(1)[:, None]

    def row_max(self, a: Array) -> Array:
        return a.max(1)[:, None]

    def column_sum(self, a: Array) -> Array:
        return a.sum(0)[None, :]

    def sigmoid(self, z: Array) -> Array:
        return 0.5 + 0.5 * self.xp.tanh(0.5 * z)

    def tanh(self, z: Array) -> Array:
        return self.xp.tanh(z)

    def relu(self, z: Array) -> Array:
        return self.xp.maximum(z, 0)

    def softsign(self, z: Array) -> Array:
        return z / (1 + abs(z))

    def join(self, *pieces: Array) -> Array:
        return self.xp.concatenate(pieces, 1)

    def reverse_rows(self, a: Array) -> Array:
        return self.xp.flip(a, (0,))

    def pad_columns(self, a: Array, zeros: int) -> Array:
        return self.xp.pad(a, ((0, 0), (0, zeros)))

    def arange(self, count: int) -> Array:
        return self.xp.arange(count)

    def dropout(self, a: Array, site: int, rate: float) -> Array:
        if self.keys is None:
            return a
        return self.xp.where(dropout.array_keep(self.xp, self.keys[site], a.shape, rate), a / (1 - rate), 0)

    def mean_squares(self, a: Array) -> Array:
        """Σ a² / B."""
        return (a * a).sum() / a.shape[0]

    def mean_sum(self, a: Array) -> Array:
        """Σ a / B."""
        return a.sum() / a.shape[0]

    def suggest_name(self, a: Array, name: str) -> None:
        """What a printed program may call `a`."""

    def cross_entropy(self, logits: Array, labels: Array) -> Array:
        shifted = logits - logits.max(1, keepdims=True)
        return (np.log(np.exp(shifted).sum(1)) - shifted[np.arange(len(labels)), labels]).mean()
