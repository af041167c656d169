from handgrad.model.networks.base import Shapes, layer
from handgrad.model.networks.plain import Array, Arrays, Plain
from handgrad.model.networks.variant import Variant
from handgrad.model.ops import Matrices, Matrix, Ops


class Penalty(Variant):
    """The loss gains Σ h² / B, which reaches h by a second path.

    h = σ(x w1 + b1)        dout = 2 (out − y) / B
    out = h w2 + b2         dw2 = hᵀ dout       db2 = Σ dout
                            dz = (dout w2ᵀ + 2 h / B) ⊙ h (1 − h)
                            dw1 = xᵀ dz         db1 = Σ dz
    """

    number = 15
    formula = "FC2(h), h = σ(FC1 x); the loss gains Σ h² / B"
    reading = "The penalty is averaged over rows, like the loss."
    narrowing = 16

    @property
    def shapes(self) -> Shapes:
        return layer(1, self.n, self.hidden) | layer(2, self.hidden, 1)

    def predict(self, f: Plain, p: Arrays, x: Array) -> Array:
        return f.linear(f.sigmoid(f.linear(x, p["w1"], p["b1"])), p["w2"], p["b2"])

    def loss(self, f: Plain, p: Arrays, x: Array, y: Array) -> Array:
        h = f.sigmoid(f.linear(x, p["w1"], p["b1"]))
        return f.mean_squares(f.linear(h, p["w2"], p["b2"]) - y) + f.mean_squares(h)

    def forward(self, ops: Ops, p: Matrices, x: Matrix, y: Matrix) -> tuple[Matrix, Matrices]:
        h = ops.sigmoid(ops.matmul(x, p["w1"]) + p["b1"])
        error = ops.row_sum(h * p["w2"].T) + p["b2"] - y
        return error * error + ops.row_sum(h * h), {"h": h, "error": error}

    def backward(self, ops: Ops, p: Matrices, x: Matrix, saved: Matrices, dloss: float) -> Matrices:
        h = saved["h"]
        dout = 2 * dloss * saved["error"]
        dz = (dout * p["w2"].T + 2 * dloss * h) * h * (1 - h)
        return {
            "w1": ops.matmul(x.T, dz),
            "b1": ops.column_sum(dz),
            "w2": ops.column_sum(h * dout).T,
            "b2": ops.column_sum(dout),
        }
