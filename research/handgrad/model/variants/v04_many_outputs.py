from handgrad import Matrices, Matrix, Network, Ops, Saved, Shapes


class ManyOutputs(Network):
    """Two layers and n/32 outputs.

    h = σ(x w1 + b1)            dout = 2 (out − y) / B
    out = h w2 + b2             dw2 = hᵀ dout       db2 = Σ dout
                                dz = dout w2ᵀ ⊙ h (1 − h)
                                dw1 = xᵀ dz         db1 = Σ dz
    """

    def shapes(self, n: int) -> Shapes:
        hidden, outputs = n // 8, n // 32
        return {"w1": (n, hidden), "b1": (hidden,), "w2": (hidden, outputs), "b2": (outputs,)}

    def predict(self, f: Ops, p: Matrices, x: Matrix) -> Matrix:
        return f.sigmoid(x @ p["w1"] + p["b1"]) @ p["w2"] + p["b2"]

    def forward(self, ops: Ops, p: Matrices, x: Matrix, y: Matrix) -> tuple[Matrix, Saved]:
        h = ops.sigmoid(x @ p["w1"] + p["b1"])
        error = h @ p["w2"] + p["b2"] - y
        return ops.row_sum(error**2), (h, error)

    def backward(self, ops: Ops, p: Matrices, x: Matrix, saved: Saved, dloss: Matrix) -> Matrices:
        h, error = saved
        dout = 2 * dloss * error
        dw2 = h.T @ dout  # before dw1, so that h need not outlive dz
        dz = dout @ p["w2"].T * h * (1 - h)
        return {"w1": x.T @ dz, "b1": ops.column_sum(dz), "w2": dw2, "b2": ops.column_sum(dout)}
