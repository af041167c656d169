from handgrad.model.networks.base import Shapes, layer
from handgrad.model.networks.plain import Array, Arrays, Plain
from handgrad.model.networks.variant import Variant
from handgrad.model.ops import Matrices, Matrix, Ops


class Autoencoder(Variant):
    """An autoencoder: the target is x itself.

    h = relu(x w1 + b1)         dout = 2 (out − x) / B
    out = h w2 + b2             dw2 = hᵀ dout       db2 = Σ dout
                                dz = dout w2ᵀ where h > 0, else 0
                                dw1 = xᵀ dz         db1 = Σ dz
    """

    number = 1
    formula = "FC2(relu(FC1 x)), with x as the target"
    narrowing = 16
    target = "input"
    relu_biases = ("b1",)

    def _set_sizes(self, n: int, m: int) -> None:
        super()._set_sizes(n, m)
        self.outputs = self.n

    @property
    def shapes(self) -> Shapes:
        return layer(1, self.n, self.hidden) | layer(2, self.hidden, self.n)

    def predict(self, f: Plain, p: Arrays, x: Array) -> Array:
        return f.linear(f.relu(f.linear(x, p["w1"], p["b1"])), p["w2"], p["b2"])

    def forward(self, ops: Ops, p: Matrices, x: Matrix, y: Matrix) -> tuple[Matrix, Matrices]:
        h = ops.relu(ops.matmul(x, p["w1"]) + p["b1"])
        error = ops.matmul(h, p["w2"]) + p["b2"] - x
        return ops.row_sum(error * error), {"h": h, "error": error}

    def backward(self, ops: Ops, p: Matrices, x: Matrix, saved: Matrices, dloss: float) -> Matrices:
        h = saved["h"]
        dout = 2 * dloss * saved["error"]
        dz = ops.if_positive(h, ops.matmul(dout, p["w2"].T), 0)
        return {
            "w1": ops.matmul(x.T, dz),
            "b1": ops.column_sum(dz),
            "w2": ops.matmul(h.T, dout),
            "b2": ops.column_sum(dout),
        }
