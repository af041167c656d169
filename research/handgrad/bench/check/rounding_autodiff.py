"""Runs of autograd on the plain loss that round where a baseline rounds: after each operation, both ways."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from handgrad.backends import arrays
from handgrad.backends.baselines.torch import TorchBackend, TorchOps
from handgrad.bench.check.cases import Case
from handgrad.bench.check.rounding import Rounder, Run, Tensors
from handgrad.model import Layer, Network, Precision, dropout

_MATMULS = {"mm", "addmm"}
_COPIES = {"relu", "threshold_backward", "where", "abs", "neg", "amax", "clone", "cat", "flip", "index"}
_COPIES |= {"constant_pad_nd", "slice_backward", "select_backward", "_unsafe_view"}


class _Rounding(TorchDispatchMode):
    """Rounds each result of type `narrow`, which stands for the operand type. In tf32, only matmuls round."""

    def __init__(self, rounder: Rounder, narrow: torch.dtype) -> None:
        super().__init__()
        self._rounder, self._narrow = rounder, narrow

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or else PyTorch imports its compiler, which takes seconds

    def __torch_dispatch__(self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        name, is_tf32 = op.overloadpacket.__name__, self._rounder.precision.name == "tf32"
        if is_tf32 and name in _MATMULS:
            args = (*args[:-2], *map(self._rounded, args[-2:]))
        result = op(*args, **kwargs or {})
        is_new = not (op.is_view or name in _COPIES or name.endswith("_"))
        return self._rounded(result) if is_new and not is_tf32 else result

    def _rounded(self, result: Any) -> Any:
        if not isinstance(result, torch.Tensor) or result.dtype != self._narrow:
            return result
        return torch.from_numpy(self._rounder(result.detach().numpy()))


def autodiff_run(net: Network, precision: Precision, batch: int) -> Run:
    """Each row has the weight that it has in the whole `batch`, so that fp16 underflows as it does there.

    float32 stands for a 16-bit type, and float64 for the sums, so PyTorch promotes the types as it would the real ones.
    """
    cpu, scale = torch.device("cpu"), TorchBackend(net, precision, "cpu").loss_scale(batch)
    narrow = "fp32" if precision.is_narrow else "fp64"
    wide = "fp64" if precision.operand != precision.sums else narrow

    is_layer, names = isinstance(net, Layer), net.differentiable

    def run(case: Case, number: int | None) -> Tensors:
        params = {name: arrays.to_torch(values, cpu, narrow).requires_grad_() for name, values in case.params.items()}
        x = arrays.to_torch(case.x, cpu, narrow).requires_grad_(is_layer)
        weight = len(case.x) if is_layer else scale * len(case.x) / batch
        y = None if case.y is None else arrays.to_torch(case.y, cpu, "labels" if net.target == "labels" else wide)
        keys = torch.from_numpy(dropout.key_array(case.seed, net.dropout_sites).astype("int64"))
        rounding = contextlib.nullcontext() if number is None else _Rounding(Rounder(precision, number), x.dtype)
        with torch.enable_grad(), rounding:
            ops, inputs = TorchOps(arrays.torch_dtype(wide), cpu, False, keys), [params.get(name, x) for name in names]
            if is_layer and net.target == "values":
                grads = torch.autograd.grad(out := net.run_predict(ops, params, x), inputs, y)
                first = {"out": out.detach().numpy() / weight}
            else:
                grads = torch.autograd.grad((loss := net.run_loss(ops, params, x, y)) * weight, inputs)
                first = {"loss": loss.detach().numpy()}
        return first | {name: grad.numpy() / weight for name, grad in zip(names, grads, strict=True)}

    return run
