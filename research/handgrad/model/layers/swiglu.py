from handgrad import Layer, Matrices, Matrix, Ops, Saved, Shapes


class SwiGLU(Layer):
    """The feed-forward block of Llama: RMS normalisation, a gated layer and a skip connection.

    r = 1 / √(mean(x²) + 1e-6)      dh = dout w_downᵀ                       dw_down = hᵀ dout
    e = r x     u = e ⊙ g           da = dh ⊙ b ⊙ s (1 + a (1 − s))         dw_gate = uᵀ da
    a = u w_gate    s = σ(a)        db = dh ⊙ a ⊙ s                         dw_up = uᵀ db
    b = u w_up                      du = da w_gateᵀ + db w_upᵀ              dg = Σ du ⊙ e
    h = a ⊙ s ⊙ b                   de = du ⊙ g
    out = x + h w_down              dx = dout + r (de − e mean(de ⊙ e))
    """

    def shapes(self, n: int, hidden: int | None = None) -> Shapes:
        hidden = hidden or n * 11 // 4
        return {"g": (n,), "w_gate": (n, hidden), "w_up": (n, hidden), "w_down": (hidden, n)}

    def init(self, seed: int = 0) -> dict:
        return super().init(seed) | {"g": [1] * self.n}

    def predict(self, f: Ops, p: Matrices, x: Matrix) -> Matrix:
        u = x * f.rsqrt(f.row_sum(x**2) / self.n + 1e-6) * p["g"]
        a = u @ p["w_gate"]
        return x + (a * f.sigmoid(a) * (u @ p["w_up"])) @ p["w_down"]

    def forward(self, ops: Ops, p: Matrices, x: Matrix) -> tuple[Matrix, Saved]:
        r = ops.rsqrt(ops.row_sum(x**2) / self.n + 1e-6)
        u = x * r * p["g"]
        a, b = u @ p["w_gate"], u @ p["w_up"]
        h = a * ops.sigmoid(a) * b
        return x + h @ p["w_down"], (r, u, a, b, h)

    def backward(self, ops: Ops, p: Matrices, x: Matrix, saved: Saved, dout: Matrix) -> tuple[Matrix, Matrices]:
        r, u, a, b, h = saved
        s = ops.sigmoid(a)
        grads = {"w_down": h.T @ dout}
        dh = dout @ p["w_down"].T
        da, db = dh * b * s * (1 + a * (1 - s)), dh * a * s
        du = da @ p["w_gate"].T + db @ p["w_up"].T
        e, de = x * r, du * p["g"]
        dx = dout + r * (de - e * (ops.row_sum(de * e) / self.n))
        return dx, grads | {"g": ops.column_sum(du * e), "w_gate": u.T @ da, "w_up": u.T @ db}
