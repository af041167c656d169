from handgrad.model.networks.base import Shapes, layer
from handgrad.model.networks.plain import Array, Arrays, Plain
from handgrad.model.networks.variant import GroupedVariant
from handgrad.model.ops import Matrices, Matrix, Ops


class SharedGroups(GroupedVariant):
    """One layer of one unit serves all m groups, so its gradient is a sum over the groups.

    h_k = σ(x_k w1 + b1)        dout = 2 (out − y) / B
    out = h w2 + b2             dw2 = hᵀ dout               db2 = Σ dout
                                dz = dout w2ᵀ ⊙ h (1 − h)
                                dw1 = Σ_k x_kᵀ dz_k         db1 = Σ_k Σ dz_k

    A row's share of every gradient needs only that row, so a step can read x once.
    """

    number = 6
    formula = "FC2(h), h_k = σ(FC1(group k)), one FC1 for all groups"

    @property
    def shapes(self) -> Shapes:
        return layer(1, self.g, 1) | layer(2, self.m, 1)

    def predict(self, f: Plain, p: Arrays, x: Array) -> Array:
        h = f.sigmoid(f.linear(x.reshape(-1, self.g), p["w1"], p["b1"]))
        return f.linear(h.reshape(-1, self.m), p["w2"], p["b2"])

    def forward(self, ops: Ops, p: Matrices, x: Matrix, y: Matrix) -> tuple[Matrix, Matrices]:
        h = ops.sigmoid(ops.group_dot(x, p["w1"].T) + p["b1"])
        error = ops.row_sum(h * p["w2"].T) + p["b2"] - y
        return error * error, {"h": h, "error": error}

    def backward(self, ops: Ops, p: Matrices, x: Matrix, saved: Matrices, dloss: float) -> Matrices:
        h = saved["h"]
        dout = 2 * dloss * saved["error"]
        dz = dout * p["w2"].T * h * (1 - h)
        return {
            "w1": ops.column_sum(ops.group_outer(x, dz)).T,
            "b1": ops.column_sum(ops.row_sum(dz)),
            "w2": ops.column_sum(h * dout).T,
            "b2": ops.column_sum(dout),
        }
