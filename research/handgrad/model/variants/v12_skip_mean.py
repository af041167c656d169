from handgrad import Matrices, Matrix, Network, Ops, Saved, Shapes


class SkipMean(Network):
    """The mean of the hidden layer's H inputs skips the sigmoid and is added to the output.

    z = x w1 + b1                   dout = 2 (out − y) / B
    h = σ(z)                        dw2 = hᵀ dout       db2 = Σ dout
    out = h w2 + b2 + mean(z)       dz = dout (w2ᵀ ⊙ h (1 − h) + 1/H)
                                    dw1 = xᵀ dz         db1 = Σ dz
    """

    def shapes(self, n: int) -> Shapes:
        hidden = n // 16
        return {"w1": (n, hidden), "b1": (hidden,), "w2": (hidden, 1), "b2": (1,)}

    def predict(self, f: Ops, p: Matrices, x: Matrix) -> Matrix:
        z = x @ p["w1"] + p["b1"]
        return f.sigmoid(z) @ p["w2"] + p["b2"] + f.row_sum(z) / z.shape[1]

    def forward(self, ops: Ops, p: Matrices, x: Matrix, y: Matrix) -> tuple[Matrix, Saved]:
        z = x @ p["w1"] + p["b1"]
        h = ops.sigmoid(z)
        error = h @ p["w2"] + ops.row_sum(z * (1 / z.shape[1])) + p["b2"] - y
        return error**2, (h, error)

    def backward(self, ops: Ops, p: Matrices, x: Matrix, saved: Saved, dloss: Matrix) -> Matrices:
        h, error = saved
        dout = 2 * dloss * error
        dz = dout * (p["w2"].T * h * (1 - h) + 1 / h.shape[1])
        return {"w1": x.T @ dz, "b1": ops.column_sum(dz), "w2": h.T @ dout, "b2": ops.column_sum(dout)}
