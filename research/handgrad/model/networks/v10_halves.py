from handgrad.model.networks.base import Shapes, layer
from handgrad.model.networks.plain import Array, Arrays, Plain
from handgrad.model.networks.variant import Variant
from handgrad.model.ops import Matrices, Matrix, Ops


class Halves(Variant):
    """FC1 serves both halves of the row, x = [l, r]. Write w2 = [u; v].

    h = σ(l w1 + b1)            dout = 2 (out − y) / B
    k = relu(r w1 + b1)         du = hᵀ dout        dv = kᵀ dout        db2 = Σ dout
    out = h u + k v + b2        dl = dout uᵀ ⊙ h (1 − h)
                                dr = dout vᵀ where k > 0, else 0
                                dw1 = lᵀ dl + rᵀ dr                     db1 = Σ (dl + dr)
    """

    number = 10
    formula = "FC2([σ(FC1(first half)), relu(FC1(second half))])"
    narrowing = 16
    needs_even_n = True
    relu_biases = ("b1",)

    @property
    def shapes(self) -> Shapes:
        return layer(1, self.n // 2, self.hidden) | layer(2, 2 * self.hidden, 1)

    def predict(self, f: Plain, p: Arrays, x: Array) -> Array:
        h = f.sigmoid(f.linear(x[:, : self.n // 2], p["w1"], p["b1"]))
        k = f.relu(f.linear(x[:, self.n // 2 :], p["w1"], p["b1"]))
        return f.linear(f.join(h, k), p["w2"], p["b2"])

    def forward(self, ops: Ops, p: Matrices, x: Matrix, y: Matrix) -> tuple[Matrix, Matrices]:
        u, v = p["w2"][: self.hidden].T, p["w2"][self.hidden :].T
        zl, zr = ops.matmuls((x[:, : self.n // 2], p["w1"]), (x[:, self.n // 2 :], p["w1"]))
        h, k = ops.sigmoid(zl + p["b1"]), ops.relu(zr + p["b1"])
        error = ops.row_sum(h * u + k * v) + p["b2"] - y
        return error * error, {"h": h, "k": k, "error": error}

    def backward(self, ops: Ops, p: Matrices, x: Matrix, saved: Matrices, dloss: float) -> Matrices:
        u, v = p["w2"][: self.hidden].T, p["w2"][self.hidden :].T
        h, k = saved["h"], saved["k"]
        dout = 2 * dloss * saved["error"]
        dl, dr = dout * u * h * (1 - h), ops.if_positive(k, dout * v, 0)
        from_left, from_right = ops.matmuls((x[:, : self.n // 2].T, dl), (x[:, self.n // 2 :].T, dr))
        return {
            "w1": from_left + from_right,
            "b1": ops.column_sum(dl + dr),
            "w2": ops.join(ops.column_sum(h * dout), ops.column_sum(k * dout)).T,
            "b2": ops.column_sum(dout),
        }
