from handgrad import Matrices, Matrix, Network, Ops, Saved, Shapes


class RobustResidual(Network):
    """A tanh layer, a residual ReLU layer and four outputs, with the pseudo-Huber loss √(1 + error²) − 1."""

    def shapes(self, n: int, hidden: int = 256) -> Shapes:
        layers = {"w1": (n, hidden), "b1": (hidden,), "w2": (hidden, hidden), "b2": (hidden,)}
        return layers | {"w3": (hidden, 4), "b3": (4,)}

    def predict(self, f: Ops, p: Matrices, x: Matrix) -> Matrix:
        h = f.tanh(x @ p["w1"] + p["b1"])
        return (h + f.relu(h @ p["w2"] + p["b2"])) @ p["w3"] + p["b3"]

    def loss(self, f: Ops, p: Matrices, x: Matrix, y: Matrix) -> Matrix:
        return f.mean_sum(f.sqrt(1 + (self.predict(f, p, x) - y) ** 2) - 1)

    def forward(self, ops: Ops, p: Matrices, x: Matrix, y: Matrix) -> tuple[Matrix, Saved]:
        h = ops.tanh(x @ p["w1"] + p["b1"])
        z = h @ p["w2"] + p["b2"]
        k = h + ops.relu(z)
        error = k @ p["w3"] + p["b3"] - y
        root = ops.sqrt(1 + error**2)
        return ops.row_sum(root - 1), (h, z, k, error / root)

    def backward(self, ops: Ops, p: Matrices, x: Matrix, saved: Saved, dloss: Matrix) -> Matrices:
        h, z, k, slope = saved
        dout = dloss * slope
        dk = dout @ p["w3"].T
        dz2 = ops.if_positive(z, dk, 0)
        dz1 = (dk + dz2 @ p["w2"].T) * (1 - h**2)
        weights = {"w1": x.T @ dz1, "w2": h.T @ dz2, "w3": k.T @ dout}
        return weights | {"b1": ops.column_sum(dz1), "b2": ops.column_sum(dz2), "b3": ops.column_sum(dout)}
