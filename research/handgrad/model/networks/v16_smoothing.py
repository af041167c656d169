from handgrad.model.networks.base import Shapes, layer
from handgrad.model.networks.plain import Array, Arrays, Plain
from handgrad.model.networks.variant import Variant
from handgrad.model.ops import Matrices, Matrix, Ops


class Smoothing(Variant):
    """The second branch sees smooth(x)_i = x_i + x_{i+1} + x_{i+2}.

    Smoothing is linear, so smooth the weights and not the batch: smooth(x) w3 = x S, S[i] = w3[i] + w3[i−1] + w3[i−2].
    Both branches are then one matmul.

    h = σ(x [w1, S] + [b1, b3])     dout = 2 (out − y) / B
    out = h w2 + b2                 dw2 = hᵀ dout           db2 = Σ dout
                                    dz = dout w2ᵀ ⊙ h (1 − h)
                                    [dw1, dS] = xᵀ dz       [db1, db3] = Σ dz
                                    dw3[i] = dS[i] + dS[i+1] + dS[i+2]
    """

    number = 16
    formula = "FC2([σ(FC1 x), σ(FC3(smooth x))]), smooth_i = x_i + x_{i+1} + x_{i+2}"
    reading = "Both branches end in the one FC2, and the last two smoothed columns are sums of fewer terms."
    narrowing = 16

    @property
    def shapes(self) -> Shapes:
        return layer(1, self.n, self.hidden) | layer(2, 2 * self.hidden, 1) | layer(3, self.n, self.hidden)

    def predict(self, f: Plain, p: Arrays, x: Array) -> Array:
        padded = f.pad_columns(x, 2)
        smooth = x + padded[:, 1:-1] + padded[:, 2:]
        first, second = f.sigmoid(f.linear(x, p["w1"], p["b1"])), f.sigmoid(f.linear(smooth, p["w3"], p["b3"]))
        return f.linear(f.join(first, second), p["w2"], p["b2"])

    def forward(self, ops: Ops, p: Matrices, x: Matrix, y: Matrix) -> tuple[Matrix, Matrices]:
        smoothed = p["w3"] + ops.shift_rows(p["w3"], 1, self.n) + ops.shift_rows(p["w3"], 2, self.n)
        w, b = ops.join(p["w1"], smoothed), ops.join(p["b1"], p["b3"])
        h = ops.sigmoid(ops.matmul(x, w) + b)
        error = ops.row_sum(h * p["w2"].T) + p["b2"] - y
        return error * error, {"h": h, "error": error}

    def backward(self, ops: Ops, p: Matrices, x: Matrix, saved: Matrices, dloss: float) -> Matrices:
        h = saved["h"]
        dout = 2 * dloss * saved["error"]
        dz = dout * p["w2"].T * h * (1 - h)
        dw, db = ops.matmul(x.T, dz), ops.column_sum(dz)
        dsmoothed = dw[:, self.hidden :]
        return {
            "w1": dw[:, : self.hidden],
            "b1": db[:, : self.hidden],
            "w2": ops.column_sum(h * dout).T,
            "b2": ops.column_sum(dout),
            "w3": dsmoothed + ops.shift_rows(dsmoothed, -1, self.n) + ops.shift_rows(dsmoothed, -2, self.n),
            "b3": db[:, self.hidden :],
        }
