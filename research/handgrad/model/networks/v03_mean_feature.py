from handgrad.model.networks.base import Shapes, layer
from handgrad.model.networks.plain import Array, Arrays, Plain
from handgrad.model.networks.variant import Variant
from handgrad.model.ops import Matrices, Matrix, Ops


class MeanFeature(Variant):
    """The mean of the row joins the hidden layer as one more feature. Write w2 = [u; c].

    h = σ(x w1 + b1)                dout = 2 (out − y) / B
    out = h u + mean(x) c + b2      du = hᵀ dout        dc = Σ mean(x) dout     db2 = Σ dout
                                    dz = dout uᵀ ⊙ h (1 − h)
                                    dw1 = xᵀ dz         db1 = Σ dz
    """

    number = 3
    formula = "FC2([σ(FC1 x), mean(x)])"
    narrowing = 8

    @property
    def shapes(self) -> Shapes:
        return layer(1, self.n, self.hidden) | layer(2, self.hidden + 1, 1)

    def predict(self, f: Plain, p: Arrays, x: Array) -> Array:
        h = f.sigmoid(f.linear(x, p["w1"], p["b1"]))
        return f.linear(f.join(h, x.mean(1)[:, None]), p["w2"], p["b2"])

    def forward(self, ops: Ops, p: Matrices, x: Matrix, y: Matrix) -> tuple[Matrix, Matrices]:
        u, c = p["w2"][:-1].T, p["w2"][-1:]
        mean = ops.row_sum(x) * (1 / self.n)
        h = ops.sigmoid(ops.matmul(x, p["w1"]) + p["b1"])
        error = ops.row_sum(h * u) + mean * c + p["b2"] - y
        return error * error, {"h": h, "mean": mean, "error": error}

    def backward(self, ops: Ops, p: Matrices, x: Matrix, saved: Matrices, dloss: float) -> Matrices:
        h, u = saved["h"], p["w2"][:-1].T
        dout = 2 * dloss * saved["error"]
        dz = dout * u * h * (1 - h)
        return {
            "w1": ops.matmul(x.T, dz),
            "b1": ops.column_sum(dz),
            "w2": ops.join(ops.column_sum(h * dout), ops.column_sum(saved["mean"] * dout)).T,
            "b2": ops.column_sum(dout),
        }
