"""PyTorch's tensors and its autograd engine, with shapes and no values.

What a derivative rule's closure holds is what autograd saves, so a rule must not mention a tensor for its shape alone.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import Any, Literal

from handgrad.vram import torch_scratch
from handgrad.vram.torch_trace import Kind, Storage, Trace
from handgrad_native.blocks import Limits

Shape = tuple[int, ...]
Rule = Callable[["TapeTensor"], Sequence["TapeTensor | None"]]  # from the result's gradient to those of the inputs
# A view shares its storage. A scattered one has no axis of stride 1 either, so a matmul or a reshape copies it.
Layout = Literal["owner", "view", "scattered"]
FP32, INT64 = 4, 8


@dataclass(slots=True, eq=False)
class GradNode:
    """Where a tensor's gradient arrives. A parameter's has no rule, and keeps the gradient."""

    shape: Shape
    itemsize: int
    kind: Kind
    inputs: Sequence["GradNode | None"] = ()
    rule: Rule | None = None
    grad: "TapeTensor | None" = None


class Tape:
    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.trace: Trace = []
        self._nodes: list[GradNode] = []

    def empty(self, shape: Shape, itemsize: int, kind: Kind = "activations") -> "TapeTensor":
        return TapeTensor(self, shape, itemsize, Storage(self.trace, math.prod(shape) * itemsize, kind))

    def scratch(self, *sizes: int) -> list[Storage]:
        return [Storage(self.trace, size, "workspace") for size in sizes]

    def parameter(self, shape: Shape, itemsize: int) -> "TapeTensor":
        return replace(self.empty(shape, itemsize, "weights"), node=GradNode(shape, itemsize, "weights"))

    def record(self, result: "TapeTensor", inputs: Sequence["TapeTensor"], rule: Rule) -> "TapeTensor":
        nodes = [tensor.node for tensor in inputs]
        if not any(nodes):
            return result
        self._nodes.append(GradNode(result.shape, result.itemsize, result.kind, nodes, rule))
        return replace(result, node=self._nodes[-1])

    def backward(self, loss: "TapeTensor") -> None:
        """The engine runs the newest node first, and then drops its gradient and all that it saved."""
        assert loss.node
        one = loss.node.grad = loss.like()
        while self._nodes:
            _run(self._nodes.pop())
        del one


def _run(node: GradNode) -> None:
    if not (node.rule and node.grad):  # its result was only compared
        node.rule = None
        return
    grads = list(node.rule(node.grad))
    for k, target in enumerate(node.inputs):
        grads[k] = _fitted(grads[k], target)
    node.rule = node.grad = None
    for target in node.inputs:
        _accumulate(grads.pop(0), target)


def _fitted(grad: "TapeTensor | None", target: GradNode | None) -> "TapeTensor | None":
    """Undoes broadcasting and type promotion."""
    if grad is None or target is None:
        return None
    if grad.shape != target.shape:
        grad = _sum_rows(grad, target.shape)
    return grad.to(target.itemsize)


def _sum_rows(grad: "TapeTensor", shape: Shape) -> "TapeTensor":
    tape, columns = grad.tape, math.prod(shape)
    total = tape.empty(shape, grad.itemsize)
    launches = torch_scratch.column_sum_launches(math.prod(grad.shape) // columns, columns, grad.itemsize)
    carried = tape.scratch(FP32 * columns) if len(launches) > 1 and grad.itemsize < FP32 else []
    for rows in launches:
        tape.scratch(*torch_scratch.column_sum_scratch(rows, columns, grad.itemsize, tape.limits))
    del carried
    return total.view(shape)


def _accumulate(grad: "TapeTensor | None", target: GradNode | None) -> None:
    if grad is None or target is None:
        return
    if target.grad is None:
        target.grad = grad
    elif target.grad.layout != "owner":
        target.grad = grad.like()
    if target.kind == "weights":
        grad.storage.buffer.kind = target.grad.storage.buffer.kind = "gradients"


@dataclass(slots=True, eq=False)
class TapeTensor:
    """The methods and operators that the networks' plain formulas use."""

    tape: Tape
    shape: Shape
    itemsize: int
    storage: Storage
    layout: Layout = "owner"
    node: GradNode | None = None

    @property
    def kind(self) -> Kind:
        return self.storage.buffer.kind

    def like(self, kind: Kind = "activations") -> "TapeTensor":
        return self.tape.empty(self.shape, self.itemsize, kind)

    def view(self, shape: Shape, layout: Layout = "view") -> "TapeTensor":
        return TapeTensor(self.tape, shape, self.itemsize, self.storage, layout)

    def packed(self, kind: Kind = "activations") -> "TapeTensor":
        return self.like(kind) if self.layout == "scattered" else self

    def to(self, itemsize: int) -> "TapeTensor":
        if itemsize == self.itemsize:
            return self
        return self.tape.record(self.tape.empty(self.shape, itemsize, self.kind), [self], lambda grad: [grad])

    def reshape(self, *sizes: int) -> "TapeTensor":
        old = self.shape
        new = tuple(math.prod(old) // -math.prod(sizes) if size == -1 else size for size in sizes)
        return self.tape.record(self.packed().view(new), [self], lambda grad: [grad.packed().view(old)])

    def sum(self, axis: int) -> "TapeTensor":
        old = self.shape
        total = self.tape.empty(old[:axis] + old[axis + 1 :], self.itemsize)
        return self.tape.record(total, [self], lambda grad: [grad.view(old, "scattered")])

    @property
    def T(self) -> "TapeTensor":
        old = self.shape
        return self.tape.record(self.view(old[::-1]), [self], lambda grad: [grad.view(old)])

    def __neg__(self) -> "TapeTensor":
        return self.tape.record(self.like(), [self], lambda grad: [grad.like()])

    def __add__(self, other: "TapeTensor | float") -> "TapeTensor":
        if not isinstance(other, TapeTensor):
            return self.tape.record(self.like(), [self], lambda grad: [grad])
        return self.tape.record(self._broadcast(other), [self, other], lambda grad: [grad, grad])

    def __sub__(self, other: "TapeTensor | float") -> "TapeTensor":
        if not isinstance(other, TapeTensor):
            return self + other
        negates = other.node is not None
        return self.tape.record(
            self._broadcast(other), [self, other], lambda grad: [grad, grad.like() if negates else None]
        )

    def __rsub__(self, other: float) -> "TapeTensor":
        return -self

    def __mul__(self, other: "TapeTensor | float") -> "TapeTensor":
        if not isinstance(other, TapeTensor):
            return -self
        saved = [other if self.node else None, self if other.node else None]
        return self.tape.record(
            self._broadcast(other), [self, other], lambda grad: [grad.like() if factor else None for factor in saved]
        )

    def __rtruediv__(self, other: float) -> "TapeTensor":
        reciprocal = self.like()
        return other * self.tape.record(reciprocal, [self], lambda _: [reciprocal.like()])

    __radd__, __rmul__, __truediv__ = __add__, __mul__, __mul__

    def __mod__(self, divisor: int) -> "TapeTensor":
        return self.like()

    def __getitem__(self, index: Any) -> "TapeTensor":
        if isinstance(index, TapeTensor):
            return self._gather(index)
        tape, old = self.tape, self.shape
        parts, sizes, new = index if isinstance(index, tuple) else (index,), iter(old), []
        for part in parts:
            if part is None:
                new.append(1)
            elif isinstance(part, slice):
                new.append(len(range(next(sizes))[part]))
            else:
                next(sizes)
        new += sizes
        if math.prod(new) == math.prod(old):
            return self.reshape(*new)
        skips = any(isinstance(part, slice) and part.step not in (None, 1) for part in parts)
        piece = self.view(tuple(new), "scattered" if skips else "view")
        return tape.record(piece, [self], lambda grad: [tape.empty(old, grad.itemsize)])

    def _gather(self, index: "TapeTensor") -> "TapeTensor":
        tape, old = self.tape, self.shape

        def scatter(grad: TapeTensor) -> list[TapeTensor]:
            zeros = tape.empty(old, grad.itemsize)
            # CUDA sorts the indices to add in a fixed order: keys and positions, each in, out and in between.
            tape.scratch(*6 * [INT64 * math.prod(index.shape)])
            return [zeros]

        return tape.record(tape.empty(index.shape, self.itemsize, self.kind), [self], scatter)

    def _broadcast(self, other: "TapeTensor") -> "TapeTensor":
        sizes = [max(pair) for pair in zip_longest(self.shape[::-1], other.shape[::-1], fillvalue=1)]
        return self.tape.empty(tuple(sizes[::-1]), max(self.itemsize, other.itemsize))
