import handgrad


def clipped(ops, z):
    """Leaky below 0, with a dead zone up to 1e-5, and with half the slope above 50."""
    return ops.if_positive(z - 50, 25 + z / 2, ops.if_positive(z - 1e-5, z, ops.if_positive(z, 0, 0.1 * z)))


def huber(ops, error):
    return ops.if_positive(abs(error) - 2, 2 * abs(error) - 2, error**2 / 2)


class Thresholds(handgrad.Network):
    """Branches that ordinary inputs never take, behind a layer that bounds its outputs."""

    def shapes(self, n):
        return {"w1": (n, 12), "w2": (12, 7), "b2": (7,), "w3": (7, 1)}

    def predict(self, f, p, x):
        return clipped(f, f.tanh(x @ p["w1"]) @ p["w2"] + p["b2"]) @ p["w3"]

    def loss(self, f, p, x, y):
        return f.mean_sum(huber(f, self.predict(f, p, x) - y))

    def forward(self, ops, p, x, y):
        a = ops.tanh(x @ p["w1"])
        z = a @ p["w2"] + p["b2"]
        h = clipped(ops, z)
        error = h @ p["w3"] - y
        return huber(ops, error), (a, z, h, error)

    def backward(self, ops, p, x, saved, dloss):
        a, z, h, error = saved
        dout = dloss * ops.if_positive(abs(error) - 2, ops.if_positive(error, 2, -2), error)
        slope = ops.if_positive(z - 50, 0.5, ops.if_positive(z - 1e-5, 1, ops.if_positive(z, 0, 0.1)))
        dz = dout @ p["w3"].T * slope
        da = dz @ p["w2"].T
        return {"w1": x.T @ (da * (1 - a**2)), "w2": a.T @ dz, "b2": ops.column_sum(dz), "w3": h.T @ dout}
