"""The fast path from torch CUDA tensors to a compiled step. The general path costs more than a small step does."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from handgrad.backends import arrays
from handgrad.backends.base import Result
from handgrad.backends.compiled import CompiledBackend, cached_by_batch
from handgrad.model import dropout
from handgrad_native.pinned import PinnedRows

_TENSORS = (torch.Tensor, torch.nn.Parameter)
_UNSIGNED = {torch.int64: np.dtype(np.uint64), torch.int32: np.dtype(np.uint32)}  # so a negative label is a large one
# `torch.compile`'s own code cuts views with this, in half the time of the public call.
_view = getattr(torch._C._dynamo.guards, "_reinterpret_tensor", torch.as_strided)


class DirectCall:
    def __init__(self, backend: CompiledBackend[Any]) -> None:
        self._backend, self._net = backend, backend.net
        self._shapes, self._operand = backend.net.shapes, arrays.torch_dtype(backend.precision.operand)
        self._reads_loss = backend.precision.name == "fp16" and backend.queued_tries != "both"
        self._sites = backend.net.dropout_sites
        self._layout, self._host_labels = cached_by_batch(self._lay_out), functools.lru_cache(32)(PinnedRows)

    def _lay_out(self, batch: int) -> tuple[Any, ...]:
        """Returns the starter, each input's shape and type, the floats of the arena and the results, and the views."""
        net, (plan, program) = self._net, self._backend.build_step(batch, self._backend.queued_tries)

        def start(*values: int) -> None:
            program.bind(values[:-1])
            program.run(values[-1])

        target_shape = (batch,) if net.target == "labels" else (batch, net.outputs)
        targets = [(target_shape, torch.float32)] * (net.target != "input")
        parameters = [(shape, self._operand) for shape in self._shapes.values()]
        inputs = [((batch, net.n), self._operand), *targets, *parameters]
        loss, *grads = [
            (name, shape, torch.empty(shape, device="meta").stride(), plan.results[name].offset // 4)
            for name, shape in {"loss": (), **self._shapes}.items()
        ]
        return start, inputs, plan.arena_bytes // 4, plan.results_bytes // 4, loss[1:], grads

    def __call__(self, params: Mapping[str, Any], x: torch.Tensor, y: Any, seed: int) -> Result | None:
        """Returns None unless each argument can be used as it is. The general path then converts or refuses it."""
        net, shapes, shape = self._net, self._shapes, x.shape
        if len(shape) != 2 or shape[1] != net.n or not shape[0] or x.dtype is not self._operand or not x.is_cuda:
            return None
        if type(params) is not dict or params.keys() != shapes.keys():
            return None
        if x.requires_grad or (type(y) in _TENSORS and y.requires_grad):
            return None
        if net.target == "values" and type(y) in _TENSORS and y.is_floating_point():
            given: list[Any] = [x, y if y.dtype is torch.float32 else y.float(), *map(params.get, shapes)]
        elif net.target == "labels" and type(y) in _TENSORS and y.dtype in _UNSIGNED and y.is_contiguous():
            given = [x, y.float(), *map(params.get, shapes)]
        elif net.target == "input" and y is None:
            given = [x, *map(params.get, shapes)]
        else:
            return None
        start, inputs, arena_floats, result_floats, loss, grads = self._layout(shape[0])
        addresses = []
        for tensor, (wanted, dtype) in zip(given, inputs, strict=True):
            if not (type(tensor) in _TENSORS and tensor.dtype is dtype and tensor.shape == wanted):
                return None
            if tensor.get_device() != 0 or not tensor.is_contiguous() or (address := tensor.data_ptr()) % 16:
                return None
            addresses.append(address)
        results = x.new_empty(result_floats, dtype=torch.float32)
        arena = results.new_empty(arena_floats)
        keys = dropout.site_words(seed, self._sites) if self._sites else ()
        stream = torch._C._cuda_getCurrentRawStream(0)  # the public call takes 30 times as long
        values = (arena.data_ptr(), results.data_ptr(), *addresses, *keys, stream)
        with self._backend.lock:
            if net.target != "labels":
                start(*values)
            elif not self._start_and_check(start, values, y):
                return None
        value = _view(results, *loss)
        views = {name: _view(results, sizes, steps, first) for name, sizes, steps, first in grads}
        return None if self._reads_loss and math.isnan(value) else (value, views)  # the general path tries again

    def _start_and_check(self, start: Callable[..., None], values: tuple[int, ...], labels: torch.Tensor) -> bool:
        """Whether the labels are in range. They are read beside the step, which any label is safe in, so the GPU does
        not stand idle while the host waits for them."""
        on_host = self._host_labels((1, labels.shape[0]), _UNSIGNED[labels.dtype])
        on_host.fetch(labels.data_ptr(), values[-1])
        try:
            start(*values)
        finally:
            on_host.wait()
        return bool(on_host.array.max() < self._net.outputs)
