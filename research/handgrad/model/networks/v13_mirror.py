from handgrad.model.networks.base import Shapes, layer
from handgrad.model.networks.plain import Array, Arrays, Plain
from handgrad.model.networks.variant import Variant
from handgrad.model.ops import Matrices, Matrix, Ops


class Mirror(Variant):
    """FC1 is used as it is, and with its rows reversed. Write w2 = [u; v].

    Fold x and w1 about their middles: x± = x[:, i] ± x[:, n−1−i] and w± = (w1[i] ± w1[n−1−i]) / 2, for i < ⌈n/2⌉.
    Then x w1 = x₊w₊ + x₋w₋ and x w1[::-1] = x₊w₊ − x₋w₋: two matmuls of half the depth, so half the arithmetic.
    At odd n the middle column is doubled in x₊ and vanishes in x₋, so the middle row of w1 enters w₊ only once.

    h = σ(x₊w₊ + x₋w₋ + b1)     dout = 2 (out − y) / B
    k = σ(x₊w₊ − x₋w₋ + b1)     du = hᵀ dout        dv = kᵀ dout        db2 = Σ dout
    out = h u + k v + b2        dh = dout uᵀ ⊙ h (1 − h)                dk = dout vᵀ ⊙ k (1 − k)
                                dw± = x±ᵀ (dh ± dk)                     db1 = Σ (dh + dk)
                                dw1[i] = (dw₊[i] + dw₋[i]) / 2          dw1[n−1−i] = (dw₊[i] − dw₋[i]) / 2
    """

    number = 13
    formula = "FC2([σ(FC1 x), σ(x @ w1[::-1] + b1)])"
    narrowing = 16

    @property
    def shapes(self) -> Shapes:
        return layer(1, self.n, self.hidden) | layer(2, 2 * self.hidden, 1)

    def predict(self, f: Plain, p: Arrays, x: Array) -> Array:
        h = f.sigmoid(f.linear(x, p["w1"], p["b1"]))
        k = f.sigmoid(f.linear(x, f.reverse_rows(p["w1"]), p["b1"]))
        return f.linear(f.join(h, k), p["w2"], p["b2"])

    def forward(self, ops: Ops, p: Matrices, x: Matrix, y: Matrix) -> tuple[Matrix, Matrices]:
        u, v = p["w2"][: self.hidden].T, p["w2"][self.hidden :].T
        half, pairs = (self.n + 1) // 2, self.n // 2
        left, right = x[:, :half], x[:, ::-1][:, :half]
        top, bottom = p["w1"][:half], ops.shift_rows(p["w1"][::-1][:pairs], 0, half)
        x_plus, x_minus = left + right, left - right
        w_plus, w_minus = 0.5 * (top + bottom), 0.5 * (top - bottom)
        even, odd = ops.matmuls((x_plus, w_plus), (x_minus, w_minus))
        h, k = ops.sigmoid(even + odd + p["b1"]), ops.sigmoid(even - odd + p["b1"])
        error = ops.row_sum(h * u + k * v) + p["b2"] - y
        return error * error, {"x_plus": x_plus, "x_minus": x_minus, "h": h, "k": k, "error": error}

    def backward(self, ops: Ops, p: Matrices, x: Matrix, saved: Matrices, dloss: float) -> Matrices:
        u, v = p["w2"][: self.hidden].T, p["w2"][self.hidden :].T
        h, k, pairs = saved["h"], saved["k"], self.n // 2
        dout = 2 * dloss * saved["error"]
        dh, dk = dout * u * h * (1 - h), dout * v * k * (1 - k)
        deven, dodd = dh + dk, dh - dk
        plus, minus = ops.matmuls((saved["x_plus"].T, deven), (saved["x_minus"].T, dodd))
        return {
            "w1": ops.join(0.5 * (plus + minus), 0.5 * (plus[:pairs][::-1] - minus[:pairs][::-1]), axis=0),
            "b1": ops.column_sum(deven),
            "w2": ops.join(ops.column_sum(h * dout), ops.column_sum(k * dout)).T,
            "b2": ops.column_sum(dout),
        }
