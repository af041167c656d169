from handgrad import HandgradError, Matrices, Matrix, Network, Ops, Saved, Shapes


class SharedGroups(Network):
    """One layer of one unit serves all m groups, so its gradient is a sum over the groups.

    h_k = σ(x_k w1 + b1)        dout = 2 (out − y) / B
    out = h w2 + b2             dw2 = hᵀ dout               db2 = Σ dout
                                dz = dout w2ᵀ ⊙ h (1 − h)
                                dw1 = Σ_k x_kᵀ dz_k         db1 = Σ_k Σ dz_k

    A row's share of every gradient needs only that row, so a step can read x once.
    """

    def shapes(self, n: int, m: int = 32) -> Shapes:
        if n % m:
            raise HandgradError("m must divide n")
        return {"w1": (n // m, 1), "b1": (1,), "w2": (m, 1), "b2": (1,)}

    def predict(self, f: Ops, p: Matrices, x: Matrix) -> Matrix:
        return f.sigmoid(f.group_dot(x, p["w1"].T) + p["b1"]) @ p["w2"] + p["b2"]

    def forward(self, ops: Ops, p: Matrices, x: Matrix, y: Matrix) -> tuple[Matrix, Saved]:
        h = ops.sigmoid(ops.group_dot(x, p["w1"].T) + p["b1"])
        error = h @ p["w2"] + p["b2"] - y
        return error**2, (h, error)

    def backward(self, ops: Ops, p: Matrices, x: Matrix, saved: Saved, dloss: Matrix) -> Matrices:
        h, error = saved
        dout = 2 * dloss * error
        dz = dout @ p["w2"].T * h * (1 - h)
        dw1, db1 = ops.column_sum(ops.group_outer(x, dz)).T, ops.column_sum(ops.row_sum(dz))
        return {"w1": dw1, "b1": db1, "w2": h.T @ dout, "b2": ops.column_sum(dout)}
