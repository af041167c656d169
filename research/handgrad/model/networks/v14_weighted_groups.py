from handgrad.model.networks.base import Shapes, layer
from handgrad.model.networks.plain import Array, Arrays, Plain
from handgrad.model.networks.variant import GroupedVariant
from handgrad.model.ops import Matrices, Matrix, Ops


class WeightedGroups(GroupedVariant):
    """Each input has one weight, and each of the m groups is summed with no bias. Seen as [m, g], w1 has a row a group.

    h_k = σ(x_k · w1[k])        dout = 2 (out − y) / B
    out = h w2 + b2             dw2 = hᵀ dout       db2 = Σ dout
                                dz = dout w2ᵀ ⊙ h (1 − h)
                                dw1[k] = x_kᵀ dz_k

    A row's share of every gradient needs only that row, so a step can read x once.
    """

    number = 14
    formula = "FC2(h), h_k = σ(Σ x_i · w1[i] over group k)"

    @property
    def shapes(self) -> Shapes:
        return {"w1": (self.n,), **layer(2, self.m, 1)}

    @property
    def matrix_shapes(self) -> dict[str, tuple[int, int]]:
        return super().matrix_shapes | {"w1": (self.m, self.g)}

    def predict(self, f: Plain, p: Arrays, x: Array) -> Array:
        h = f.sigmoid((x * p["w1"][None]).reshape(-1, self.m, self.g).sum(2))
        return f.linear(h, p["w2"], p["b2"])

    def forward(self, ops: Ops, p: Matrices, x: Matrix, y: Matrix) -> tuple[Matrix, Matrices]:
        h = ops.sigmoid(ops.group_dot(x, p["w1"]))
        error = ops.row_sum(h * p["w2"].T) + p["b2"] - y
        return error * error, {"h": h, "error": error}

    def backward(self, ops: Ops, p: Matrices, x: Matrix, saved: Matrices, dloss: float) -> Matrices:
        h = saved["h"]
        dout = 2 * dloss * saved["error"]
        dz = dout * p["w2"].T * h * (1 - h)
        return {"w1": ops.group_outer(x, dz), "w2": ops.column_sum(h * dout).T, "b2": ops.column_sum(dout)}
