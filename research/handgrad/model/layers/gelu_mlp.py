from handgrad import Layer, Matrices, Matrix, Ops, Saved, Shapes

C, K = 0.7978845608028654, 0.044715  # C is √(2/π)


class GeluMLP(Layer):
    """The feed-forward block of GPT-2: layer normalisation, two layers with GELU between, and a skip connection.

    r = 1 / √(variance(x) + 1e-5)       dh = dout w2ᵀ       dw2 = hᵀ dout       db2 = Σ dout
    e = r (x − mean(x))                 dz = dh ⊙ ((1 + t) + z (1 − t²) C (1 + 3 K z²)) / 2
    u = e ⊙ g + b                       du = dz w1ᵀ         dw1 = uᵀ dz         db1 = Σ dz
    z = u w1 + b1                       de = du ⊙ g         dg = Σ du ⊙ e       db = Σ du
    t = tanh(C (z + K z³))              dx = dout + r (de − mean(de) − e mean(de ⊙ e))
    h = z (1 + t) / 2
    out = x + h w2 + b2
    """

    def shapes(self, n: int, hidden: int | None = None) -> Shapes:
        hidden = hidden or 4 * n
        return {"g": (n,), "b": (n,), "w1": (n, hidden), "b1": (hidden,), "w2": (hidden, n), "b2": (n,)}

    def init(self, seed: int = 0) -> dict:
        params = super().init(seed)
        return params | {"g": [1] * self.n} | {name: [0] * len(params[name]) for name in ("b", "b1", "b2")}

    def predict(self, f: Ops, p: Matrices, x: Matrix) -> Matrix:
        centred = x - f.row_sum(x) / self.n
        z = (centred * f.rsqrt(f.row_sum(centred**2) / self.n + 1e-5) * p["g"] + p["b"]) @ p["w1"] + p["b1"]
        return x + ((0.5 * z * (1 + f.tanh(C * (z + K * z**3)))) @ p["w2"] + p["b2"])

    def forward(self, ops: Ops, p: Matrices, x: Matrix) -> tuple[Matrix, Saved]:
        mean = ops.row_sum(x) / self.n
        r = ops.rsqrt(ops.row_sum((x - mean) ** 2) / self.n + 1e-5)
        u = (x - mean) * r * p["g"] + p["b"]
        z = u @ p["w1"] + p["b1"]
        h = 0.5 * z * (1 + ops.tanh(C * (z + K * z**3)))
        return x + h @ p["w2"] + p["b2"], (mean, r, u, z)

    def backward(self, ops: Ops, p: Matrices, x: Matrix, saved: Saved, dout: Matrix) -> tuple[Matrix, Matrices]:
        mean, r, u, z = saved
        t = ops.tanh(C * (z + K * z**3))
        grads = {"w2": (0.5 * z * (1 + t)).T @ dout, "b2": ops.column_sum(dout)}
        dz = (dout @ p["w2"].T) * (0.5 * (1 + t) + 0.5 * C * z * (1 - t**2) * (1 + 3 * K * z**2))
        du = dz @ p["w1"].T
        e, de = (x - mean) * r, du * p["g"]
        dx = dout + r * (de - ops.row_sum(de) / self.n - e * (ops.row_sum(de * e) / self.n))
        grads |= {"w1": u.T @ dz, "b1": ops.column_sum(dz)}
        return dx, grads | {"g": ops.column_sum(du * e), "b": ops.column_sum(du)}
