from handgrad import HandgradError, Matrices, Matrix, Network, Ops, Saved, Shapes


class EvenOdd(Network):
    """The even columns e and the odd columns o of x each have a layer. Write w3 = [u; v].

    e and o are views: the matmuls take them from the rows of x, and neither is gathered in memory.

    h = σ(e w1 + b1)            dout = 2 (out − y) / B
    k = relu(o w2 + b2)         du = hᵀ dout        dv = kᵀ dout        db3 = Σ dout
    out = h u + k v + b3        de = dout uᵀ ⊙ h (1 − h)                dw1 = eᵀ de     db1 = Σ de
                                do = dout vᵀ where k > 0, else 0        dw2 = oᵀ do     db2 = Σ do
    """

    def shapes(self, n: int) -> Shapes:
        if n % 2:
            raise HandgradError("n must be even")
        hidden = n // 16
        branches = {"w1": (n // 2, hidden), "b1": (hidden,), "w2": (n // 2, hidden), "b2": (hidden,)}
        return branches | {"w3": (2 * hidden, 1), "b3": (1,)}

    def predict(self, f: Ops, p: Matrices, x: Matrix) -> Matrix:
        h, k = f.sigmoid(x[:, 0::2] @ p["w1"] + p["b1"]), f.relu(x[:, 1::2] @ p["w2"] + p["b2"])
        return f.join(h, k) @ p["w3"] + p["b3"]

    def forward(self, ops: Ops, p: Matrices, x: Matrix, y: Matrix) -> tuple[Matrix, Saved]:
        u, v = p["w3"][: self.n // 16], p["w3"][self.n // 16 :]
        h, k = ops.sigmoid(x[:, 0::2] @ p["w1"] + p["b1"]), ops.relu(x[:, 1::2] @ p["w2"] + p["b2"])
        error = h @ u + k @ v + p["b3"] - y
        return error**2, (u, v, h, k, error)

    def backward(self, ops: Ops, p: Matrices, x: Matrix, saved: Saved, dloss: Matrix) -> Matrices:
        u, v, h, k, error = saved
        dout = 2 * dloss * error
        deven, dodd = dout @ u.T * h * (1 - h), ops.if_positive(k, dout @ v.T, 0)
        grads = {"w1": x[:, 0::2].T @ deven, "w2": x[:, 1::2].T @ dodd}
        grads |= {"b1": ops.column_sum(deven), "b2": ops.column_sum(dodd)}
        return grads | {"w3": ops.join(h.T @ dout, k.T @ dout, axis=0), "b3": ops.column_sum(dout)}
