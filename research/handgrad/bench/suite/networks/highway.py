from handgrad import Matrices, Matrix, Network, Ops, Saved, Shapes


class Highway(Network):
    """A sigmoid gate mixes a tanh layer with its own input, and one output follows."""

    def shapes(self, n: int) -> Shapes:
        return {"wa": (n, n), "ba": (n,), "wg": (n, n), "bg": (n,), "wo": (n, 1), "bo": (1,)}

    def predict(self, f: Ops, p: Matrices, x: Matrix) -> Matrix:
        gate = f.sigmoid(x @ p["wg"] + p["bg"])
        return (gate * f.tanh(x @ p["wa"] + p["ba"]) + (1 - gate) * x) @ p["wo"] + p["bo"]

    def forward(self, ops: Ops, p: Matrices, x: Matrix, y: Matrix) -> tuple[Matrix, Saved]:
        a, gate = ops.tanh(x @ p["wa"] + p["ba"]), ops.sigmoid(x @ p["wg"] + p["bg"])
        h = gate * a + (1 - gate) * x
        error = h @ p["wo"] + p["bo"] - y
        return error**2, (a, gate, h, error)

    def backward(self, ops: Ops, p: Matrices, x: Matrix, saved: Saved, dloss: Matrix) -> Matrices:
        a, gate, h, error = saved
        dout = 2 * dloss * error
        dh = dout @ p["wo"].T
        dza, dzg = dh * gate * (1 - a**2), dh * (a - x) * gate * (1 - gate)
        weights = {"wa": x.T @ dza, "wg": x.T @ dzg, "wo": h.T @ dout}
        return weights | {"ba": ops.column_sum(dza), "bg": ops.column_sum(dzg), "bo": ops.column_sum(dout)}
