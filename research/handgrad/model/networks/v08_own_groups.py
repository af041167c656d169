from handgrad.model.networks.base import Shapes, layer
from handgrad.model.networks.plain import Array, Arrays, Plain
from handgrad.model.networks.variant import GroupedVariant
from handgrad.model.ops import Matrices, Matrix, Ops


class OwnGroups(GroupedVariant):
    """Each of the m groups has a unit of its own.

    h_k = σ(x_k · w1[k] + b1[k])    dout = 2 (out − y) / B
    out = h w0 + b0                 dw0 = hᵀ dout           db0 = Σ dout
                                    dz = dout w0ᵀ ⊙ h (1 − h)
                                    dw1[k] = x_kᵀ dz_k      db1 = Σ dz

    A row's share of every gradient needs only that row, so a step can read x once.
    """

    number = 8
    formula = "FC0(h), h_k = σ(group k · w1[k] + b1[k])"
    output_bias = "b0"

    @property
    def shapes(self) -> Shapes:
        return {"w1": (self.m, self.g), "b1": (self.m,)} | layer(0, self.m, 1)

    def predict(self, f: Plain, p: Arrays, x: Array) -> Array:
        h = f.sigmoid((x.reshape(-1, self.m, self.g) * p["w1"][None]).sum(2) + p["b1"][None])
        return f.linear(h, p["w0"], p["b0"])

    def forward(self, ops: Ops, p: Matrices, x: Matrix, y: Matrix) -> tuple[Matrix, Matrices]:
        h = ops.sigmoid(ops.group_dot(x, p["w1"]) + p["b1"])
        error = ops.row_sum(h * p["w0"].T) + p["b0"] - y
        return error * error, {"h": h, "error": error}

    def backward(self, ops: Ops, p: Matrices, x: Matrix, saved: Matrices, dloss: float) -> Matrices:
        h = saved["h"]
        dout = 2 * dloss * saved["error"]
        dz = dout * p["w0"].T * h * (1 - h)
        return {
            "w1": ops.group_outer(x, dz),
            "b1": ops.column_sum(dz),
            "w0": ops.column_sum(h * dout).T,
            "b0": ops.column_sum(dout),
        }
