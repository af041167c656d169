from handgrad import Matrices, Matrix, Network, Ops, Saved, Shapes


class TiedHead(Network):
    """FC2 is used twice: on the first columns of x, and as the head. Write a = x[:, :n/8+1] and w2 = [u; c].

    h = σ(x w1 + b1)            dout = 2 (out − y) / B
    q = σ(a w2 + b2)            dr = dout c q (1 − q)
    out = h u + q c + b2        dw2 = [h, q]ᵀ dout + aᵀ dr      db2 = Σ (dout + dr)
                                dz = dout uᵀ ⊙ h (1 − h)
                                dw1 = xᵀ dz                     db1 = Σ dz
    """

    def shapes(self, n: int) -> Shapes:
        hidden = n // 8
        return {"w1": (n, hidden), "b1": (hidden,), "w2": (hidden + 1, 1), "b2": (1,)}

    def predict(self, f: Ops, p: Matrices, x: Matrix) -> Matrix:
        h, q = f.sigmoid(x @ p["w1"] + p["b1"]), f.sigmoid(x[:, : self.n // 8 + 1] @ p["w2"] + p["b2"])
        return f.join(h, q) @ p["w2"] + p["b2"]

    def forward(self, ops: Ops, p: Matrices, x: Matrix, y: Matrix) -> tuple[Matrix, Saved]:
        u, c, hidden = p["w2"][:-1], p["w2"][-1:], self.n // 8
        a, last = x[:, :hidden], x[:, hidden : hidden + 1]  # a is cut as w2 is, to be as wide as h
        h = ops.sigmoid(x @ p["w1"] + p["b1"])
        q = ops.sigmoid(a @ u + last @ c + p["b2"])
        error = h @ u + q @ c + p["b2"] - y
        return error**2, (u, c, a, last, h, q, error)

    def backward(self, ops: Ops, p: Matrices, x: Matrix, saved: Saved, dloss: Matrix) -> Matrices:
        u, c, a, last, h, q, error = saved
        dout = 2 * dloss * error
        dr = dout @ c.T * q * (1 - q)
        dz = dout @ u.T * h * (1 - h)
        dw1, db1 = x.T @ dz, ops.column_sum(dz)
        du, dc = h.T @ dout + a.T @ dr, q.T @ dout + last.T @ dr
        return {"w1": dw1, "b1": db1, "w2": ops.join(du, dc, axis=0), "b2": ops.column_sum(dout + dr)}
