"""A short way from torch CUDA tensors to a compiled step, since the general one costs more than a small step does."""

from collections.abc import Mapping
from typing import Any

import torch

from handgrad import arrays, dropout
from handgrad.backends.base import Result
from handgrad.backends.compiled import CompiledBackend, cached_by_batch


class DirectCall:
    def __init__(self, backend: CompiledBackend[Any]) -> None:
        self._backend, self._net = backend, backend.net
        self._shapes, self._operand = backend.net.shapes, arrays.torch_dtype(backend.precision.operand)
        self._layout = cached_by_batch(self._lay_out)

    def _lay_out(self, batch: int) -> tuple[Any, ...]:
        """The program, the floats of the arena and of the results, and each result's (shape, strides, offset)."""
        plan, program = self._backend.step_program(batch)
        views = [
            (shape, torch.empty(shape, device="meta").stride(), plan.results[name].offset // 4)
            for name, shape in {"loss": (), **self._shapes}.items()
        ]
        return program, plan.arena_bytes // 4, plan.results_bytes // 4, views

    def __call__(self, params: Mapping[str, Any], x: torch.Tensor, y: Any, seed: int) -> Result | None:
        """None unless every argument can be used as it lies. The general way then converts it, or names its fault."""
        net, shapes, operand = self._net, self._shapes, self._operand
        if x.dim() != 2 or not (batch := x.shape[0]) or type(params) is not dict or params.keys() != shapes.keys():
            return None
        wanted: list[tuple[Any, tuple[int, ...], torch.dtype]] = [(x, (batch, net.n), operand)]
        if net.target == "values" and isinstance(y, torch.Tensor) and y.is_cuda and y.is_floating_point():
            wanted.append((y if y.dtype is torch.float32 else y.detach().float(), (batch, net.outputs), torch.float32))
        elif net.target != "input" or y is not None:
            return None
        wanted += [(params[name], shape, operand) for name, shape in shapes.items()]
        addresses = []
        for tensor, shape, dtype in wanted:
            if not (isinstance(tensor, torch.Tensor) and tensor.dtype is dtype and tensor.shape == shape):
                return None
            if tensor.get_device() != 0 or not tensor.is_contiguous() or (address := tensor.data_ptr()) % 16:
                return None
            addresses.append(address)
        program, arena_floats, result_floats, views = self._layout(batch)
        results = x.new_empty(result_floats, dtype=torch.float32)
        arena = results.new_empty(arena_floats)
        keys = dropout.site_words(seed, net.dropout_sites) if net.dropout_sites else ()
        with self._backend.lock:
            program.bind([arena.data_ptr(), results.data_ptr(), *addresses, *keys])
            program.run(torch._C._cuda_getCurrentRawStream(0))  # the public call takes 30 times as long
        loss, *grads = [results.as_strided(*view) for view in views]
        return loss, dict(zip(shapes, grads, strict=True))
