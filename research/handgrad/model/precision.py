"""The five precisions: how operands are held, and how closely a result must agree with float64."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from handgrad.errors import HandgradError, one_of

ITEMSIZES = {"fp64": 8, "fp32": 4, "fp16": 2, "bf16": 2, "u8": 1, "i32": 4, "i64": 8}


class _Types(dict[str, np.dtype[Any]]):
    """bf16 joins on first use: importing ml_dtypes can take longer than all of `handgrad memory`."""

    def __missing__(self, name: str) -> np.dtype[Any]:
        if name != "bf16":
            raise KeyError(name)
        import ml_dtypes

        return self.setdefault(name, np.dtype(ml_dtypes.bfloat16))


DTYPES = _Types(fp64=np.dtype(np.float64), fp32=np.dtype(np.float32), fp16=np.dtype(np.float16))
DTYPES.update(u8=np.dtype(np.uint8), i32=np.dtype(np.int32), i64=np.dtype(np.int64))


@dataclass(frozen=True)
class Precision:
    name: str
    operand: str  # the type of x, the parameters and the operands of matmuls: a key of DTYPES
    sums: str  # the type of y, sums, the loss and the gradients
    bits: int  # of the significand of a matmul's operands
    least_bound: float  # covers what no model of rounding knows, such as the order of the sums
    bound: float  # the usual bound, which is exceeded only where rounding is shown to cost more
    autodiff_bound: float  # both of those for the baselines, which round every value, and may sum in 16 bits

    @property
    def roundoff(self) -> float:
        """The largest relative error of rounding an operand to the nearest value."""
        return 2.0**-self.bits

    @property
    def is_narrow(self) -> bool:
        """Whether its operands have fewer bits than its sums, whose own rounding then hardly counts."""
        return self.name != self.sums

    def round(self, array: np.ndarray) -> np.ndarray:
        """Returns the nearest values that this precision holds exactly, in the type of its sums."""
        if self.name == "tf32":
            bits = array.astype(np.float32).view(np.uint32)
            return ((bits + np.uint32(0x1000)) & np.uint32(0xFFFFE000)).view(np.float32)
        return array.astype(DTYPES[self.operand], copy=False).astype(DTYPES[self.sums], copy=False)


PRECISIONS = {
    precision.name: precision
    for precision in (
        Precision("fp64", "fp64", "fp64", 53, 1e-10, 1e-10, 1e-10),
        Precision("fp32", "fp32", "fp32", 24, 1e-4, 1e-4, 1e-4),
        Precision("tf32", "fp32", "fp32", 11, 2e-3, 5e-3, 5e-3),
        Precision("fp16", "fp16", "fp32", 11, 2e-3, 5e-3, 5e-3),
        Precision("bf16", "bf16", "fp32", 8, 4e-3, 1e-2, 3e-2),
    )
}


def precision_named(name: object) -> Precision:
    return PRECISIONS[one_of("precision", name, PRECISIONS)]


def require_training_precision(name: str | None) -> None:
    if name == "fp64":
        raise HandgradError("training holds its weights in fp32, so it does not run in fp64")
