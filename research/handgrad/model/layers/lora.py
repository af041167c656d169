from handgrad import Layer, Matrices, Matrix, Ops, Saved, Shapes


class LoRA(Layer):
    """A frozen linear layer with a trained correction of low rank. No gradient of the size of w is ever made.

    t = scale x a               dt = scale dout bᵀ
    out = x w + t b             db = tᵀ dout        da = xᵀ dt
                                dx = dout wᵀ + dt aᵀ
    """

    frozen = ("w",)
    scale: float

    def shapes(self, n: int, rank: int = 16, outputs: int | None = None, scale: float = 2.0) -> Shapes:
        return {"w": (n, outputs or n), "a": (n, rank), "b": (rank, outputs or n)}

    def init(self, seed: int = 0) -> dict:
        params = super().init(seed)
        params["b"][:] = 0
        return params

    def predict(self, f: Ops, p: Matrices, x: Matrix) -> Matrix:
        return x @ p["w"] + (self.scale * (x @ p["a"])) @ p["b"]

    def forward(self, ops: Ops, p: Matrices, x: Matrix) -> tuple[Matrix, Saved]:
        t = self.scale * (x @ p["a"])
        return x @ p["w"] + t @ p["b"], t

    def backward(self, ops: Ops, p: Matrices, x: Matrix, t: Saved, dout: Matrix) -> tuple[Matrix, Matrices]:
        dt = self.scale * (dout @ p["b"].T)
        return dout @ p["w"].T + dt @ p["a"].T, {"a": x.T @ dt, "b": t.T @ dout}
