from handgrad import HandgradError, Matrices, Matrix, Network, Ops, Saved, Shapes


class OwnGroups(Network):
    """Each of the m groups has a unit of its own.

    h_k = σ(x_k · w1[k] + b1[k])    dout = 2 (out − y) / B
    out = h w0 + b0                 dw0 = hᵀ dout           db0 = Σ dout
                                    dz = dout w0ᵀ ⊙ h (1 − h)
                                    dw1[k] = x_kᵀ dz_k      db1 = Σ dz

    A row's share of every gradient needs only that row, so a step can read x once.
    """

    def shapes(self, n: int, m: int = 32) -> Shapes:
        if n % m:
            raise HandgradError("m must divide n")
        return {"w1": (m, n // m), "b1": (m,), "w0": (m, 1), "b0": (1,)}

    def predict(self, f: Ops, p: Matrices, x: Matrix) -> Matrix:
        return f.sigmoid(f.group_dot(x, p["w1"]) + p["b1"]) @ p["w0"] + p["b0"]

    def forward(self, ops: Ops, p: Matrices, x: Matrix, y: Matrix) -> tuple[Matrix, Saved]:
        h = ops.sigmoid(ops.group_dot(x, p["w1"]) + p["b1"])
        error = h @ p["w0"] + p["b0"] - y
        return error**2, (h, error)

    def backward(self, ops: Ops, p: Matrices, x: Matrix, saved: Saved, dloss: Matrix) -> Matrices:
        h, error = saved
        dout = 2 * dloss * error
        dz = dout @ p["w0"].T * h * (1 - h)
        return {"w1": ops.group_outer(x, dz), "b1": ops.column_sum(dz), "w0": h.T @ dout, "b0": ops.column_sum(dout)}
