from handgrad import Layer, Matrices, Matrix, Ops, Saved, Shapes


class LayerNorm(Layer):
    """Gives each row a mean of 0 and a variance of 1, and then each column its gain and its bias.

    μ = mean(x)                             dg = Σ dout ⊙ e     db = Σ dout
    r = 1 / √(mean((x − μ)²) + 1e-5)        de = dout ⊙ g
    e = r (x − μ)                           dx = r (de − mean(de) − e mean(de ⊙ e))
    out = e ⊙ g + b
    """

    def shapes(self, n: int) -> Shapes:
        return {"g": (n,), "b": (n,)}

    def init(self, seed: int = 0) -> dict:
        return {"g": [1] * self.n, "b": [0] * self.n}

    def predict(self, f: Ops, p: Matrices, x: Matrix) -> Matrix:
        centred = x - f.row_sum(x) / self.n
        return centred * f.rsqrt(f.row_sum(centred**2) / self.n + 1e-5) * p["g"] + p["b"]

    def forward(self, ops: Ops, p: Matrices, x: Matrix) -> tuple[Matrix, Saved]:
        mean = ops.row_sum(x) / self.n
        r = ops.rsqrt(ops.row_sum((x - mean) ** 2) / self.n + 1e-5)
        return (x - mean) * r * p["g"] + p["b"], (mean, r)

    def backward(self, ops: Ops, p: Matrices, x: Matrix, saved: Saved, dout: Matrix) -> tuple[Matrix, Matrices]:
        mean, r = saved
        e, de = (x - mean) * r, dout * p["g"]
        dx = r * (de - ops.row_sum(de) / self.n - e * (ops.row_sum(de * e) / self.n))
        return dx, {"g": ops.column_sum(dout * e), "b": ops.column_sum(dout)}
