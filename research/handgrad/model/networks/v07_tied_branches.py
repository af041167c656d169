from handgrad.model.networks.base import Shapes, layer
from handgrad.model.networks.plain import Array, Arrays, Plain
from handgrad.model.networks.variant import Variant
from handgrad.model.ops import Matrices, Matrix, Ops


class TiedBranches(Variant):
    """FC1 is used twice: before a sigmoid and after one. Write w2 = [u; v] and s = σ(x).

    The second use is linear into one output, so (s w1 + b1) v = s (w1 v) + b1 v: a matrix-vector product in place of
    a matmul, and a term of rank one in dw1. That halves the arithmetic.

    h = σ(x w1 + b1)                        dout = 2 (out − y) / B      t = sᵀ dout
    out = h u + s (w1 v) + b1 v + b2        du = hᵀ dout                dv = w1ᵀ t + b1 Σ dout      db2 = Σ dout
                                            dz = dout uᵀ ⊙ h (1 − h)
                                            dw1 = xᵀ dz + t vᵀ          db1 = Σ dz + v Σ dout
    """

    number = 7
    formula = "FC2([σ(FC1 x), FC1(σ x)])"
    narrowing = 8

    @property
    def shapes(self) -> Shapes:
        return layer(1, self.n, self.hidden) | layer(2, 2 * self.hidden, 1)

    def predict(self, f: Plain, p: Arrays, x: Array) -> Array:
        first = f.sigmoid(f.linear(x, p["w1"], p["b1"]))
        second = f.linear(f.sigmoid(x), p["w1"], p["b1"])
        return f.linear(f.join(first, second), p["w2"], p["b2"])

    def forward(self, ops: Ops, p: Matrices, x: Matrix, y: Matrix) -> tuple[Matrix, Matrices]:
        u, v = p["w2"][: self.hidden].T, p["w2"][self.hidden :].T
        s = ops.sigmoid(x)
        second = ops.row_sum(s * ops.row_sum(p["w1"] * v).T)
        h = ops.sigmoid(ops.matmul(x, p["w1"]) + p["b1"])
        error = ops.row_sum(h * u + p["b1"] * v) + second + p["b2"] - y
        return error * error, {"s": s, "h": h, "error": error}

    def backward(self, ops: Ops, p: Matrices, x: Matrix, saved: Matrices, dloss: float) -> Matrices:
        u, v = p["w2"][: self.hidden].T, p["w2"][self.hidden :].T
        h = saved["h"]
        dout = 2 * dloss * saved["error"]
        dz = dout * u * h * (1 - h)
        db2 = ops.column_sum(dout)
        t = ops.column_sum(saved["s"] * dout).T
        second_use = t * v
        return {
            "w1": ops.matmul(x.T, dz) + second_use,
            "b1": ops.column_sum(dz) + db2 * v,
            "w2": ops.join(ops.column_sum(h * dout), ops.column_sum(p["w1"] * t) + db2 * p["b1"]).T,
            "b2": db2,
        }
