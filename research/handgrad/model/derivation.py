"""Runs a network's hand derivation on any set of ops, and averages its rows."""

from handgrad.model.networks.base import Network
from handgrad.model.ops import Matrices, Matrix, Ops
from handgrad.model.precision import Precision

# fp16 is accurate from about 1e-5 to 65,504, and dz / B falls below that at large batches. So each row's loss is
# weighted by this constant while gradients pass through fp16, and the 1/B follows in fp32. The value leaves room for
# errors from about 1e-4 to 4,000.
_FP16_ROW_WEIGHT = 8.0


def run_forward(net: Network, ops: Ops, p: Matrices, x: Matrix, y: Matrix) -> tuple[Matrix, Matrices]:
    """The loss [1, 1], and what backward needs."""
    row_losses, saved = net.forward(ops, p, x, y)
    return ops.column_sum(row_losses) * (1 / x.shape[0]), saved


def run_backward(net: Network, ops: Ops, p: Matrices, x: Matrix, saved: Matrices, precision: Precision) -> Matrices:
    """The gradient of the loss, in the shapes of `net.matrix_shapes`."""
    batch = x.shape[0]
    if precision.operand != "fp16":
        return net.backward(ops, p, x, saved, 1 / batch)
    grads = net.backward(ops, p, x, saved, _FP16_ROW_WEIGHT)
    return {name: grad * (1 / (_FP16_ROW_WEIGHT * batch)) for name, grad in grads.items()}
