from handgrad.model.networks.base import Shapes, layer
from handgrad.model.networks.plain import Array, Arrays, Plain
from handgrad.model.networks.variant import Variant
from handgrad.model.ops import Matrices, Matrix, Ops


class FourActivations(Variant):
    """Four units, each with its own activation. Their weights are joined into one [n, 4] matmul.

    z = x [w1, w2, w3, w4] + [b1, b2, b3, b4]               dout = 2 (out − y) / B
    h = [relu z₁, σ z₂, tanh z₃, softsign z₄]               dw5 = hᵀ dout       db5 = Σ dout
    out = h w5 + b5                                         dz = dout w5ᵀ ⊙ slope
    slope = [h₁ > 0, h₂ (1 − h₂), 1 − h₃², (1 − |h₄|)²]     [dw1 … dw4] = xᵀ dz     [db1 … db4] = Σ dz

    A row's share of every gradient needs only that row, so a step can read x once.
    """

    number = 18
    formula = "FC5([relu(FC1 x), σ(FC2 x), tanh(FC3 x), softsign(FC4 x)])"
    relu_biases = ("b1",)
    output_bias = "b5"

    @property
    def shapes(self) -> Shapes:
        return layer(1, self.n, 1) | layer(2, self.n, 1) | layer(3, self.n, 1) | layer(4, self.n, 1) | layer(5, 4, 1)

    def predict(self, f: Plain, p: Arrays, x: Array) -> Array:
        z1, z2, z3, z4 = (f.linear(x, p[f"w{k}"], p[f"b{k}"]) for k in (1, 2, 3, 4))
        return f.linear(f.join(f.relu(z1), f.sigmoid(z2), f.tanh(z3), f.softsign(z4)), p["w5"], p["b5"])

    def forward(self, ops: Ops, p: Matrices, x: Matrix, y: Matrix) -> tuple[Matrix, Matrices]:
        w, b = (ops.join(*(p[f"{kind}{k}"] for k in (1, 2, 3, 4))) for kind in "wb")
        z = ops.matmul(x, w) + b
        h = _by_column(ops, ops.relu(z), ops.sigmoid(z), ops.tanh(z), z / (1 + ops.abs(z)))
        error = ops.row_sum(h * p["w5"].T) + p["b5"] - y
        return error * error, {"h": h, "error": error}

    def backward(self, ops: Ops, p: Matrices, x: Matrix, saved: Matrices, dloss: float) -> Matrices:
        h = saved["h"]
        dout = 2 * dloss * saved["error"]
        gap = 1 - ops.abs(h)
        dz = dout * p["w5"].T * _by_column(ops, ops.if_positive(h, 1, 0), h * (1 - h), 1 - h * h, gap * gap)
        dw, db = ops.matmul(x.T, dz), ops.column_sum(dz)
        grads = {"w5": ops.column_sum(h * dout).T, "b5": ops.column_sum(dout)}
        for k in (1, 2, 3, 4):
            grads |= {f"w{k}": dw[:, k - 1 : k], f"b{k}": db[:, k - 1 : k]}
        return grads


def _by_column(ops: Ops, *choices: Matrix) -> Matrix:
    """Column k of the k-th choice, for every k."""
    column, chosen = ops.column_index(len(choices)), choices[0]
    for k, choice in enumerate(choices[1:]):
        chosen = ops.if_positive(column - k, choice, chosen)
    return chosen
