from handgrad.model.networks.base import Shapes, layer
from handgrad.model.networks.plain import Array, Arrays, Plain
from handgrad.model.networks.variant import Variant
from handgrad.model.ops import Matrices, Matrix, Ops


class ManyOutputs(Variant):
    """Two layers and n/32 outputs.

    h = σ(x w1 + b1)            dout = 2 (out − y) / B
    out = h w2 + b2             dw2 = hᵀ dout       db2 = Σ dout
                                dz = dout w2ᵀ ⊙ h (1 − h)
                                dw1 = xᵀ dz         db1 = Σ dz
    """

    number = 4
    formula = "FC2(σ(FC1 x))"
    narrowing = 8

    def _set_sizes(self, n: int, m: int) -> None:
        super()._set_sizes(n, m)
        self.outputs = self.n // 32

    @classmethod
    def least_n(cls) -> int:
        return 32

    @property
    def shapes(self) -> Shapes:
        return layer(1, self.n, self.hidden) | layer(2, self.hidden, self.outputs)

    def predict(self, f: Plain, p: Arrays, x: Array) -> Array:
        return f.linear(f.sigmoid(f.linear(x, p["w1"], p["b1"])), p["w2"], p["b2"])

    def forward(self, ops: Ops, p: Matrices, x: Matrix, y: Matrix) -> tuple[Matrix, Matrices]:
        h = ops.sigmoid(ops.matmul(x, p["w1"]) + p["b1"])
        error = ops.matmul(h, p["w2"]) + p["b2"] - y
        return ops.row_sum(error * error), {"h": h, "error": error}

    def backward(self, ops: Ops, p: Matrices, x: Matrix, saved: Matrices, dloss: float) -> Matrices:
        h = saved["h"]
        dout = 2 * dloss * saved["error"]
        dw2 = ops.matmul(h.T, dout)  # before dw1, so that h need not outlive dz
        dz = ops.matmul(dout, p["w2"].T) * h * (1 - h)
        return {
            "w1": ops.matmul(x.T, dz),
            "b1": ops.column_sum(dz),
            "w2": dw2,
            "b2": ops.column_sum(dout),
        }
