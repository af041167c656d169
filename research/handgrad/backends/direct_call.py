"""The fast path from torch CUDA tensors to a compiled step. The general path costs more than a small step does.

It is also the path of a step that is being captured into a CUDA graph, since there it reads nothing on the host.
"""

import functools
import math
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from handgrad.backends import arrays
from handgrad.backends.base import Result
from handgrad.backends.compiled import CompiledBackend, Executable, cached_by_batch
from handgrad.compiler.gpu.casts import FLOATS, LABELS
from handgrad.model import dropout
from handgrad_native.cache import SOURCES
from handgrad_native.driver import CudaGraph, Launch
from handgrad_native.pinned import PinnedRows
from handgrad_native.words import Slot

_TENSORS = (torch.Tensor, torch.nn.Parameter)
_FLOATS, _LABELS = ({arrays.torch_dtype(name): name for name in names} for names in (FLOATS, LABELS))
_UNSIGNED = {torch.int64: np.dtype(np.uint64), torch.int32: np.dtype(np.uint32)}  # so a negative label is a large one
# `torch.compile`'s own code cuts views and allocates with these, in half the time of the public calls.
_view = getattr(torch._C._dynamo.guards, "_reinterpret_tensor", torch.as_strided)
_empty_on_current_gpu = getattr(torch._C._dynamo.guards, "_empty_strided_cuda", None)


def _floats(count: int) -> torch.Tensor:
    if _empty_on_current_gpu and torch._C._cuda_getDevice() == 0:
        return _empty_on_current_gpu((count,), (1,), torch.float32)
    return torch.empty(count, dtype=torch.float32, device="cuda:0")


@dataclass(frozen=True, slots=True)
class _Layout:
    """A step for inputs of given shapes and types."""

    executable: Executable
    arena_floats: int
    result_floats: int
    loss: tuple[Any, ...]  # its shape, strides and offset in the results
    grads: list[tuple[Any, ...]]  # the same, after each one's name


class DirectCall:
    def __init__(self, backend: CompiledBackend[Any]) -> None:
        self._backend, self._net = backend, backend.net
        self._shapes, self._sites, self._target = backend.net.shapes, backend.net.dropout_sites, backend.net.target
        self._reads_loss = backend.precision.name == "fp16" and backend.queued_tries != "both"
        self._layout, self._host_labels = cached_by_batch(self._lay_out), functools.lru_cache(32)(PinnedRows)

    def _lay_out(self, keys_in_memory: bool, *kinds: Any) -> _Layout | None:
        """Takes each input's shape and then its type. Returns None if one is wrong."""
        net, backend, batch = self._net, self._backend, kinds[0][0] if kinds[0] else 0
        y_shape = (batch,) if net.target == "labels" else (batch, net.outputs)
        targets = {} if net.target == "input" else {"y": y_shape}
        shapes = {"x": (batch, net.n), **targets, **self._shapes}
        types = {
            name: (_LABELS if (name, net.target) == ("y", "labels") else _FLOATS).get(dtype, "")
            for name, dtype in zip(shapes, kinds[1::2], strict=True)
        }
        if not batch or list(kinds[::2]) != list(shapes.values()) or not all(types.values()):
            return None
        plan = replace(backend.plan(batch, False, backend.queued_tries), keys_in_memory=keys_in_memory)
        plan = backend.taking(plan, types)
        loss, *grads = [
            (name, shape, torch.empty(shape, device="meta").stride(), plan.results[name].offset // 4)
            for name, shape in {"loss": (), **self._shapes}.items()
        ]
        return _Layout(backend.build(plan)["step"], plan.arena_bytes // 4, plan.results_bytes // 4, loss[1:], grads)

    def __call__(self, params: Mapping[str, Any], x: torch.Tensor, y: Any, seed: Any, row: int = 0) -> Result | None:
        """Returns None unless each argument can be used as it is. The general path then converts or refuses it.

        `seed` is a checked number or tensor. `row` is the place of the first row in the whole batch.
        """
        shapes, target = self._shapes, self._target
        if not isinstance(params, dict) or len(params) != len(shapes) or (y is None) != (target == "input"):
            return None
        kinds: list[Any] = [self._sites > 0 and type(seed) is not int]
        given: Any = (x, *map(params.get, shapes)) if y is None else (x, y, *map(params.get, shapes))
        addresses = []
        for tensor in given:
            if type(tensor) not in _TENSORS or tensor.get_device() or not tensor.is_contiguous():
                return None
            if (address := tensor.data_ptr()) % 16:
                return None
            addresses.append(address)
            kinds += tensor.shape, tensor.dtype
        if x.requires_grad or (y is not None and y.requires_grad) or not (layout := self._layout(*kinds)):
            return None
        results, arena = _floats(layout.result_floats), _floats(layout.arena_floats)
        stream = torch._C._cuda_getCurrentRawStream(0)  # the public call takes 30 times as long
        with self._backend.lock:
            if self._sites:
                keys, _held = self._keys(seed, row, stream)
                addresses += keys
            layout.executable.bind((arena.data_ptr(), results.data_ptr(), *addresses))
            if target != "labels" or torch.cuda.is_current_stream_capturing():
                layout.executable.run(stream)
            elif not self._run_and_check(layout.executable, stream, y):
                return None
        value = _view(results, *layout.loss)
        if self._reads_loss and not torch.cuda.is_current_stream_capturing() and math.isnan(value):
            return None  # the general path tries again
        return value, {name: _view(results, sizes, steps, first) for name, sizes, steps, first in layout.grads}

    def captured(self, params: Mapping[str, Any], x: torch.Tensor, y: Any, seed: Any, row: int = 0) -> Result:
        """Takes checked arguments of any layout, while the stream is being captured."""

        def ready(array: Any, types: Mapping[torch.dtype, str], otherwise: torch.dtype) -> torch.Tensor:
            plain = array.detach().as_subclass(torch.Tensor)
            return arrays.aligned_tensor((plain if plain.dtype in types else plain.to(otherwise)).contiguous())

        floats = _FLOATS, torch.float32
        if y is not None:
            y = ready(y, *((_LABELS, torch.int64) if self._target == "labels" else floats))
        params = {name: ready(array, *floats) for name, array in params.items()}
        result = self(params, ready(x, *floats), y, seed, row)
        assert result is not None
        return result

    def _keys(self, seed: Any, row: int, stream: int) -> tuple[list[int], Any]:
        """Returns the dropout keys or their address, and the tensor that must outlive the launch of the step."""
        if type(seed) is int:
            if torch.cuda.is_current_stream_capturing():
                warnings.warn(
                    "a CUDA graph holds the number that seed was, so every replay will drop the same units; pass seed "
                    "as an int64 CUDA tensor, and add 1 to it in the graph",
                    stacklevel=4,
                )
            return dropout.site_words(dropout.from_row(seed, row), self._sites), None
        keys = seed.new_empty(self._sites)
        self._key_maker.bind((keys.data_ptr(), seed.data_ptr(), row))
        self._key_maker.run(stream)
        return [keys.data_ptr()], keys

    @functools.cached_property
    def _key_maker(self) -> CudaGraph:
        code = (SOURCES / "dropout_keys.ptx").read_bytes() + b"\0"
        return CudaGraph([Launch(code, "dropout_keys", 2 * self._sites, 1, 0, [Slot(0), Slot(1), Slot(2)])])

    def _run_and_check(self, executable: Executable, stream: int, labels: torch.Tensor) -> bool:
        """Whether the labels are in range. They are read beside the step, which any label is safe in, so the GPU does
        not stand idle while the host waits for them."""
        on_host = self._host_labels((1, labels.shape[0]), _UNSIGNED[labels.dtype])
        on_host.fetch(labels.data_ptr(), stream)
        try:
            executable.run(stream)
        finally:
            on_host.wait()
        return bool(on_host.array.max() < self._net.outputs)
