from handgrad import Matrices, Matrix, Network, Ops, Saved, Shapes


class TiedBranches(Network):
    """FC1 is used twice: before a sigmoid and after one. Write w2 = [u; v] and s = σ(x).

    The second use is linear into one output, so (s w1 + b1) v = s (w1 v) + b1 v: a matrix-vector product in place of
    a matmul, and a term of rank one in dw1. That halves the arithmetic.

    h = σ(x w1 + b1)                        dout = 2 (out − y) / B      t = sᵀ dout
    out = h u + s (w1 v) + b1 v + b2        du = hᵀ dout                dv = w1ᵀ t + b1 Σ dout      db2 = Σ dout
                                            dz = dout uᵀ ⊙ h (1 − h)
                                            dw1 = xᵀ dz + t vᵀ          db1 = Σ dz + v Σ dout
    """

    def shapes(self, n: int) -> Shapes:
        hidden = n // 8
        return {"w1": (n, hidden), "b1": (hidden,), "w2": (2 * hidden, 1), "b2": (1,)}

    def predict(self, f: Ops, p: Matrices, x: Matrix) -> Matrix:
        first, second = f.sigmoid(x @ p["w1"] + p["b1"]), f.sigmoid(x) @ p["w1"] + p["b1"]
        return f.join(first, second) @ p["w2"] + p["b2"]

    def forward(self, ops: Ops, p: Matrices, x: Matrix, y: Matrix) -> tuple[Matrix, Saved]:
        u, v = p["w2"][: self.n // 8], p["w2"][self.n // 8 :]
        s = ops.sigmoid(x)
        q = s @ (p["w1"] @ v)
        h = ops.sigmoid(x @ p["w1"] + p["b1"])
        error = h @ u + p["b1"] @ v + q + p["b2"] - y
        return error**2, (u, v, s, h, error)

    def backward(self, ops: Ops, p: Matrices, x: Matrix, saved: Saved, dloss: Matrix) -> Matrices:
        u, v, s, h, error = saved
        dout = 2 * dloss * error
        dz = dout @ u.T * h * (1 - h)
        db2, t = ops.column_sum(dout), s.T @ dout
        r = t @ v.T
        dw1, db1 = x.T @ dz + r, ops.column_sum(dz) + db2 * v.T
        du, dv = h.T @ dout, (t.T @ p["w1"] + db2 * p["b1"]).T
        return {"w1": dw1, "b1": db1, "w2": ops.join(du, dv, axis=0), "b2": db2}
