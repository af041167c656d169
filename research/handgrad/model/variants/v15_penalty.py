from handgrad import Matrices, Matrix, Network, Ops, Saved, Shapes


class Penalty(Network):
    """The loss gains Σ h² / B, which reaches h by a second path.

    h = σ(x w1 + b1)        dout = 2 (out − y) / B
    out = h w2 + b2         dw2 = hᵀ dout       db2 = Σ dout
                            dz = (dout w2ᵀ + 2 h / B) ⊙ h (1 − h)
                            dw1 = xᵀ dz         db1 = Σ dz
    """

    def shapes(self, n: int) -> Shapes:
        hidden = n // 16
        return {"w1": (n, hidden), "b1": (hidden,), "w2": (hidden, 1), "b2": (1,)}

    def predict(self, f: Ops, p: Matrices, x: Matrix) -> Matrix:
        return f.sigmoid(x @ p["w1"] + p["b1"]) @ p["w2"] + p["b2"]

    def loss(self, f: Ops, p: Matrices, x: Matrix, y: Matrix) -> Matrix:
        return f.mean_squares(self.predict(f, p, x) - y) + f.mean_squares(f.sigmoid(x @ p["w1"] + p["b1"]))

    def forward(self, ops: Ops, p: Matrices, x: Matrix, y: Matrix) -> tuple[Matrix, Saved]:
        h = ops.sigmoid(x @ p["w1"] + p["b1"])
        error = h @ p["w2"] + p["b2"] - y
        return error**2 + ops.row_sum(h**2), (h, error)

    def backward(self, ops: Ops, p: Matrices, x: Matrix, saved: Saved, dloss: Matrix) -> Matrices:
        h, error = saved
        dout = 2 * dloss * error
        dz = (dout @ p["w2"].T + 2 * dloss * h) * h * (1 - h)
        return {"w1": x.T @ dz, "b1": ops.column_sum(dz), "w2": h.T @ dout, "b2": ops.column_sum(dout)}
