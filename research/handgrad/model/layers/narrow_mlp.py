from handgrad import Layer, Matrices, Matrix, Ops, Saved, Shapes


class NarrowMLP(Layer):
    """`depth` hidden layers with ReLU and no biases, and then a linear one. Write h₀ = x, and L for the last layer.

    hₖ = relu(hₖ₋₁ wₖ)          dz_L = dout
    out = h_{L−1} w_L           dwₖ = hₖ₋₁ᵀ dzₖ
                                dzₖ₋₁ = dzₖ wₖᵀ where hₖ₋₁ > 0, else 0
                                dx = dz₁ w₁ᵀ
    """

    def shapes(self, n: int, hidden: int = 64, depth: int = 4, outputs: int = 16) -> Shapes:
        widths = [n, *[hidden] * depth, outputs]
        return {f"w{k}": (widths[k - 1], widths[k]) for k in range(1, depth + 2)}

    def predict(self, f: Ops, p: Matrices, x: Matrix) -> Matrix:
        for k in range(1, len(p)):
            x = f.relu(x @ p[f"w{k}"])
        return x @ p[f"w{len(p)}"]

    def forward(self, ops: Ops, p: Matrices, x: Matrix) -> tuple[Matrix, Saved]:
        h, saved = x, {}
        for k in range(1, len(p)):
            h = saved[f"h{k}"] = ops.relu(h @ p[f"w{k}"])
        return h @ p[f"w{len(p)}"], saved

    def backward(self, ops: Ops, p: Matrices, x: Matrix, saved: Saved, dout: Matrix) -> tuple[Matrix, Matrices]:
        dz, grads = dout, {}
        for k in range(len(p), 1, -1):
            h = saved[f"h{k - 1}"]
            grads[f"w{k}"] = h.T @ dz
            dz = ops.if_positive(h, dz @ p[f"w{k}"].T, 0)
        return dz @ p["w1"].T, grads | {"w1": x.T @ dz}
