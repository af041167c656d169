from handgrad import Matrices, Matrix, Network, Ops, Saved, Shapes


class SwigluBlock(Network):
    """RMSNorm, SwiGLU and a residual connection, with the squared loss."""

    def shapes(self, n: int, hidden: int = 256) -> Shapes:
        return {"g": (n,), "wa": (n, hidden), "wb": (n, hidden), "wo": (hidden, n)}

    def predict(self, f: Ops, p: Matrices, x: Matrix) -> Matrix:
        u = x * (f.row_sum(x * x) / x.shape[1] + 1e-6) ** -0.5 * p["g"]
        a = u @ p["wa"]
        return x + (a * f.sigmoid(a) * (u @ p["wb"])) @ p["wo"]

    def forward(self, ops: Ops, p: Matrices, x: Matrix, y: Matrix) -> tuple[Matrix, Saved]:
        normal = x * (ops.row_sum(x * x) / x.shape[1] + 1e-6) ** -0.5
        u = normal * p["g"]
        a, b = u @ p["wa"], u @ p["wb"]
        error = x + (a * ops.sigmoid(a) * b) @ p["wo"] - y
        return ops.row_sum(error**2), (normal, u, a, b, error)

    def backward(self, ops: Ops, p: Matrices, x: Matrix, saved: Saved, dloss: Matrix) -> Matrices:
        normal, u, a, b, error = saved
        dout, s = 2 * dloss * error, ops.sigmoid(a)
        dh = dout @ p["wo"].T
        da, db = dh * b * s * (1 + a * (1 - s)), dh * a * s
        du = da @ p["wa"].T + db @ p["wb"].T
        return {"g": ops.column_sum(du * normal), "wa": u.T @ da, "wb": u.T @ db, "wo": (a * s * b).T @ dout}
