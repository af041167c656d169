from handgrad import Matrices, Matrix, Network, Ops, Saved, Shapes


class TiedAutoencoder(Network):
    """The decoder's weights are the encoder's, transposed."""

    target = "input"

    def shapes(self, n: int, hidden: int = 256) -> Shapes:
        return {"w": (n, hidden), "b": (hidden,), "c": (n,)}

    def predict(self, f: Ops, p: Matrices, x: Matrix) -> Matrix:
        return f.tanh(x @ p["w"] + p["b"]) @ p["w"].T + p["c"]

    def forward(self, ops: Ops, p: Matrices, x: Matrix, y: Matrix) -> tuple[Matrix, Saved]:
        code = ops.tanh(x @ p["w"] + p["b"])
        error = code @ p["w"].T + p["c"] - x
        return ops.row_sum(error * error), (code, error)

    def backward(self, ops: Ops, p: Matrices, x: Matrix, saved: Saved, dloss: Matrix) -> Matrices:
        code, error = saved
        dout = 2 * dloss * error
        dz = (dout @ p["w"]) * (1 - code * code)
        return {"w": x.T @ dz + dout.T @ code, "b": ops.column_sum(dz), "c": ops.column_sum(dout)}
