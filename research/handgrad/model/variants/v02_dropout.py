from handgrad import Matrices, Matrix, Network, Ops, Saved, Shapes


class Dropout(Network):
    """Dropout on the input and on the hidden layer. A mask holds 0 or 1 / (1 − dropout), and is never stored.

    h = tanh(((x ⊙ mask0) w1 + b1) ⊙ mask1)     ds = 2 (out − y) (1 − out²) / B
    out = tanh(h w2 + b2)                       dw2 = hᵀ ds                 db2 = Σ ds
                                                dz = ds w2ᵀ ⊙ (1 − h²) ⊙ mask1
                                                dw1 = (x ⊙ mask0)ᵀ dz       db1 = Σ dz

    The factor of mask0 is applied after the matmul, so the kept inputs enter it unrounded.
    """

    dropout: float

    def shapes(self, n: int, dropout: float = 0.1) -> Shapes:
        hidden = n // 4
        return {"w1": (n, hidden), "b1": (hidden,), "w2": (hidden, 1), "b2": (1,)}

    def predict(self, f: Ops, p: Matrices, x: Matrix) -> Matrix:
        z = f.dropout(x, self.dropout, site=0) @ p["w1"] + p["b1"]
        return f.tanh(f.tanh(f.dropout(z, self.dropout, site=1)) @ p["w2"] + p["b2"])

    def forward(self, ops: Ops, p: Matrices, x: Matrix, y: Matrix) -> tuple[Matrix, Saved]:
        scale = 1 / (1 - self.dropout)
        kept = ops.if_positive(ops.dropout_mask(x, self.dropout, site=0), x, 0)
        z = scale * (kept @ p["w1"]) + p["b1"]
        h = ops.tanh(scale * z * ops.dropout_mask(z, self.dropout, site=1))
        out = ops.tanh(h @ p["w2"] + p["b2"])
        error = out - y
        return error**2, (kept, h, out, error)

    def backward(self, ops: Ops, p: Matrices, x: Matrix, saved: Saved, dloss: Matrix) -> Matrices:
        kept, h, out, error = saved
        scale = 1 / (1 - self.dropout)
        ds = 2 * dloss * error * (1 - out**2)
        dz = scale * ds @ p["w2"].T * (1 - h**2) * ops.dropout_mask(h, self.dropout, site=1)
        return {"w1": scale * (kept.T @ dz), "b1": ops.column_sum(dz), "w2": h.T @ ds, "b2": ops.column_sum(ds)}
