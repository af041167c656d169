import handgrad


def normalised(ops, x):
    return x * (ops.row_sum(x**2) / x.shape[1] + 1e-6) ** -0.5


class SwiGLU(handgrad.Network):
    """A transformer's feed-forward block: RMS normalisation, SwiGLU and a skip connection."""

    def shapes(self, n):
        hidden = n * 11 // 4
        return {"gain": (n,), "gate": (n, hidden), "up": (n, hidden), "down": (hidden, n)}

    def predict(self, f, p, x):
        r = normalised(f, x) * p["gain"]
        g = r @ p["gate"]
        return x + (g * f.sigmoid(g) * (r @ p["up"])) @ p["down"]

    def forward(self, ops, p, x, y):
        unit = normalised(ops, x)
        r = unit * p["gain"]
        g, u = r @ p["gate"], r @ p["up"]
        error = x + (g * ops.sigmoid(g) * u) @ p["down"] - y
        return ops.row_sum(error**2), (unit, r, g, u, error)

    def backward(self, ops, p, x, saved, dloss):
        unit, r, g, u, error = saved
        dout, s = 2 * dloss * error, ops.sigmoid(g)
        dh = dout @ p["down"].T
        dg, du = dh * u * s * (1 + g * (1 - s)), dh * g * s
        dgain = ops.column_sum((dg @ p["gate"].T + du @ p["up"].T) * unit)
        return {"gain": dgain, "gate": r.T @ dg, "up": r.T @ du, "down": (g * s * u).T @ dout}
