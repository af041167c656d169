from handgrad import Layer, Matrices, Matrix, Ops, Saved, Shapes


class RMSNorm(Layer):
    """Scales each row to a root mean square of 1, and then each column by its gain.

    r = 1 / √(mean(x²) + 1e-6)      dg = Σ dout ⊙ e
    e = r x                         de = dout ⊙ g
    out = e ⊙ g                     dx = r (de − e mean(de ⊙ e))
    """

    def shapes(self, n: int) -> Shapes:
        return {"g": (n,)}

    def init(self, seed: int = 0) -> dict:
        return {"g": [1] * self.n}

    def predict(self, f: Ops, p: Matrices, x: Matrix) -> Matrix:
        return x * f.rsqrt(f.row_sum(x**2) / self.n + 1e-6) * p["g"]

    def forward(self, ops: Ops, p: Matrices, x: Matrix) -> tuple[Matrix, Saved]:
        r = ops.rsqrt(ops.row_sum(x**2) / self.n + 1e-6)
        return x * r * p["g"], r

    def backward(self, ops: Ops, p: Matrices, x: Matrix, r: Saved, dout: Matrix) -> tuple[Matrix, Matrices]:
        e, de = x * r, dout * p["g"]
        dx = r * (de - e * (ops.row_sum(de * e) / self.n))
        return dx, {"g": ops.column_sum(dout * e)}
