from handgrad import Matrices, Matrix, Network, Ops, Saved, Shapes


class TwoBranches(Network):
    """One branch takes the sigmoid after its layer, the other before. Write w3 = [u; v] and s = σ(x).

    The second branch is linear into one output, so (s w2 + b2) v = s (w2 v) + b2 v: a matrix-vector product in place
    of a matmul, and a weight gradient of rank one. That halves the arithmetic.

    h = σ(x w1 + b1)                        dout = 2 (out − y) / B      t = sᵀ dout
    out = h u + s (w2 v) + b2 v + b3        du = hᵀ dout                dv = w2ᵀ t + b2 Σ dout      db3 = Σ dout
                                            dw2 = t vᵀ                  db2 = v Σ dout
                                            dz = dout uᵀ ⊙ h (1 − h)
                                            dw1 = xᵀ dz                 db1 = Σ dz
    """

    def shapes(self, n: int) -> Shapes:
        hidden = n // 8
        branches = {"w1": (n, hidden), "b1": (hidden,), "w2": (n, hidden), "b2": (hidden,)}
        return branches | {"w3": (2 * hidden, 1), "b3": (1,)}

    def predict(self, f: Ops, p: Matrices, x: Matrix) -> Matrix:
        first, second = f.sigmoid(x @ p["w1"] + p["b1"]), f.sigmoid(x) @ p["w2"] + p["b2"]
        return f.join(first, second) @ p["w3"] + p["b3"]

    def forward(self, ops: Ops, p: Matrices, x: Matrix, y: Matrix) -> tuple[Matrix, Saved]:
        u, v = p["w3"][: self.n // 8], p["w3"][self.n // 8 :]
        s = ops.sigmoid(x)
        q = s @ (p["w2"] @ v)
        h = ops.sigmoid(x @ p["w1"] + p["b1"])
        error = h @ u + p["b2"] @ v + q + p["b3"] - y
        return error**2, (u, v, s, h, error)

    def backward(self, ops: Ops, p: Matrices, x: Matrix, saved: Saved, dloss: Matrix) -> Matrices:
        u, v, s, h, error = saved
        dout = 2 * dloss * error
        dz = dout @ u.T * h * (1 - h)
        db3, t = ops.column_sum(dout), s.T @ dout
        grads = {"w1": x.T @ dz, "b1": ops.column_sum(dz), "w2": t @ v.T, "b2": db3 * v.T, "b3": db3}
        du, dv = h.T @ dout, (t.T @ p["w2"] + db3 * p["b2"]).T
        return grads | {"w3": ops.join(du, dv, axis=0)}
