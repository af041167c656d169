from handgrad import Layer, Matrices, Matrix, Ops, Saved, Shapes

C, K = 0.7978845608028654, 0.044715  # C is √(2/π)


class GeluMLP(Layer):
    """The feed-forward block of GPT-2: layer normalisation, two layers with GELU between, and a skip connection.

    GELU is z (1 + tanh(C (z + K z³))) / 2. Since (1 + tanh(a)) / 2 = σ(2 a), that is z ⊙ s, which takes less work.

    r = 1 / √(variance(x) + 1e-5)       dh = dout w2ᵀ       dw2 = hᵀ dout       db2 = Σ dout
    e = r (x − mean(x))                 dz = dh ⊙ (s + z s (1 − s) (2 C + 6 C K z²))
    u = e ⊙ g + b                       du = dz w1ᵀ         dw1 = uᵀ dz         db1 = Σ dz
    z = u w1 + b1                       de = du ⊙ g         dg = Σ du ⊙ e       db = Σ du
    s = σ(z (2 C + 2 C K z²))           dx = dout + r (de − mean(de) − e mean(de ⊙ e))
    h = z ⊙ s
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
        h = z * ops.sigmoid(z * (2 * C + 2 * C * K * z**2))
        return x + h @ p["w2"] + p["b2"], (mean, r, u, z, h)

    def backward(self, ops: Ops, p: Matrices, x: Matrix, saved: Saved, dout: Matrix) -> tuple[Matrix, Matrices]:
        mean, r, u, z, h = saved
        s = ops.sigmoid(z * (2 * C + 2 * C * K * z**2))
        grads = {"w2": h.T @ dout, "b2": ops.column_sum(dout)}
        dz = (dout @ p["w2"].T) * (s + z * s * (1 - s) * (2 * C + 6 * C * K * z**2))
        du = dz @ p["w1"].T
        e, de = (x - mean) * r, du * p["g"]
        dx = dout + r * (de - ops.row_sum(de) / self.n - e * (ops.row_sum(de * e) / self.n))
        grads |= {"w1": u.T @ dz, "b1": ops.column_sum(dz)}
        return dx, grads | {"g": ops.column_sum(du * e), "b": ops.column_sum(du)}
