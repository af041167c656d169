from handgrad.model.networks.base import Shapes, layer
from handgrad.model.networks.plain import Array, Arrays, Plain
from handgrad.model.networks.variant import Variant
from handgrad.model.ops import Matrices, Matrix, Ops


class EvenOdd(Variant):
    """The even columns e and the odd columns o of x each have a layer. Write w3 = [u; v].

    e and o are views: the matmuls take them from the rows of x, and neither is gathered in memory.

    h = σ(e w1 + b1)            dout = 2 (out − y) / B
    k = relu(o w2 + b2)         du = hᵀ dout        dv = kᵀ dout        db3 = Σ dout
    out = h u + k v + b3        de = dout uᵀ ⊙ h (1 − h)                dw1 = eᵀ de     db1 = Σ de
                                do = dout vᵀ where k > 0, else 0        dw2 = oᵀ do     db2 = Σ do
    """

    number = 17
    formula = "FC3([σ(FC1(x[:, 0::2])), relu(FC2(x[:, 1::2]))])"
    narrowing = 16
    needs_even_n = True
    relu_biases = ("b2",)
    output_bias = "b3"

    @property
    def shapes(self) -> Shapes:
        half = self.n // 2
        return layer(1, half, self.hidden) | layer(2, half, self.hidden) | layer(3, 2 * self.hidden, 1)

    def predict(self, f: Plain, p: Arrays, x: Array) -> Array:
        h = f.sigmoid(f.linear(x[:, 0::2], p["w1"], p["b1"]))
        k = f.relu(f.linear(x[:, 1::2], p["w2"], p["b2"]))
        return f.linear(f.join(h, k), p["w3"], p["b3"])

    def forward(self, ops: Ops, p: Matrices, x: Matrix, y: Matrix) -> tuple[Matrix, Matrices]:
        u, v = p["w3"][: self.hidden].T, p["w3"][self.hidden :].T
        even, odd = ops.matmuls((x[:, 0::2], p["w1"]), (x[:, 1::2], p["w2"]))
        h, k = ops.sigmoid(even + p["b1"]), ops.relu(odd + p["b2"])
        error = ops.row_sum(h * u + k * v) + p["b3"] - y
        return error * error, {"h": h, "k": k, "error": error}

    def backward(self, ops: Ops, p: Matrices, x: Matrix, saved: Matrices, dloss: float) -> Matrices:
        u, v = p["w3"][: self.hidden].T, p["w3"][self.hidden :].T
        h, k = saved["h"], saved["k"]
        dout = 2 * dloss * saved["error"]
        deven, dodd = dout * u * h * (1 - h), ops.if_positive(k, dout * v, 0)
        dw1, dw2 = ops.matmuls((x[:, 0::2].T, deven), (x[:, 1::2].T, dodd))
        return {
            "w1": dw1,
            "b1": ops.column_sum(deven),
            "w2": dw2,
            "b2": ops.column_sum(dodd),
            "w3": ops.join(ops.column_sum(h * dout), ops.column_sum(k * dout)).T,
            "b3": ops.column_sum(dout),
        }
