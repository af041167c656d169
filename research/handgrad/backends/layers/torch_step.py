"""A layer under PyTorch's autograd, for checks and timings."""

import copy
import functools
import types
from collections.abc import Callable
from typing import Any

import torch

from handgrad.backends import arrays
from handgrad.backends.base import Backend, Inputs, Phases, Result
from handgrad.backends.baselines.torch import TorchBackend, TorchOps
from handgrad.backends.layers.in_torch import torch_module
from handgrad.backends.layers.steps import LayerStep

Function = Callable[..., torch.Tensor]  # of x, and of the labels if there are any


class TorchStep(LayerStep):
    can_use_gpu = staticmethod(TorchBackend.can_use_gpu)

    def __init__(self, name: str, engine: Backend) -> None:
        super().__init__(name, engine)
        self._torch = (
            engine if isinstance(engine, TorchBackend) else TorchBackend(self.net, self.precision, self.device)
        )
        self.replays_graphs = engine.replays_graphs
        self._formula = functools.cache(self._plain)

    def convert(self, array: Any, dtype: str, x: Any) -> torch.Tensor:
        return self._torch.convert(array, dtype, x)

    def _plain(self, rows: int, is_split: bool) -> Callable[..., torch.Tensor]:
        """PyTorch keeps compiled code on a function's code object, so each size and use gets a copy of that."""
        layer, sums = self.net, arrays.torch_dtype(self.precision.sums)
        emulate_tf32 = self.precision.name == "tf32" and self.device == "cpu"

        def plain(params: Any, x: Any, *labels: Any) -> torch.Tensor:
            ops = TorchOps(sums, x.device, emulate_tf32, None)
            return layer.run_loss(ops, params, x, *labels) if labels else layer.run_predict(ops, params, x)

        if self.name != "torch-compile":
            return plain
        own = types.FunctionType(plain.__code__.replace(), plain.__globals__, closure=plain.__closure__)
        return torch.compile(own, fullgraph=True, dynamic=False)

    def _functions(self, params: dict[str, Any], rows: int) -> tuple[Function, Function]:
        """Returns the layer for a whole step, and for passes that run apart."""
        if not self.by_hand:
            return functools.partial(self._formula(rows, False), params), functools.partial(
                self._formula(rows, True), params
            )
        with torch.device("meta"):
            module = torch_module(self.net, self.name, self.precision.name)
        module.load_state_dict(params, assign=True)
        return module, module

    def step(self, inputs: Inputs, seed: int) -> Result:
        """One call is not worth a CUDA graph."""
        eager = copy.copy(self)
        eager.replays_graphs = False
        return LayerStep.step(eager, inputs, seed)

    @torch.no_grad()
    def inference(self, inputs: Inputs) -> torch.Tensor:
        params = {name: torch.nn.Parameter(values, False) for name, values in inputs.params.items()}
        return self._functions(params, len(inputs.x))[0](inputs.x, *[inputs.y] * self.net.is_loss)

    def phases(self, inputs: Inputs, seed: int | None) -> Phases:
        layer, rows, x = self.net, len(inputs.x), inputs.x.detach().requires_grad_()
        params = {name: torch.nn.Parameter(p, name in layer.differentiable) for name, p in inputs.params.items()}
        (whole, split), trained = self._functions(params, rows), [params.get(name, x) for name in layer.differentiable]
        arguments, dout, out = (x, *[inputs.y] * layer.is_loss), inputs.y, x
        if layer.is_loss:
            dout = x.new_full((), self.loss_scale(rows), dtype=arrays.torch_dtype(self.precision.sums))

        def step() -> tuple[Any, Any]:
            return (out := whole(*arguments)), torch.autograd.grad(out, trained, dout)

        def forward() -> torch.Tensor:
            nonlocal out
            out = split(*arguments)
            return out

        def read(out: Any, grads: Any) -> Result:
            out, *grads = (arrays.to_numpy(tensor, "fp64") for tensor in (out, *grads))
            return self.as_means(out, dict(zip(layer.differentiable, grads, strict=True)))

        (runner := copy.copy(self._torch)).replays_graphs = self.replays_graphs
        return runner.phases_of(step, forward, lambda: torch.autograd.grad(out, trained, dout, True), read)
