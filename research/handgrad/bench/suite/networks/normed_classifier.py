from handgrad import Matrices, Matrix, Network, Ops, Saved, Shapes


class NormedClassifier(Network):
    """A hidden layer with LayerNorm and tanh, and a softmax over 20 classes."""

    target = "labels"

    def shapes(self, n: int, hidden: int = 256) -> Shapes:
        return {"w1": (n, hidden), "b1": (hidden,), "w2": (hidden, 20), "b2": (20,)}

    def normalised(self, f: Ops, z: Matrix) -> tuple[Matrix, Matrix]:
        centred = z - f.row_sum(z) / z.shape[1]
        scale = 1 / f.sqrt(f.row_sum(centred**2) / z.shape[1] + 1e-5)
        return centred * scale, scale

    def predict(self, f: Ops, p: Matrices, x: Matrix) -> Matrix:
        u, _ = self.normalised(f, x @ p["w1"] + p["b1"])
        return f.tanh(u) @ p["w2"] + p["b2"]

    def forward(self, ops: Ops, p: Matrices, x: Matrix, y: Matrix) -> tuple[Matrix, Saved]:
        u, scale = self.normalised(ops, x @ p["w1"] + p["b1"])
        h = ops.tanh(u)
        scores = h @ p["w2"] + p["b2"]
        scores = scores - ops.row_max(scores)
        log_p, onehot = scores - ops.log(ops.row_sum(ops.exp(scores))), ops.one_hot(y, 20)
        return -ops.row_sum(onehot * log_p), (u, scale, h, ops.exp(log_p) - onehot)

    def backward(self, ops: Ops, p: Matrices, x: Matrix, saved: Saved, dloss: Matrix) -> Matrices:
        u, scale, h, residual = saved
        dscores = dloss * residual
        du = dscores @ p["w2"].T * (1 - h * h)
        dz = scale * (du - ops.row_sum(du) / u.shape[1] - u * ops.row_sum(du * u) / u.shape[1])
        return {"w1": x.T @ dz, "b1": ops.column_sum(dz), "w2": h.T @ dscores, "b2": ops.column_sum(dscores)}
