"""`handgrad.Layer`: the class that every layer subclasses, and the type of what `handgrad.layer` returns."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from handgrad.errors import checked_seed, whole_number
from handgrad.model.ir import Value
from handgrad.model.network import Network, Saved
from handgrad.model.ops import Matrices, Matrix, Ops


class Layer(Network):
    """A block for a larger model. A subclass gives `shapes`, `predict`, `forward` and `backward`, as for a network.

    Its `forward` gives the outputs in place of a loss, and its `backward` takes their gradient and gives that of `x`.

    With `target = "labels"`, the layer is a loss. `predict` then gives the scores of the classes, `forward` also takes
    the labels `y` and gives each row's loss [B, 1], and `dout` is each row's weight in the mean.

    To the tools that check and count, a layer is the network whose loss is Σ out ⊙ y / B. The gradient of that loss
    is the layer's backward pass with dout = y / B.
    """

    target: Literal["values", "labels"] = "values"
    frozen: tuple[str, ...] = ()  # the parameters that are not trained, and have no gradient

    if TYPE_CHECKING:  # a loss's forward also takes y
        forward: Any
        backward: Any
    else:

        def forward(self, ops: Ops, p: Matrices, x: Matrix) -> tuple[Matrix, Saved]:
            """The outputs [B, outputs], and whatever `backward` is to get as `saved`. Only that is kept in memory."""
            raise NotImplementedError

        def backward(self, ops: Ops, p: Matrices, x: Matrix, saved: Saved, dout: Matrix) -> tuple[Matrix, Matrices]:
            """The gradient of `x`, and a dict with that of each parameter that is not frozen."""
            raise NotImplementedError

    def loss(self, f: Ops, p: Matrices, x: Matrix, y: Matrix) -> Matrix:
        out = self.predict(f, p, x)
        return f.cross_entropy(out, y) if self.target == "labels" else f.mean_sum(out * y)

    def sample(self, batch: int = 256, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
        """Random rows `x`, with a random `dout`, or for a loss with random labels."""
        batch, random = whole_number("batch", batch), np.random.default_rng([checked_seed(seed), 1])
        x = random.standard_normal((batch, self.n), np.float32)
        if self.is_loss:
            return x, random.integers(self.outputs, size=batch)
        return x, random.standard_normal((batch, self.outputs), np.float32)

    # All that follows is private, and only a traced layer has it.

    @property
    def is_loss(self) -> bool:
        return self.target == "labels"

    @property
    def derived_out(self) -> Value:
        """The outputs in the derivation, whose loss for a row is Σ out ⊙ y. A layer that is a loss has none."""
        assert self.traced.derivation and not self.is_loss
        return self.traced.derivation.outputs["loss"].args[0].args[0]

    @property
    def differentiable(self) -> tuple[str, ...]:
        """The inputs that have a gradient: x, and the parameters that are not frozen."""
        return ("x", *(name for name in self.shapes if name not in self.traced.frozen))
