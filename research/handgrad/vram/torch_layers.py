"""What each function of a plain formula allocates and saves in PyTorch on a CUDA GPU, forward and backward.

An argument is never rebound, since the real function holds it until it returns. Scalars are left out, but for the loss.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from handgrad.model import ArrayOps
from handgrad.model.primitives import joined_shape
from handgrad.vram.torch_scratch import CUBLAS_LT_WORKSPACE, cublas_workspace
from handgrad.vram.torch_tape import INT64, Tape, TapeTensor
from handgrad.vram.torch_trace import Storage


class ShapeOps(ArrayOps):
    def __init__(self, tape: Tape, operand: int, sums: int) -> None:
        """The item sizes of a matmul's operands and of the loss. They differ under autocast."""
        super().__init__()
        self.tape, self.operand, self.sums = tape, operand, sums
        self._cast_parameters: dict[TapeTensor, TapeTensor] = {}
        self._workspaces: dict[str, list[Storage]] = {}

    @contextmanager
    def autocast(self) -> Iterator[None]:
        """A parameter is cast once, and its copy is kept at least to the end of the block."""
        yield
        self._cast_parameters.clear()

    def linear(self, a: TapeTensor, w: TapeTensor, b: TapeTensor) -> TapeTensor:
        return self._addmm(self._cast(b), self._cast(w), self._cast(a))

    def matmul(self, a: TapeTensor, w: TapeTensor) -> TapeTensor:
        return self._addmm(None, self._cast(w), self._cast(a))

    def _addmm(self, b: TapeTensor | None, w: TapeTensor, a: TapeTensor) -> TapeTensor:
        a_shape, w_shape, has_bias = a.shape, w.shape, b is not None
        for_da, for_dw = w if a.node else None, a if w.node else None

        def derivative(dz: TapeTensor) -> list[TapeTensor | None]:
            da = self._matmul(a_shape, for_da, "backward thread") if for_da else None
            dw = self._matmul(w_shape, for_dw, "backward thread") if for_dw else None
            return [dz, da, dw] if has_bias else [da, dw]

        z = self._matmul((a_shape[0], w_shape[1]), a, "main thread")
        if has_bias and min(w_shape) > 1:  # then cuBLASLt adds the bias
            self._keep_workspace("cuBLASLt", CUBLAS_LT_WORKSPACE)
        return self.tape.record(z, [b, a, w] if b else [a, w], derivative)

    def function(self, name: str, z: TapeTensor) -> TapeTensor:
        return getattr(self, name, self.abs)(z)

    def _keeping_result(self, z: TapeTensor) -> TapeTensor:
        """A function whose derivative needs its result, and not its argument."""
        h = z.like()
        return self.tape.record(h, [z], lambda _: [h.like()])

    relu = sigmoid = tanh = sqrt = _keeping_result

    def abs(self, z: TapeTensor) -> TapeTensor:
        return self.tape.record(z.like(), [z], lambda _: [z.like()])

    def exp(self, z: TapeTensor) -> TapeTensor:
        return self._keeping_result(z.to(self.sums))

    def log(self, z: TapeTensor) -> TapeTensor:
        return self.abs(z.to(self.sums))

    def if_positive(self, test: TapeTensor, then: TapeTensor | float, otherwise: TapeTensor | float) -> TapeTensor:
        mask, branches = self.tape.empty(test.shape, 1), [a for a in (then, otherwise) if isinstance(a, TapeTensor)]
        shape = np.broadcast_shapes(test.shape, *(branch.shape for branch in branches))
        chosen, count = self.tape.empty(shape, max(a.itemsize for a in branches or [test])), len(branches)
        return self.tape.record(chosen, branches, lambda grad: [mask and grad.like() for _ in range(count)])

    def row_max(self, a: TapeTensor) -> TapeTensor:
        return self.tape.record(self.tape.empty((a.shape[0], 1), a.itemsize), [a], lambda _: [a.like()])

    def mean_sum(self, a: TapeTensor) -> TapeTensor:
        shape = a.shape
        return self.tape.record(self.tape.empty((), self.sums), [a], lambda grad: [grad.view(shape, "scattered")])

    def join(self, *pieces_and_axis: Any) -> TapeTensor:
        pieces = pieces_and_axis[:-1]
        shapes = [piece.shape for piece in pieces]
        shape = joined_shape(shapes, pieces_and_axis[-1])
        joined = self.tape.empty(shape, max(piece.itemsize for piece in pieces))
        return self.tape.record(joined, pieces, lambda grad: [grad.view(shape) for shape in shapes])

    def flip(self, a: TapeTensor, axis: int) -> TapeTensor:
        return self.tape.record(a.like(a.kind), [a], lambda grad: [grad.like()])

    def shift(self, a: TapeTensor, detail: Any) -> TapeTensor:
        shape = a.shape
        return self.tape.record(self.tape.empty(detail[1], a.itemsize), [a], lambda grad: [grad.view(shape).like()])

    def arange(self, count: int) -> TapeTensor:
        return self.tape.empty((count,), INT64)

    def dropout(self, a: TapeTensor, detail: tuple[int, float]) -> TapeTensor:
        if detail[1] == 0:
            return a
        mask = self.tape.empty(a.shape, 1)
        return self.tape.record(a.like(), [a], lambda grad: [self.tape.empty(mask.shape, grad.itemsize)])

    def mean_squares(self, a: TapeTensor) -> TapeTensor:
        saved = a.to(self.sums)

        def derivative(_: TapeTensor) -> list[TapeTensor]:
            power, doubled = saved.like(), saved.like()  # grad · (2 · a¹), one operation at a time
            return [power + doubled]

        squares = saved.like()
        total = self.tape.empty((), self.sums)
        del squares
        return self.tape.record(total, [saved], derivative)

    def mse_loss(self, out: TapeTensor, y: TapeTensor) -> TapeTensor:
        """The result is made in the shape of `out` and then shrunk to a scalar, which keeps all that storage."""
        saved = out.to(self.sums)
        loss = saved.like().view(())
        saved.like()  # the squares
        return self.tape.record(loss, [saved], lambda _: [saved.like()])

    def cross_entropy(self, logits: TapeTensor, labels: TapeTensor) -> TapeTensor:
        """On CUDA, autocast leaves log_softmax in 16 bits, and casts its result for nll_loss."""
        log_p = self._keeping_result(logits).to(self.sums)
        return self.tape.record(self.tape.empty((), self.sums), [log_p], lambda _: [log_p.like()])

    def _cast(self, a: TapeTensor) -> TapeTensor:
        is_parameter = a.node is not None and a.node.rule is None
        if not is_parameter:
            return a.to(self.operand)
        if a not in self._cast_parameters:
            self._cast_parameters[a] = a.to(self.operand)
        return self._cast_parameters[a]

    def _matmul(self, shape: tuple[int, ...], factor: TapeTensor, thread: str) -> TapeTensor:
        result, packed = self.tape.empty(shape, self.operand), factor.packed("workspace")
        self._keep_workspace(thread, cublas_workspace(self.tape.limits))
        del packed
        return result

    def _keep_workspace(self, owner: str, size: int) -> None:
        if owner not in self._workspaces:
            self._workspaces[owner] = self.tape.scratch(size)
