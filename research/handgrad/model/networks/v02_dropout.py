from handgrad.model.networks.base import Shapes, layer
from handgrad.model.networks.plain import Array, Arrays, Plain
from handgrad.model.networks.variant import Variant
from handgrad.model.ops import Matrices, Matrix, Ops


class Dropout(Variant):
    """Dropout on the input and on the hidden layer. A mask holds 0 or 1 / (1 − dropout), and is never stored.

    h = tanh(((x ⊙ mask0) w1 + b1) ⊙ mask1)     ds = 2 (out − y) (1 − out²) / B
    out = tanh(h w2 + b2)                       dw2 = hᵀ ds                 db2 = Σ ds
                                                dz = ds w2ᵀ ⊙ (1 − h²) ⊙ mask1
                                                dw1 = (x ⊙ mask0)ᵀ dz       db1 = Σ dz

    The factor of mask0 is applied after the matmul, so the kept inputs enter it unrounded.
    """

    number = 2
    formula = "tanh(FC2(tanh(drop(FC1(drop x)))))"
    narrowing = 4
    dropout_sites = 2
    ends_in_tanh = True

    @property
    def shapes(self) -> Shapes:
        return layer(1, self.n, self.hidden) | layer(2, self.hidden, 1)

    def predict(self, f: Plain, p: Arrays, x: Array) -> Array:
        z = f.linear(f.dropout(x, 0, self.dropout), p["w1"], p["b1"])
        return f.tanh(f.linear(f.tanh(f.dropout(z, 1, self.dropout)), p["w2"], p["b2"]))

    def forward(self, ops: Ops, p: Matrices, x: Matrix, y: Matrix) -> tuple[Matrix, Matrices]:
        scale = 1 / (1 - self.dropout)
        kept = ops.if_positive(ops.dropout_keep(x.shape, 0, self.dropout), x, 0)
        z = scale * ops.matmul(kept, p["w1"]) + p["b1"]
        h = ops.tanh(scale * z * ops.dropout_keep(z.shape, 1, self.dropout))
        out = ops.tanh(ops.row_sum(h * p["w2"].T) + p["b2"])
        error = out - y
        return error * error, {"kept": kept, "h": h, "out": out, "error": error}

    def backward(self, ops: Ops, p: Matrices, x: Matrix, saved: Matrices, dloss: float) -> Matrices:
        scale = 1 / (1 - self.dropout)
        h, out = saved["h"], saved["out"]
        ds = 2 * dloss * saved["error"] * (1 - out * out)
        dz = scale * ds * p["w2"].T * (1 - h * h) * ops.dropout_keep(h.shape, 1, self.dropout)
        return {
            "w1": scale * ops.matmul(saved["kept"].T, dz),
            "b1": ops.column_sum(dz),
            "w2": ops.column_sum(h * ds).T,
            "b2": ops.column_sum(ds),
        }
