"""The plain PyTorch training loop, as its users write it, and handgrad's networks as modules for it."""

import copy
import itertools
from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.nn import functional

from handgrad.backends.baselines.torch import TorchOps
from handgrad.model import Network
from handgrad.vram.loop import Input, Loop
from handgrad.vram.torch_loop import AUTOCAST_TYPES, STEPS, TorchModel, objective, with_checkpoints


def run_plain_loop(model: TorchModel, loop: Loop, device: str, steps: int = STEPS) -> None:
    """`vram.torch_loop` predicts its memory. tf32 allocates as fp32 does, and runs as fp32."""
    place, dtype = torch.device(device), AUTOCAST_TYPES.get(loop.precision.name)
    trace = model.trace(loop, exactly=True)  # which also settles the types of the inputs
    module = copy.deepcopy(model.module).to(place).train()
    module = with_checkpoints(module) if loop.checkpoints else module
    inputs = [torch.zeros(loop.rows, *shape, dtype=getattr(torch, kind), device=place) for shape, kind in model.inputs]
    for tensor in inputs:
        if tensor.is_floating_point():
            tensor.normal_()
    targets = [torch.zeros(shape, dtype=kind, device=place) for shape, kind in trace.targets]
    loss_of, optimizer = objective(model.loss, targets), _optimizer(loop.optimizer, module.parameters())
    # The usual first scale can overflow for a few steps, which are then skipped, and would hide the optimizer's memory.
    scaler = torch.amp.GradScaler(place.type, init_scale=1.0, enabled=dtype == torch.float16)
    for _ in range(steps):
        optimizer.zero_grad()
        for _ in range(2 if loop.micro_batch else 1):  # more micro-batches take no more memory
            with torch.autocast(place.type, dtype, enabled=dtype is not None):
                loss = loss_of(module, *inputs)
            scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()


def _optimizer(name: str, params: Iterable[nn.Parameter]) -> torch.optim.Optimizer:
    """`foreach` is the default on CUDA, and is named so that the CPU allocates the same."""
    if name in ("adam", "adamw"):
        return (torch.optim.Adam if name == "adam" else torch.optim.AdamW)(params, foreach=True)
    return torch.optim.SGD(params, lr=1e-6, momentum=0.9 if name == "momentum" else 0, foreach=True)


def network_as_module(net: Network) -> tuple[nn.Module, list[Input], str | None]:
    """With its inputs and its loss. A perceptron is made of `nn.Linear` layers."""
    inputs: list[Input] = [((net.n,), "float32")]
    if net.family != "mlp":
        targets: dict[str, list[Input]] = {"labels": [((), "int64")], "values": [((net.outputs,), "float32")]}
        return _Formula(net), inputs + targets.get(net.target, []), None
    layers = nn.Sequential()
    for before, after in itertools.pairwise(map(int, net.name.split("-"))):
        if layers:
            layers.extend([nn.ReLU(), nn.Dropout(net.sizes["dropout"])] if net.dropout_sites else [nn.ReLU()])
        layers.append(nn.Linear(before, after))
    return layers, inputs, None if net.target == "labels" else "squared"


class _Formula(nn.Module):
    """Gives the loss. For the squared error and nothing else, a PyTorch user calls `mse_loss`."""

    def __init__(self, net: Network) -> None:
        super().__init__()
        self.weights = nn.ParameterList(
            torch.empty(shape).normal_(std=net.fan_in(name) ** -0.5) for name, shape in net.shapes.items()
        )
        self.net = lambda: net  # a copy of the module shares it

    def forward(self, x: Tensor, y: Tensor | None = None) -> Tensor:
        net, f = self.net(), TorchOps(torch.float32, x.device, emulate_tf32=False, keys=None)
        params, y = dict(zip(net.shapes, self.weights, strict=True)), x if y is None else y
        if net.target != "labels" and not (net.source and net.source.has_loss):
            return functional.mse_loss(net.run_predict(f, params, x), y)
        return net.run_loss(f, params, x, y)
