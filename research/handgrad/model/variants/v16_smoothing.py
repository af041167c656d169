from handgrad import Matrices, Matrix, Network, Ops, Saved, Shapes


class Smoothing(Network):
    """The second branch sees smooth(x)_i = x_i + x_{i+1} + x_{i+2}.

    Smoothing is linear, so smooth the weights and not the batch: smooth(x) w3 = x S, S[i] = w3[i] + w3[i−1] + w3[i−2].
    Both branches are then one matmul.

    h = σ(x [w1, S] + [b1, b3])     dout = 2 (out − y) / B
    out = h w2 + b2                 dw2 = hᵀ dout           db2 = Σ dout
                                    dz = dout w2ᵀ ⊙ h (1 − h)
                                    [dw1, dS] = xᵀ dz       [db1, db3] = Σ dz
                                    dw3[i] = dS[i] + dS[i+1] + dS[i+2]
    """

    def shapes(self, n: int) -> Shapes:
        hidden = n // 16
        branch = {"w3": (n, hidden), "b3": (hidden,)}
        return {"w1": (n, hidden), "b1": (hidden,), "w2": (2 * hidden, 1), "b2": (1,)} | branch

    def predict(self, f: Ops, p: Matrices, x: Matrix) -> Matrix:
        padded = f.join(x, 0 * x[:, :2])
        smooth = x + padded[:, 1:-1] + padded[:, 2:]
        return f.join(f.sigmoid(x @ p["w1"] + p["b1"]), f.sigmoid(smooth @ p["w3"] + p["b3"])) @ p["w2"] + p["b2"]

    def forward(self, ops: Ops, p: Matrices, x: Matrix, y: Matrix) -> tuple[Matrix, Saved]:
        smoothed = p["w3"] + ops.shift_rows(p["w3"], 1, self.n) + ops.shift_rows(p["w3"], 2, self.n)
        w, b = ops.join(p["w1"], smoothed), ops.join(p["b1"], p["b3"])
        h = ops.sigmoid(x @ w + b)
        error = h @ p["w2"] + p["b2"] - y
        return error**2, (h, error)

    def backward(self, ops: Ops, p: Matrices, x: Matrix, saved: Saved, dloss: Matrix) -> Matrices:
        h, error = saved
        dout = 2 * dloss * error
        dz = dout @ p["w2"].T * h * (1 - h)
        dw, db, hidden = x.T @ dz, ops.column_sum(dz), self.n // 16
        grads = {"w1": dw[:, :hidden], "b1": db[:, :hidden], "w2": h.T @ dout, "b2": ops.column_sum(dout)}
        dsmoothed = dw[:, hidden:]
        dw3 = dsmoothed + ops.shift_rows(dsmoothed, -1, self.n) + ops.shift_rows(dsmoothed, -2, self.n)
        return grads | {"w3": dw3, "b3": db[:, hidden:]}
