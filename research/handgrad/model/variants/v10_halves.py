from handgrad import HandgradError, Matrices, Matrix, Network, Ops, Saved, Shapes


class Halves(Network):
    """FC1 serves both halves of the row, x = [l, r]. Write w2 = [u; v].

    h = σ(l w1 + b1)            dout = 2 (out − y) / B
    k = relu(r w1 + b1)         du = hᵀ dout        dv = kᵀ dout        db2 = Σ dout
    out = h u + k v + b2        dl = dout uᵀ ⊙ h (1 − h)
                                dr = dout vᵀ where k > 0, else 0
                                dw1 = lᵀ dl + rᵀ dr                     db1 = Σ (dl + dr)
    """

    def shapes(self, n: int) -> Shapes:
        if n % 2:
            raise HandgradError("n must be even")
        hidden = n // 16
        return {"w1": (n // 2, hidden), "b1": (hidden,), "w2": (2 * hidden, 1), "b2": (1,)}

    def predict(self, f: Ops, p: Matrices, x: Matrix) -> Matrix:
        h = f.sigmoid(x[:, : self.n // 2] @ p["w1"] + p["b1"])
        k = f.relu(x[:, self.n // 2 :] @ p["w1"] + p["b1"])
        return f.join(h, k) @ p["w2"] + p["b2"]

    def forward(self, ops: Ops, p: Matrices, x: Matrix, y: Matrix) -> tuple[Matrix, Saved]:
        u, v = p["w2"][: self.n // 16], p["w2"][self.n // 16 :]
        left, right = x[:, : self.n // 2], x[:, self.n // 2 :]
        h, k = ops.sigmoid(left @ p["w1"] + p["b1"]), ops.relu(right @ p["w1"] + p["b1"])
        error = h @ u + k @ v + p["b2"] - y
        return error**2, (u, v, left, right, h, k, error)

    def backward(self, ops: Ops, p: Matrices, x: Matrix, saved: Saved, dloss: Matrix) -> Matrices:
        u, v, left, right, h, k, error = saved
        dout = 2 * dloss * error
        dl, dr = dout @ u.T * h * (1 - h), ops.if_positive(k, dout @ v.T, 0)
        dw1, db1 = left.T @ dl + right.T @ dr, ops.column_sum(dl + dr)
        return {"w1": dw1, "b1": db1, "w2": ops.join(h.T @ dout, k.T @ dout, axis=0), "b2": ops.column_sum(dout)}
