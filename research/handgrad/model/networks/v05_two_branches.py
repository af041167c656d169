from handgrad.model.networks.base import Shapes, layer
from handgrad.model.networks.plain import Array, Arrays, Plain
from handgrad.model.networks.variant import Variant
from handgrad.model.ops import Matrices, Matrix, Ops


class TwoBranches(Variant):
    """One branch takes the sigmoid after its layer, the other before. Write w3 = [u; v] and s = σ(x).

    The second branch is linear into one output, so (s w2 + b2) v = s (w2 v) + b2 v: a matrix-vector product in place
    of a matmul, and a weight gradient of rank one. That halves the arithmetic.

    h = σ(x w1 + b1)                        dout = 2 (out − y) / B      t = sᵀ dout
    out = h u + s (w2 v) + b2 v + b3        du = hᵀ dout                dv = w2ᵀ t + b2 Σ dout      db3 = Σ dout
                                            dw2 = t vᵀ                  db2 = v Σ dout
                                            dz = dout uᵀ ⊙ h (1 − h)
                                            dw1 = xᵀ dz                 db1 = Σ dz
    """

    number = 5
    formula = "FC3([σ(FC1 x), FC2(σ x)])"
    narrowing = 8
    output_bias = "b3"

    @property
    def shapes(self) -> Shapes:
        return layer(1, self.n, self.hidden) | layer(2, self.n, self.hidden) | layer(3, 2 * self.hidden, 1)

    def predict(self, f: Plain, p: Arrays, x: Array) -> Array:
        first = f.sigmoid(f.linear(x, p["w1"], p["b1"]))
        second = f.linear(f.sigmoid(x), p["w2"], p["b2"])
        return f.linear(f.join(first, second), p["w3"], p["b3"])

    def forward(self, ops: Ops, p: Matrices, x: Matrix, y: Matrix) -> tuple[Matrix, Matrices]:
        u, v = p["w3"][: self.hidden].T, p["w3"][self.hidden :].T
        s = ops.sigmoid(x)
        second = ops.row_sum(s * ops.row_sum(p["w2"] * v).T)
        h = ops.sigmoid(ops.matmul(x, p["w1"]) + p["b1"])
        error = ops.row_sum(h * u + p["b2"] * v) + second + p["b3"] - y
        return error * error, {"s": s, "h": h, "error": error}

    def backward(self, ops: Ops, p: Matrices, x: Matrix, saved: Matrices, dloss: float) -> Matrices:
        u, v = p["w3"][: self.hidden].T, p["w3"][self.hidden :].T
        h = saved["h"]
        dout = 2 * dloss * saved["error"]
        dz = dout * u * h * (1 - h)
        db3 = ops.column_sum(dout)
        t = ops.column_sum(saved["s"] * dout).T
        return {
            "w1": ops.matmul(x.T, dz),
            "b1": ops.column_sum(dz),
            "w2": t * v,
            "b2": db3 * v,
            "w3": ops.join(ops.column_sum(h * dout), ops.column_sum(p["w2"] * t) + db3 * p["b2"]).T,
            "b3": db3,
        }
