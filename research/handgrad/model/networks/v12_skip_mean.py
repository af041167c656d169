from handgrad.model.networks.base import Shapes, layer
from handgrad.model.networks.plain import Array, Arrays, Plain
from handgrad.model.networks.variant import Variant
from handgrad.model.ops import Matrices, Matrix, Ops


class SkipMean(Variant):
    """The mean of the hidden layer's H inputs skips the sigmoid and is added to the output.

    z = x w1 + b1                   dout = 2 (out − y) / B
    h = σ(z)                        dw2 = hᵀ dout       db2 = Σ dout
    out = h w2 + b2 + mean(z)       dz = dout (w2ᵀ ⊙ h (1 − h) + 1/H)
                                    dw1 = xᵀ dz         db1 = Σ dz
    """

    number = 12
    formula = "FC2(σ z) + mean(z), z = FC1 x"
    reading = "The mean is taken before the sigmoid."
    narrowing = 16

    @property
    def shapes(self) -> Shapes:
        return layer(1, self.n, self.hidden) | layer(2, self.hidden, 1)

    def predict(self, f: Plain, p: Arrays, x: Array) -> Array:
        z = f.linear(x, p["w1"], p["b1"])
        return f.linear(f.sigmoid(z), p["w2"], p["b2"]) + z.mean(1)[:, None]

    def forward(self, ops: Ops, p: Matrices, x: Matrix, y: Matrix) -> tuple[Matrix, Matrices]:
        z = ops.matmul(x, p["w1"]) + p["b1"]
        h = ops.sigmoid(z)
        error = ops.row_sum(h * p["w2"].T + z * (1 / self.hidden)) + p["b2"] - y
        return error * error, {"h": h, "error": error}

    def backward(self, ops: Ops, p: Matrices, x: Matrix, saved: Matrices, dloss: float) -> Matrices:
        h = saved["h"]
        dout = 2 * dloss * saved["error"]
        dz = dout * (p["w2"].T * h * (1 - h) + 1 / self.hidden)
        return {
            "w1": ops.matmul(x.T, dz),
            "b1": ops.column_sum(dz),
            "w2": ops.column_sum(h * dout).T,
            "b2": ops.column_sum(dout),
        }
