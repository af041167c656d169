from handgrad import HandgradError, Matrices, Matrix, Network, Ops, Saved, Shapes


class Shifts(Network):
    """One column of weights, used at m cyclic shifts. Build the matrix S[i, k] = w1[(i − k) mod n], and multiply once.

    h = σ(x S + b1)         dout = 2 (out − y) / B
    out = h w2 + b2         dw2 = hᵀ dout       db2 = Σ dout
                            dz = dout w2ᵀ ⊙ h (1 − h)
                            dS = xᵀ dz          db1 = Σ_k Σ dz_k
                            dw1[i] = Σ_k dS[(i + k) mod n, k]
    """

    m: int

    def shapes(self, n: int, m: int = 32) -> Shapes:
        if m > n:
            raise HandgradError("m ≤ n must hold")
        return {"w1": (n, 1), "b1": (1,), "w2": (m, 1), "b2": (1,)}

    def predict(self, f: Ops, p: Matrices, x: Matrix) -> Matrix:
        return f.sigmoid(x @ f.roll_columns(p["w1"], 1, self.m) + p["b1"]) @ p["w2"] + p["b2"]

    def forward(self, ops: Ops, p: Matrices, x: Matrix, y: Matrix) -> tuple[Matrix, Saved]:
        shifts = ops.roll_columns(p["w1"], 1, self.m)
        h = ops.sigmoid(x @ shifts + p["b1"])
        error = h @ p["w2"] + p["b2"] - y
        return error**2, (h, error)

    def backward(self, ops: Ops, p: Matrices, x: Matrix, saved: Saved, dloss: Matrix) -> Matrices:
        h, error = saved
        dout = 2 * dloss * error
        dz = dout @ p["w2"].T * h * (1 - h)
        dshifts = x.T @ dz
        dw1, db1 = ops.row_sum(ops.roll_columns(dshifts, -1, self.m)), ops.column_sum(ops.row_sum(dz))
        return {"w1": dw1, "b1": db1, "w2": h.T @ dout, "b2": ops.column_sum(dout)}
