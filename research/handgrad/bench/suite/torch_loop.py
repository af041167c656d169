"""A PyTorch user's training loop, with fused Adam. On a GPU, the compiled step and its update are one CUDA graph."""

import statistics
from collections.abc import Iterator
from typing import Any

import torch

from handgrad.backends import arrays
from handgrad.backends.baselines.torch import TorchBackend, capture
from handgrad.bench.config import Cell
from handgrad.bench.suite.task import Task
from handgrad.bench.timing.measure import open_cell


class TorchLoop:
    def __init__(self, cell: Cell, task: Task) -> None:
        backend, on_gpu, first = open_cell(cell), cell.device == "gpu", task.net.init()
        assert isinstance(backend, TorchBackend)
        (rows, targets), plain = task.load(task.rows), backend.loss_function(task.batch)
        x = backend.convert(rows, "fp32", None)
        y = None if targets is None else backend.convert(targets, backend.y_type, None)
        params = {name: backend.convert(values, "fp32", None).requires_grad_() for name, values in first.items()}
        adam = torch.optim.Adam(params.values(), task.rate, fused=True, capturable=on_gpu)
        operand, picks = arrays.torch_dtype(backend.precision.operand), torch.arange(task.batch, device=x.device)

        def loss_of(params: dict[str, Any], x: Any, y: Any, picks: Any) -> Any:
            """These are the casts of autocast. Adam's steps do not depend on the loss scale of fp16."""
            narrow = {name: values.to(operand) for name, values in params.items()}
            return plain(narrow, x[picks].to(operand), None if y is None else y[picks], None)

        is_compiled = cell.backend == "torch-compile"
        loss_function = torch.compile(loss_of, fullgraph=True, dynamic=False) if is_compiled else loss_of

        def step() -> Any:
            adam.zero_grad()
            loss = loss_function(params, x, y, picks)
            loss.backward()
            adam.step()
            return loss.detach()

        self._backend, self._task, self._picks, self._step = backend, task, picks, step
        if on_gpu:
            with backend.settings():
                self._step = capture(step)
            for name, values in params.items():  # the capture's warm-up has taken steps
                values.detach().copy_(torch.from_numpy(first[name]))
                for moment in adam.state[values].values():
                    moment.zero_()

    def _losses(self) -> Iterator[Any]:
        with self._backend.settings():
            for picks in torch.randperm(self._task.rows, device=self._picks.device).split(self._task.batch):
                self._picks.copy_(picks)
                yield self._step()

    def start_epoch(self) -> None:
        for _ in self._losses():
            pass

    def checked_epoch(self) -> float:
        return statistics.fmean(map(float, self._losses())) / self._backend.loss_scale(self._task.batch)

    def wait(self, _: None) -> None:
        self._backend.wait(None)
