from handgrad import HandgradError, Matrices, Matrix, Network, Ops, Saved, Shapes


class WeightedGroups(Network):
    """Each input has one weight, and each of the m groups is summed with no bias. Seen as [m, g], w1 has a row a group.

    h_k = σ(x_k · w1[k])        dout = 2 (out − y) / B
    out = h w2 + b2             dw2 = hᵀ dout       db2 = Σ dout
                                dz = dout w2ᵀ ⊙ h (1 − h)
                                dw1[k] = x_kᵀ dz_k

    A row's share of every gradient needs only that row, so a step can read x once.
    """

    m: int

    def shapes(self, n: int, m: int = 32) -> Shapes:
        if n % m:
            raise HandgradError("m must divide n")
        return {"w1": (n,), "w2": (m, 1), "b2": (1,)}

    def predict(self, f: Ops, p: Matrices, x: Matrix) -> Matrix:
        return f.sigmoid(f.group_dot(x, p["w1"].reshape(self.m, self.n // self.m))) @ p["w2"] + p["b2"]

    def forward(self, ops: Ops, p: Matrices, x: Matrix, y: Matrix) -> tuple[Matrix, Saved]:
        h = ops.sigmoid(ops.group_dot(x, p["w1"].reshape(self.m, self.n // self.m)))
        error = h @ p["w2"] + p["b2"] - y
        return error**2, (h, error)

    def backward(self, ops: Ops, p: Matrices, x: Matrix, saved: Saved, dloss: Matrix) -> Matrices:
        h, error = saved
        dout = 2 * dloss * error
        dz = dout @ p["w2"].T * h * (1 - h)
        return {"w1": ops.group_outer(x, dz), "w2": h.T @ dout, "b2": ops.column_sum(dout)}
