from handgrad.errors import HandgradError
from handgrad.model.networks.base import Shapes, layer
from handgrad.model.networks.plain import Array, Arrays, Plain
from handgrad.model.networks.variant import Variant
from handgrad.model.ops import Matrices, Matrix, Ops


class Shifts(Variant):
    """One column of weights, used at m cyclic shifts. Build the matrix S[i, k] = w1[(i − k) mod n], and multiply once.

    h = σ(x S + b1)         dout = 2 (out − y) / B
    out = h w2 + b2         dw2 = hᵀ dout       db2 = Σ dout
                            dz = dout w2ᵀ ⊙ h (1 − h)
                            dS = xᵀ dz          db1 = Σ_k Σ dz_k
                            dw1[i] = Σ_k dS[(i + k) mod n, k]
    """

    number = 11
    formula = "FC2(h), h_k = σ(x @ roll(w1, k) + b1), k = 0 … m−1"
    reading = "The unshifted layer (k = 0) is one of the m."
    uses_m = True

    @classmethod
    def size_rule(cls) -> str:
        return "m ≤ n"

    def size_conditions(self) -> dict[str, bool]:
        return super().size_conditions() | {"m <= n": self.m <= self.n}

    def _check_sizes(self) -> None:
        if self.m > self.n:
            raise HandgradError(
                f"variant 11 needs m ≤ n, not m = {self.m} with n = {self.n}; "
                f"the nearest sizes that work are n = {self.m} with this m, or m = {self.n} with this n"
            )

    @property
    def shapes(self) -> Shapes:
        return layer(1, self.n, 1) | layer(2, self.m, 1)

    def predict(self, f: Plain, p: Arrays, x: Array) -> Array:
        shifts = p["w1"][:, 0][(f.arange(self.n)[:, None] - f.arange(self.m)[None, :]) % self.n]
        return f.linear(f.sigmoid(f.linear(x, shifts, p["b1"])), p["w2"], p["b2"])

    def forward(self, ops: Ops, p: Matrices, x: Matrix, y: Matrix) -> tuple[Matrix, Matrices]:
        shifts = ops.roll_columns(p["w1"], 1, self.m)
        h = ops.sigmoid(ops.matmul(x, shifts) + p["b1"])
        error = ops.row_sum(h * p["w2"].T) + p["b2"] - y
        return error * error, {"h": h, "error": error}

    def backward(self, ops: Ops, p: Matrices, x: Matrix, saved: Matrices, dloss: float) -> Matrices:
        h = saved["h"]
        dout = 2 * dloss * saved["error"]
        dz = dout * p["w2"].T * h * (1 - h)
        dshifts = ops.matmul(x.T, dz)
        return {
            "w1": ops.row_sum(ops.roll_columns(dshifts, -1, self.m)),
            "b1": ops.column_sum(ops.row_sum(dz)),
            "w2": ops.column_sum(h * dout).T,
            "b2": ops.column_sum(dout),
        }
