"""A network's plain loss as XLA's ops, and the ops that `jax.grad` adds to them."""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from handgrad.model import ArrayOps, Network
from handgrad.model.primitives import joined_shape
from handgrad.vram.xla_graph import Matmuls, Op, column_sum, loop, post_order, row_sum, stored

Pull = Callable[[Op], Op]  # from a result's cotangent to an operand's


@dataclass(eq=False)
class _Array:
    op: Op
    shape: tuple[int, ...]
    pulls: list[tuple["_Array", Pull]] = field(default_factory=list)  # of the operands that depend on parameters
    is_parameter: bool = False

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def like(self, *args: Op, is_costly: bool = False) -> Op:
        return loop(self.size, self.op.itemsize, *args, is_costly=is_costly)

    def summed(self, cotangent: Op, elements: int) -> Op:
        """The transpose of broadcasting it to that many elements."""
        if elements == self.size:
            return cotangent if cotangent.itemsize == self.op.itemsize else self.like(cotangent)
        if self.shape[0] > 1 and self.shape[-1] == 1:
            return row_sum(cotangent, self.size, self.op.itemsize)
        return column_sum(cotangent, elements // self.size, self.size, self.op.itemsize)

    def moved(self, shape: tuple[int, ...]) -> "_Array":
        if math.prod(shape) == self.size:
            return _result(self.op, shape, (self, lambda d: d))
        return _result(loop(math.prod(shape), self.op.itemsize, self.op), shape, (self, self.like))

    def _binary(self, other: Any, is_linear: bool) -> "_Array":
        operands = [self, other] if isinstance(other, _Array) else [self]
        shape = np.broadcast_shapes(*(operand.shape for operand in operands))
        size, ops = math.prod(shape), [operand.op for operand in operands]
        itemsize = max(op.itemsize for op in ops)

        def pull(a: _Array) -> Pull:
            others = [op for op in ops if op is not a.op] or ops
            return lambda d: a.summed(d if is_linear else loop(size, itemsize, d, *others), size)

        return _result(loop(size, itemsize, *ops), shape, *((a, pull(a)) for a in operands))

    def __add__(self, other: Any) -> "_Array":
        return self._binary(other, is_linear=True)

    def __mul__(self, other: Any) -> "_Array":
        return self._binary(other, is_linear=False)

    __radd__ = __sub__ = __rsub__ = __mod__ = __add__
    __rmul__ = __truediv__ = __rtruediv__ = __mul__

    def __neg__(self) -> "_Array":
        return self + 0

    @property
    def T(self) -> "_Array":
        return self.moved(self.shape[::-1])

    def __getitem__(self, index: Any) -> "_Array":
        if not isinstance(index, _Array):
            return self.moved(np.broadcast_to(False, self.shape)[index].shape)

        gathered = loop(index.size, self.op.itemsize, self.op, is_costly=True)
        return _result(gathered, index.shape, (self, lambda d: _scatter(d, self.size, self.op.itemsize)))

    def reshape(self, *shape: int) -> "_Array":
        return self.moved(tuple(self.size // -math.prod(shape) if size < 0 else size for size in shape))

    def sum(self, axis: int) -> "_Array":
        shape = self.shape[:axis] + self.shape[axis:][1:]
        return _result(row_sum(self.op, math.prod(shape), self.op.itemsize), shape, (self, self.like))


def _result(op: Op, shape: tuple[int, ...], *pulls: tuple[_Array, Pull]) -> _Array:
    return _Array(op, shape, [(a, pull) for a, pull in pulls if a.pulls or a.is_parameter])


def _scatter(values: Op, elements: int, itemsize: int) -> Op:
    """The transpose of a gather. To add in a fixed order, XLA sorts indices, values and places, and scans them."""
    indices = Op("call", (values,), values.elements, 4)
    ordered = tuple(Op("call", (indices,), values.elements, 4) for _ in range(3))
    totals = Op("call", (Op("call", ordered, values.elements, 4),), values.elements, 4)
    return Op("call", (*ordered, totals), elements, itemsize)


class _Tracer(ArrayOps):
    def __init__(self, matmuls: Matmuls, trains: bool) -> None:
        super().__init__()
        self._matmuls, self._trains = matmuls, trains
        self._zeros: dict[Hashable, list[Op]] = {}  # for each ReLU's shape and type, its zeros if they are stored

    def linear(self, a: _Array, w: _Array, b: _Array) -> _Array:
        """cuBLAS adds the bias."""
        z = self.matmul(a, w)
        return _result(z.op, z.shape, (b, lambda d: b.summed(d, z.size)), *z.pulls)

    def matmul(self, a: _Array, w: _Array) -> _Array:
        (rows, depth), columns, itemsize = a.shape, w.shape[1], w.op.itemsize
        return _result(
            self._matmuls(a.op, w.op, (rows, depth, columns), itemsize),
            (rows, columns),
            (w, lambda d: self._matmuls(a.op, d, (depth, rows, columns), itemsize, "TN")),
            (a, lambda d: self._matmuls(d, w.op, (rows, columns, depth), itemsize, "NT")),
        )

    def function(self, name: str, z: _Array) -> _Array:
        return getattr(self, name, self.log)(z)

    def sigmoid(self, z: _Array) -> _Array:
        h = z.like(z.op, is_costly=True)
        return _result(h, z.shape, (z, lambda d: z.like(d, h)))

    tanh = exp = sigmoid

    def log(self, z: _Array) -> _Array:
        return _result(z.like(z.op, is_costly=True), z.shape, (z, lambda d: z.like(d, z.op)))

    def abs(self, z: _Array) -> _Array:
        return z * z

    def if_positive(self, test: _Array, then: Any, otherwise: Any) -> _Array:
        mask = _Array(test.op, test.shape)
        return mask * then + mask * otherwise

    def row_max(self, a: _Array) -> _Array:
        return self.row_sum(a * a)

    def column_sum(self, a: _Array) -> _Array:
        return _result(column_sum(a.op, a.shape[0], a.shape[1], a.op.itemsize), (1, a.shape[1]), (a, a.like))

    def relu(self, z: _Array) -> _Array:
        """cuBLAS applies it too, if nothing else reads z."""
        if z.op.scratch and not self._trains:
            return z
        zeros = self._zeros.setdefault((z.shape, z.op.itemsize), [])
        return _result(z.like(z.op), z.shape, (z, lambda d: z.like(d, z.op, *zeros)))

    def dropout(self, a: _Array, detail: Any) -> _Array:
        return _result(a.like(a.op), a.shape, (a, a.like)) if self._trains else a

    def join(self, *pieces_and_axis: Any) -> _Array:
        pieces, axis = pieces_and_axis[:-1], pieces_and_axis[-1]
        shape = joined_shape([piece.shape for piece in pieces], axis)
        joined = loop(math.prod(shape), pieces[0].op.itemsize, *(piece.op for piece in pieces))
        return _result(joined, shape, *((piece, piece.like) for piece in pieces))

    def flip(self, a: _Array, axis: int) -> _Array:
        return _result(a.like(a.op), a.shape, (a, a.like))

    def shift(self, a: _Array, detail: Any) -> _Array:
        return a.moved(detail[1])

    def arange(self, count: int) -> _Array:
        return _Array(loop(count, 4), (count,))

    def mean_squares(self, a: _Array) -> _Array:
        return _result(row_sum(a.op, 1, 4), (), (a, lambda _: a.like(a.op)))

    mean_sum = mean_squares

    def cross_entropy(self, logits: _Array, labels: _Array) -> _Array:
        """The shifted logits are stored in fp32, and so is the one-hot matrix that the labels' gather turns into."""
        rows, size = logits.shape[0], logits.size
        shifted = stored(loop(size, 4, logits.op))
        totals = row_sum(shifted, rows, 4)
        onehot = _scatter(labels.op, size, 4)
        if (zeros := self._zeros.get((logits.shape, 4))) is not None:  # the scatter then starts from a copy of those
            zeros.append(Op("call", (), size, 4))
            onehot.args += tuple(zeros)
        slopes = logits.like(onehot, row_sum(onehot, rows, 4), shifted, totals, is_costly=True)
        return _result(row_sum(loop(rows, 4, shifted, totals, labels.op), 1, 4), (), (logits, lambda _: slopes))


def _loss(net: Network, rows: int, inputs: dict[str, Op], tracer: _Tracer) -> tuple[_Array, dict[str, _Array]]:
    itemsize = inputs["x"].itemsize
    narrow = {name: op if itemsize == 4 else loop(op.elements, itemsize, op) for name, op in inputs.items()}
    params = {name: _Array(narrow[name], shape, is_parameter=True) for name, shape in net.shapes.items()}
    y = _Array(inputs["y"], (rows, inputs["y"].elements // rows)) if "y" in inputs else None
    return net.run_loss(tracer, params, _Array(inputs["x"], (rows, net.n)), y), params


def plain_loss(net: Network, rows: int, inputs: dict[str, Op], matmuls: Matmuls) -> Op:
    return stored(_loss(net, rows, inputs, _Tracer(matmuls, trains=False))[0].op)


def autodiff_step(net: Network, rows: int, inputs: dict[str, Op], matmuls: Matmuls) -> tuple[Op, dict[str, Op]]:
    loss, params = _loss(net, rows, inputs, _Tracer(matmuls, trains=True))
    cotangents = {loss: loop(1, 4)}
    for array in reversed(post_order([loss], lambda array: [operand for operand, _ in array.pulls])):
        for operand, pull in array.pulls:
            part = pull(cotangents[array])
            cotangents[operand] = operand.like(cotangents[operand], part) if operand in cotangents else part
    return loss.op, {name: cotangents[param] for name, param in params.items()}
