import math

import handgrad


class Waves(handgrad.Network):
    """RMS normalisation, a sine layer with dropout, the exact GELU, and a pseudo-Huber loss."""

    def shapes(self, n, hidden=24, dropout=0.25):
        return {"g": (n,), "w": (n, hidden), "b": (hidden,), "v": (hidden, 2)}

    def init(self, seed=0):
        params = super().init(seed)
        params["g"][:] = 1
        return params

    def normalised(self, ops, x):
        return x * ops.rsqrt(ops.row_sum(x * x) / self.n + 1e-6)

    def predict(self, f, p, x):
        s = f.dropout(f.sin((self.normalised(f, x) * p["g"]) @ p["w"] + p["b"]), self.dropout)
        return (0.5 * s * (1 + f.erf(s / math.sqrt(2)))) @ p["v"]

    def loss(self, f, p, x, y):
        return f.mean_sum(f.sqrt(1 + (self.predict(f, p, x) - y) ** 2))

    def forward(self, ops, p, x, y):
        unit = self.normalised(ops, x)
        z = (unit * p["g"]) @ p["w"] + p["b"]
        s = ops.dropout(ops.sin(z), self.dropout)
        below = 0.5 * (1 + ops.erf(s / math.sqrt(2)))
        error = (s * below) @ p["v"] - y
        return ops.row_sum(ops.sqrt(1 + error**2)), (unit, z, s, below, error)

    def backward(self, ops, p, x, saved, dloss):
        unit, z, s, below, error = saved
        dout = dloss * error * ops.rsqrt(1 + error**2)
        ds = dout @ p["v"].T * (below + s * ops.exp(-0.5 * s**2) / math.sqrt(2 * math.pi))
        dz = ops.dropout(ds, self.dropout) * ops.cos(z)
        dg = ops.column_sum(dz @ p["w"].T * unit)
        return {"g": dg, "w": (unit * p["g"]).T @ dz, "b": ops.column_sum(dz), "v": (s * below).T @ dout}
