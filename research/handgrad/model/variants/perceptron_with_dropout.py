from handgrad import Matrices, Matrix, Network, Ops, Saved, Shapes


class PerceptronWithDropout(Network):
    """Layers of any sizes, with ReLU and dropout between them. Write h₀ = x, and L for the last layer. A mask holds 0
    or 1 / (1 − dropout). Backward needs no mask, because hₖ > 0 only where a value was kept.

    zₖ = hₖ₋₁ wₖ + bₖ           dz_L = (softmax(z_L) − onehot(y)) / B      for cross-entropy
    hₖ = relu(zₖ) ⊙ maskₖ       dz_L = 2 (z_L − y) / B                     for the squared loss
                                dwₖ = hₖ₋₁ᵀ dzₖ     dbₖ = Σ dzₖ
                                dzₖ₋₁ = dzₖ wₖᵀ / (1 − dropout) where hₖ₋₁ > 0, else 0
    """

    target = "labels"  # or "values", for the squared loss
    dropout: float

    def shapes(self, n: int, dropout: float = 0.1, **widths: int) -> Shapes:
        """`widths` are n1, n2, …: the size of each layer's output."""
        sizes = [n, *([widths[f"n{k + 1}"] for k in range(len(widths))] or [256, 10])]
        layers = ({f"w{k}": (sizes[k - 1], sizes[k]), f"b{k}": (sizes[k],)} for k in range(1, len(sizes)))
        return {name: shape for layer in layers for name, shape in layer.items()}

    def predict(self, f: Ops, p: Matrices, x: Matrix) -> Matrix:
        last = len(p) // 2
        for k in range(1, last):
            x = f.dropout(f.relu(x @ p[f"w{k}"] + p[f"b{k}"]), self.dropout, site=k - 1)
        return x @ p[f"w{last}"] + p[f"b{last}"]

    def forward(self, ops: Ops, p: Matrices, x: Matrix, y: Matrix) -> tuple[Matrix, Saved]:
        h, saved, last = x, {}, len(p) // 2
        for k in range(1, last):
            h = saved[f"h{k}"] = ops.dropout(ops.relu(h @ p[f"w{k}"] + p[f"b{k}"]), self.dropout, site=k - 1)
        z = h @ p[f"w{last}"] + p[f"b{last}"]
        if self.target == "values":
            error = z - y
            return ops.row_sum(error**2), saved | {"dz": 2 * error}
        shifted = z - ops.row_max(z)  # so that exp cannot overflow
        powers = ops.exp(shifted)
        total = ops.row_sum(powers)
        onehot = ops.one_hot(y, z.shape[1])
        return ops.log(total) - ops.row_sum(shifted * onehot), saved | {"dz": powers / total - onehot}

    def backward(self, ops: Ops, p: Matrices, x: Matrix, saved: Saved, dloss: Matrix) -> Matrices:
        dz, scale = dloss * saved["dz"], 1 / (1 - self.dropout)
        grads: Matrices = {}
        for k in range(len(p) // 2, 0, -1):
            h = saved[f"h{k - 1}"] if k > 1 else x
            grads |= {f"b{k}": ops.column_sum(dz), f"w{k}": h.T @ dz}
            dh = dz @ p[f"w{k}"].T
            dz = ops.if_positive(h, scale * dh, 0)
        return grads | {"x": dh}
