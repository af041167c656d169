"""Runs a traced program under PyTorch's autograd, and keeps every value, so that each can be read and differentiated.

Plain autograd multiplies a zero gradient by the NaN slope of a side that `if_positive` did not take. Here no gradient
passes through an element that is not finite.
"""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from handgrad.backends.baselines.torch import TorchOps
from handgrad.model import ARITHMETIC, FUNCTIONS, MATMULS, VIEWS, Program, Value, dropout, evaluate, step_detail

_SMOOTH = {name for name, row in FUNCTIONS.items() if not row.is_piecewise_linear}
_EXACT = {"number", "dloss", "batch", "row", "join", "negate", "if_positive", *VIEWS}  # they make no NaN, either way
_ROUNDED = {*"+-*/", *_SMOOTH, *MATMULS, "row_sum", "column_sum", "cross_entropy"}
_COARSE_ROUNDING = 2.0**-42  # a thousand times that of float64


@dataclass(frozen=True)
class Point:
    """A program's inputs, all as matrices. Only labels are integers."""

    inputs: dict[str, Tensor]
    seed: int  # of the dropout masks

    @property
    def batch(self) -> int:
        return len(self.inputs["x"])

    def moved(self, direction: Mapping[str, Tensor], length: float) -> "Point":
        return Point(self.inputs | {name: self.inputs[name] + length * d for name, d in direction.items()}, self.seed)


class _Ops(TorchOps):
    """Adds the primitives that only a derivation has. `dloss` is 1, so gradients are those of the sum of the losses."""

    def __init__(self, dtype: torch.dtype, keys: Any, rows: int) -> None:
        super().__init__(dtype, torch.device("cpu"), False, keys)
        self._rows = rows

    def apply(self, op: str, args: Any, detail: Any) -> Tensor:
        if op in ("number", "dloss", "batch"):
            number = {"dloss": 1, "batch": self._rows}.get(op, detail)
            return torch.tensor(number, dtype=self.sums, requires_grad=True)  # so that `if_positive(z, 1, 0)` has one
        return args[0] if op == "row" else super().apply(op, args, evaluate(detail, {"batch": self._rows}))

    def column_index(self, detail: Any) -> Tensor:
        return self.arange(detail[1][1])[None].to(self.sums)

    def one_hot(self, labels: Tensor, classes: int) -> Tensor:
        return (self.arange(classes) == labels).to(self.sums)

    def dropout_keep(self, detail: Any) -> Tensor:
        (site, threshold), shape = detail
        rows, columns = map(self.arange, shape)
        return dropout.keep(rows, columns, self.keys[site], threshold / 2**32, int).to(self.sums)

    def cross_entropy(self, logits: Tensor, labels: Tensor) -> Tensor:
        return super().cross_entropy(logits, labels[:, 0])


class Tape:
    """`replaced` values are taken as given. With `is_coarse`, each op rounds as a narrower type would."""

    def __init__(
        self,
        program: Program,
        point: Point,
        dtype: torch.dtype = torch.float64,
        is_coarse: bool = False,
        replaced: Mapping[Value, Tensor] = {},
    ) -> None:
        self.program, self.point, self.tensors = program, point, dict(replaced)
        self._is_finite = True  # so far
        self._ops = _Ops(dtype, dropout.site_keys(point.seed, program.dropout_sites), point.batch)
        for value in (value for value in program.values if value not in replaced):
            if value.op == "input":
                given = point.inputs[value.detail]
                result = given.to(dtype).detach().requires_grad_() if given.is_floating_point() else given
            else:
                result = self._apply(value, args := [self.tensors[arg] for arg in value.args])
                result = _coarsened(value.op, args, result) if is_coarse and value.op in _ROUNDED else result
            self.tensors[value] = result

    def _apply(self, value: Value, args: list[Tensor]) -> Tensor:
        op, detail = value.op, step_detail(value)
        result = self._ops.apply(op, args, detail)
        if op not in _EXACT and not is_finite(result):
            self._is_finite = False
        if op in _EXACT or (self._is_finite and op != "sqrt"):
            return result
        if op in ARITHMETIC:
            fine = functools.reduce(torch.logical_and, (each.isfinite() for each in (result, *args)))
            fine = fine & (result > 0) if op == "sqrt" else fine  # its slope at 0 is infinite
            tamed = [arg.where(fine, 1) for arg in args]
        else:
            fine, tamed = result.isfinite(), [arg.where(arg.isfinite(), 0) for arg in args]
        return self._ops.apply(op, tamed, detail).where(fine, result.detach())

    @functools.cached_property
    def outputs(self) -> dict[str, Tensor]:
        """The sum of the rows' losses, and any gradients in the shapes of their inputs."""
        found = {name: self.tensors[value] for name, value in self.program.outputs.items()}
        loss = found.pop("loss")
        total = loss.sum() if loss.dim() else loss * self.point.batch
        return {"loss": total} | {name: grad.reshape(self.point.inputs[name].shape) for name, grad in found.items()}

    def gradients(self, number: Tensor) -> dict[Value, Tensor]:
        """Returns the gradient of `number` with respect to every value."""
        varied = {value: tensor for value, tensor in self.tensors.items() if tensor.requires_grad}
        grads = torch.autograd.grad(number, list(varied.values()), retain_graph=True, materialize_grads=True)
        return dict(zip(varied, grads, strict=True))

    @functools.cached_property
    def adjoints(self) -> dict[Value, Tensor]:
        return self.gradients(self.outputs["loss"])

    @functools.cached_property
    def by_autograd(self) -> dict[str, Tensor]:
        """The loss, and its gradient with respect to each input."""
        grads = {name: self.adjoints[value] for name, value in self.program.inputs.items() if value in self.adjoints}
        return {"loss": self.outputs["loss"]} | grads

    @functools.cached_property
    def selected(self) -> dict[Value, Tensor]:
        """For each value, a mask of the elements that no later `if_positive` discards."""
        masks = {
            value: torch.ones_like(self.tensors[value], dtype=torch.bool) for value in self.program.outputs.values()
        }
        for value in reversed(self.program.values):
            for place, arg in enumerate(value.args):
                mask, shape = masks[value], self.tensors[arg].shape
                if value.op == "if_positive" and place:
                    mask = mask & ((self.tensors[value.args[0]] > 0) == (place == 1))
                mask = mask.sum_to_size(shape) > 0 if value.op in ARITHMETIC else mask.any().expand(shape)
                masks[arg] = mask | masks.get(arg, False)
        return masks

    def first_not_finite(self, output: str) -> Value:
        """Follows an output's NaN or infinity back to the value where it arose."""
        value = self.program.outputs[output]
        while spoilt := [arg for arg in value.args if not self.tensors[arg][self.selected[arg]].isfinite().all()]:
            value = spoilt[0]
        return value


def is_finite(tensor: Tensor) -> bool:
    return math.isfinite(tensor.detach().sum())


def _coarsened(op: str, args: list[Tensor], result: Tensor) -> Tensor:
    """The error is a function of the number, as rounding is, so that numbers which are equal stay equal."""
    error = _COARSE_ROUNDING * torch.sin(2.0**40 * result.detach().frexp().mantissa).nan_to_num()
    if op in ("+", "-"):  # adding 0 is exact
        error = error * (result != args[0]) * (result != args[1])
    nothing = (args[0] - args[0].detach()).nan_to_num()  # whose slope is 1
    if op == "cross_entropy":  # autograd rounds inside its own slopes too, such as softmax − 1 and 1 − tanh²
        result = result + _COARSE_ROUNDING * nothing.sum()
    elif op in _SMOOTH:
        result = result + error * result.detach().nan_to_num(0, 0, 0) * nothing
    return result * (1 + error)
