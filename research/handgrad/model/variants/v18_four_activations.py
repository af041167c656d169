from handgrad import Matrices, Matrix, Network, Ops, Saved, Shapes


class FourActivations(Network):
    """Four units, each with its own activation. Their weights are joined into one [n, 4] matmul.

    z = x [w1, w2, w3, w4] + [b1, b2, b3, b4]               dout = 2 (out − y) / B
    h = [relu z₁, σ z₂, tanh z₃, softsign z₄]               dw5 = hᵀ dout       db5 = Σ dout
    out = h w5 + b5                                         dz = dout w5ᵀ ⊙ slope
    slope = [h₁ > 0, h₂ (1 − h₂), 1 − h₃², (1 − |h₄|)²]     [dw1 … dw4] = xᵀ dz     [db1 … db4] = Σ dz

    A row's share of every gradient needs only that row, so a step can read x once.
    """

    def shapes(self, n: int) -> Shapes:
        units = {name: shape for k in "1234" for name, shape in ((f"w{k}", (n, 1)), (f"b{k}", (1,)))}
        return units | {"w5": (4, 1), "b5": (1,)}

    def predict(self, f: Ops, p: Matrices, x: Matrix) -> Matrix:
        z1, z2, z3, z4 = (x @ p[f"w{k}"] + p[f"b{k}"] for k in "1234")
        return f.join(f.relu(z1), f.sigmoid(z2), f.tanh(z3), z4 / (1 + abs(z4))) @ p["w5"] + p["b5"]

    def forward(self, ops: Ops, p: Matrices, x: Matrix, y: Matrix) -> tuple[Matrix, Saved]:
        w, b = (ops.join(*(p[f"{kind}{k}"] for k in "1234")) for kind in "wb")
        z = x @ w + b
        h = by_column(ops, ops.relu(z), ops.sigmoid(z), ops.tanh(z), z / (1 + abs(z)))
        error = h @ p["w5"] + p["b5"] - y
        return error**2, (h, error)

    def backward(self, ops: Ops, p: Matrices, x: Matrix, saved: Saved, dloss: Matrix) -> Matrices:
        h, error = saved
        dout = 2 * dloss * error
        gap = 1 - abs(h)
        slope = by_column(ops, ops.if_positive(h, 1, 0), h * (1 - h), 1 - h**2, gap**2)
        dz = dout @ p["w5"].T * slope
        dw, db = x.T @ dz, ops.column_sum(dz)
        grads = {"w5": h.T @ dout, "b5": ops.column_sum(dout)}
        for k in (1, 2, 3, 4):
            grads |= {f"w{k}": dw[:, k - 1 : k], f"b{k}": db[:, k - 1 : k]}
        return grads


def by_column(ops: Ops, *choices: Matrix) -> Matrix:
    """Column k of the k-th choice, for every k."""
    if len(choices) == 1:
        return choices[0]
    return ops.if_positive(ops.column_index(4) - (len(choices) - 2), choices[-1], by_column(ops, *choices[:-1]))
