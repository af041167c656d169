from handgrad import Matrices, Matrix, Network, Ops, Saved, Shapes


class Autoencoder(Network):
    """An autoencoder: the target is x itself.

    h = relu(x w1 + b1)         dout = 2 (out − x) / B
    out = h w2 + b2             dw2 = hᵀ dout       db2 = Σ dout
                                dz = dout w2ᵀ where h > 0, else 0
                                dw1 = xᵀ dz         db1 = Σ dz
    """

    target = "input"

    def shapes(self, n: int) -> Shapes:
        hidden = n // 16
        return {"w1": (n, hidden), "b1": (hidden,), "w2": (hidden, n), "b2": (n,)}

    def predict(self, f: Ops, p: Matrices, x: Matrix) -> Matrix:
        return f.relu(x @ p["w1"] + p["b1"]) @ p["w2"] + p["b2"]

    def forward(self, ops: Ops, p: Matrices, x: Matrix, y: Matrix) -> tuple[Matrix, Saved]:
        h = ops.relu(x @ p["w1"] + p["b1"])
        error = h @ p["w2"] + p["b2"] - x
        return ops.row_sum(error**2), (h, error)

    def backward(self, ops: Ops, p: Matrices, x: Matrix, saved: Saved, dloss: Matrix) -> Matrices:
        h, error = saved
        dout = 2 * dloss * error
        dz = ops.if_positive(h, dout @ p["w2"].T, 0)
        return {"w1": x.T @ dz, "b1": ops.column_sum(dz), "w2": h.T @ dout, "b2": ops.column_sum(dout)}
