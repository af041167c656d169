"""`handgrad.Network`. It shares nothing with the package's own networks, so a subclass may use any other name."""

from typing import Any, ClassVar


class Network:
    """A network of your own: a subclass gives `shapes`, `predict`, `forward` and `backward`.

    `x` is [B, n], one sample a row, and `p` holds the parameters, with a vector as one row. The methods run on
    placeholders, so they compute with `f` or `ops` and with operators, and never look at a value.
    """

    target: ClassVar[str] = "values"  # of y [B, outputs]; or "labels", for classes; or "input", to reproduce x
    n: ClassVar[int | None] = None  # the width of x, if only one will do

    def shapes(self, n: int) -> dict[str, tuple[int, ...]]:
        """Each parameter's shape: (rows, columns), or (length,) for a vector."""
        raise NotImplementedError

    def predict(self, f: Any, p: dict[str, Any], x: Any) -> Any:
        """The outputs [B, outputs], by the plain formula. For classes they are the scores before the softmax."""
        raise NotImplementedError

    def loss(self, f: Any, p: dict[str, Any], x: Any, y: Any) -> Any:
        """The plain loss, which autodiff differentiates: mean cross-entropy for classes, or else Σ (out − y)² / B."""
        out = self.predict(f, p, x)
        if self.target == "labels":
            return f.cross_entropy(out, y)
        return f.mean_squares(out - (x if self.target == "input" else y))

    def forward(self, ops: Any, p: dict[str, Any], x: Any, y: Any) -> tuple[Any, Any]:
        """Each row's loss [B, 1], and whatever `backward` is to get as `saved`."""
        raise NotImplementedError

    def backward(self, ops: Any, p: dict[str, Any], x: Any, saved: Any, dloss: Any) -> dict[str, Any]:
        """For each parameter, the gradient of `dloss` times the sum of the rows' losses."""
        raise NotImplementedError
