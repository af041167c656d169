from handgrad import Matrices, Matrix, Network, Ops, Saved, Shapes


class MeanFeature(Network):
    """The mean of the row joins the hidden layer as one more feature. Write w2 = [u; c].

    h = σ(x w1 + b1)                dout = 2 (out − y) / B
    out = h u + mean(x) c + b2      du = hᵀ dout        dc = Σ mean(x) dout     db2 = Σ dout
                                    dz = dout uᵀ ⊙ h (1 − h)
                                    dw1 = xᵀ dz         db1 = Σ dz
    """

    def shapes(self, n: int) -> Shapes:
        hidden = n // 8
        return {"w1": (n, hidden), "b1": (hidden,), "w2": (hidden + 1, 1), "b2": (1,)}

    def predict(self, f: Ops, p: Matrices, x: Matrix) -> Matrix:
        return f.join(f.sigmoid(x @ p["w1"] + p["b1"]), f.row_sum(x) / self.n) @ p["w2"] + p["b2"]

    def forward(self, ops: Ops, p: Matrices, x: Matrix, y: Matrix) -> tuple[Matrix, Saved]:
        u, c = p["w2"][:-1], p["w2"][-1:]
        mean = ops.row_sum(x) * (1 / self.n)
        h = ops.sigmoid(x @ p["w1"] + p["b1"])
        error = h @ u + mean @ c + p["b2"] - y
        return error**2, (u, h, mean, error)

    def backward(self, ops: Ops, p: Matrices, x: Matrix, saved: Saved, dloss: Matrix) -> Matrices:
        u, h, mean, error = saved
        dout = 2 * dloss * error
        dz = dout @ u.T * h * (1 - h)
        dw1, db1 = x.T @ dz, ops.column_sum(dz)
        return {"w1": dw1, "b1": db1, "w2": ops.join(h.T @ dout, mean.T @ dout, axis=0), "b2": ops.column_sum(dout)}
