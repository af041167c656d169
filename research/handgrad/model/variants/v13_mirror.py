from handgrad import Matrices, Matrix, Network, Ops, Saved, Shapes


class Mirror(Network):
    """FC1 is used as it is, and with its rows reversed. Write w2 = [u; v].

    Fold x and w1 about their middles: x± = x[:, i] ± x[:, n−1−i] and w± = (w1[i] ± w1[n−1−i]) / 2, for i < ⌈n/2⌉.
    Then x w1 = x₊w₊ + x₋w₋ and x w1[::-1] = x₊w₊ − x₋w₋: two matmuls with half the K, so half the arithmetic.
    At odd n the middle column is doubled in x₊ and vanishes in x₋, so the middle row of w1 enters w₊ only once.

    h = σ(x₊w₊ + x₋w₋ + b1)     dout = 2 (out − y) / B
    k = σ(x₊w₊ − x₋w₋ + b1)     du = hᵀ dout        dv = kᵀ dout        db2 = Σ dout
    out = h u + k v + b2        dz1 = dout uᵀ ⊙ h (1 − h)               dz2 = dout vᵀ ⊙ k (1 − k)
                                dw± = x±ᵀ (dz1 ± dz2)                   db1 = Σ (dz1 + dz2)
                                dw1[i] = (dw₊[i] + dw₋[i]) / 2          dw1[n−1−i] = (dw₊[i] − dw₋[i]) / 2
    """

    def shapes(self, n: int) -> Shapes:
        hidden = n // 16
        return {"w1": (n, hidden), "b1": (hidden,), "w2": (2 * hidden, 1), "b2": (1,)}

    def predict(self, f: Ops, p: Matrices, x: Matrix) -> Matrix:
        h, k = f.sigmoid(x @ p["w1"] + p["b1"]), f.sigmoid(x @ p["w1"][::-1] + p["b1"])
        return f.join(h, k) @ p["w2"] + p["b2"]

    def forward(self, ops: Ops, p: Matrices, x: Matrix, y: Matrix) -> tuple[Matrix, Saved]:
        u, v = p["w2"][: self.n // 16], p["w2"][self.n // 16 :]
        half, pairs = (self.n + 1) // 2, self.n // 2
        left, right = x[:, :half], x[:, ::-1][:, :half]
        top, bottom = p["w1"][:half], ops.shift_rows(p["w1"][::-1][:pairs], 0, half)
        x_plus, x_minus = left + right, left - right
        w_plus, w_minus = 0.5 * (top + bottom), 0.5 * (top - bottom)
        even, odd = x_plus @ w_plus, x_minus @ w_minus
        h, k = ops.sigmoid(even + odd + p["b1"]), ops.sigmoid(even - odd + p["b1"])
        error = h @ u + k @ v + p["b2"] - y
        return error**2, (u, v, pairs, x_plus, x_minus, h, k, error)

    def backward(self, ops: Ops, p: Matrices, x: Matrix, saved: Saved, dloss: Matrix) -> Matrices:
        u, v, pairs, x_plus, x_minus, h, k, error = saved
        dout = 2 * dloss * error
        dz1, dz2 = dout @ u.T * h * (1 - h), dout @ v.T * k * (1 - k)
        deven, dodd = dz1 + dz2, dz1 - dz2
        dw_plus, dw_minus = x_plus.T @ deven, x_minus.T @ dodd
        dw1 = ops.join(0.5 * (dw_plus + dw_minus), 0.5 * (dw_plus[:pairs][::-1] - dw_minus[:pairs][::-1]), axis=0)
        db1, dw2 = ops.column_sum(deven), ops.join(h.T @ dout, k.T @ dout, axis=0)
        return {"w1": dw1, "b1": db1, "w2": dw2, "b2": ops.column_sum(dout)}
