from handgrad.model.networks.base import Shapes, layer
from handgrad.model.networks.plain import Array, Arrays, Plain
from handgrad.model.networks.variant import Variant
from handgrad.model.ops import Matrices, Matrix, Ops


class TiedHead(Variant):
    """FC2 is used twice: on the first columns of x, and as the head. Write a = x[:, :n/8+1] and w2 = [u; c].

    h = σ(x w1 + b1)            dout = 2 (out − y) / B
    q = σ(a w2 + b2)            dr = dout c q (1 − q)
    out = h u + q c + b2        dw2 = [h, q]ᵀ dout + aᵀ dr      db2 = Σ (dout + dr)
                                dz = dout uᵀ ⊙ h (1 − h)
                                dw1 = xᵀ dz                     db1 = Σ dz
    """

    number = 9
    formula = "FC2([σ(FC1 x), σ(FC2(x[:, :n/8+1]))])"
    narrowing = 8

    @property
    def shapes(self) -> Shapes:
        return layer(1, self.n, self.hidden) | layer(2, self.hidden + 1, 1)

    def predict(self, f: Plain, p: Arrays, x: Array) -> Array:
        h = f.sigmoid(f.linear(x, p["w1"], p["b1"]))
        q = f.sigmoid(f.linear(x[:, : self.hidden + 1], p["w2"], p["b2"]))
        return f.linear(f.join(h, q), p["w2"], p["b2"])

    def forward(self, ops: Ops, p: Matrices, x: Matrix, y: Matrix) -> tuple[Matrix, Matrices]:
        u, c = p["w2"][:-1].T, p["w2"][-1:]
        a, last = x[:, : self.hidden], x[:, self.hidden : self.hidden + 1]  # a is cut as w2 is, to be as wide as h
        h = ops.sigmoid(ops.matmul(x, p["w1"]) + p["b1"])
        q = ops.sigmoid(ops.row_sum(a * u) + last * c + p["b2"])
        error = ops.row_sum(h * u) + q * c + p["b2"] - y
        return error * error, {"h": h, "q": q, "error": error}

    def backward(self, ops: Ops, p: Matrices, x: Matrix, saved: Matrices, dloss: float) -> Matrices:
        u, c = p["w2"][:-1].T, p["w2"][-1:]
        a, last = x[:, : self.hidden], x[:, self.hidden : self.hidden + 1]
        h, q = saved["h"], saved["q"]
        dout = 2 * dloss * saved["error"]
        dr = dout * c * q * (1 - q)
        dz = dout * u * h * (1 - h)
        return {
            "w1": ops.matmul(x.T, dz),
            "b1": ops.column_sum(dz),
            "w2": ops.join(ops.column_sum(h * dout + a * dr), ops.column_sum(q * dout + last * dr)).T,
            "b2": ops.column_sum(dout + dr),
        }
