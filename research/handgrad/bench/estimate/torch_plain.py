"""The plain PyTorch training loop, as its users write it. `vram.torch_loop` predicts its memory."""

import itertools
from collections.abc import Callable, Iterable

import torch
from torch import nn
from torch.nn import functional

from handgrad.backends.arrays import torch_dtype
from handgrad.backends.baselines.torch import TorchOps
from handgrad.model import Network
from handgrad.vram.footprint import Job
from handgrad.vram.torch_loop import STEPS, takes_mse_loss

LossFunction = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]  # of (x, y)


def run_plain_loop(job: Job, device: str, steps: int = STEPS) -> None:
    """`device` is "cpu", or "gpu" or "cuda" for the first GPU. tf32 allocates as fp32 does, and runs as fp32."""
    net, place = job.net, torch.device("cuda" if device == "gpu" else device)
    operand, sums = torch_dtype(job.precision.operand), torch_dtype(job.precision.sums)
    params, loss_of = _layers(net, place, sums) if net.family == "mlp" else _formula(net, place, sums)
    x = y = torch.randn(job.batch, net.n, dtype=sums, device=place)
    if net.target == "labels":
        y = torch.randint(net.outputs, (job.batch,), device=place)
    elif net.target == "values":
        y = torch.randn(job.batch, net.outputs, dtype=sums, device=place)
    optimizer = _optimizer(job.optimizer, params)
    # The usual first scale can overflow for a few steps, which are then skipped, and would hide the optimizer's memory.
    scaler = torch.amp.GradScaler(place.type, init_scale=1.0, enabled=operand == torch.float16)
    for _ in range(steps):
        optimizer.zero_grad()
        with torch.autocast(place.type, operand if operand != sums else None, enabled=operand != sums):
            loss = loss_of(x, y)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()


def _layers(net: Network, device: torch.device, dtype: torch.dtype) -> tuple[Iterable[nn.Parameter], LossFunction]:
    model = nn.Sequential()
    for inputs, outputs in itertools.pairwise(map(int, net.name.split("-"))):
        if model:
            model.extend([nn.ReLU(), nn.Dropout(net.sizes["dropout"])] if net.dropout_sites else [nn.ReLU()])
        model.append(nn.Linear(inputs, outputs, device=device, dtype=dtype))
    if takes_mse_loss(net):
        return model.parameters(), lambda x, y: functional.mse_loss(model(x), y)
    return model.parameters(), lambda x, y: functional.cross_entropy(model(x), y)


def _formula(net: Network, device: torch.device, dtype: torch.dtype) -> tuple[Iterable[nn.Parameter], LossFunction]:
    f = TorchOps(dtype, device, emulate_tf32=False, keys=None)
    params = {
        name: nn.Parameter(torch.empty(shape, dtype=dtype, device=device).normal_(std=net.fan_in(name) ** -0.5))
        for name, shape in net.shapes.items()
    }
    if takes_mse_loss(net):
        return params.values(), lambda x, y: functional.mse_loss(net.run_predict(f, params, x), y)
    return params.values(), lambda x, y: net.run_loss(f, params, x, y)


def _optimizer(name: str, params: Iterable[nn.Parameter]) -> torch.optim.Optimizer:
    """`foreach` is the default on CUDA, and is named so that the CPU allocates the same."""
    if name in ("adam", "adamw"):
        return (torch.optim.Adam if name == "adam" else torch.optim.AdamW)(params, foreach=True)
    return torch.optim.SGD(params, momentum=0.9 if name == "momentum" else 0, foreach=True)
