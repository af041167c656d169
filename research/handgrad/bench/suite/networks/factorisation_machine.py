from handgrad import Matrices, Matrix, Network, Ops, Saved, Shapes


class FactorisationMachine(Network):
    """A linear model with all the products of two features, through 16 factors for each feature."""

    def shapes(self, n: int) -> Shapes:
        return {"w": (n, 1), "b": (1,), "v": (n, 16)}

    def predict(self, f: Ops, p: Matrices, x: Matrix) -> Matrix:
        return x @ p["w"] + p["b"] + 0.5 * f.row_sum((x @ p["v"]) ** 2 - x**2 @ p["v"] ** 2)

    def forward(self, ops: Ops, p: Matrices, x: Matrix, y: Matrix) -> tuple[Matrix, Saved]:
        s = x @ p["v"]
        error = x @ p["w"] + p["b"] + 0.5 * ops.row_sum(s**2 - x**2 @ p["v"] ** 2) - y
        return error**2, (s, error)

    def backward(self, ops: Ops, p: Matrices, x: Matrix, saved: Saved, dloss: Matrix) -> Matrices:
        s, error = saved
        dout = 2 * dloss * error
        return {"w": x.T @ dout, "b": ops.column_sum(dout), "v": x.T @ (dout * s) - p["v"] * ((x**2).T @ dout)}
