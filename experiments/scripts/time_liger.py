"""Times our layers beside Liger Kernel's, forward and backward in bf16, with each one's peak memory.

pip install liger-kernel; python experiments/scripts/time_liger.py

Both are called eagerly, since Liger's loss reads values on the host. Its GELU block is its layer norm before PyTorch's
own layers. It has no LoRA and no narrow MLP.
"""

import functools
import statistics
from collections.abc import Callable
from typing import Any

import torch
from liger_kernel.transformers import functional as liger
from torch.nn.functional import gelu, linear

import handgrad
from handgrad.bench.suite.entries import LAYERS
from handgrad.bench.timing.clock import RepeatedCall

NORMS = [(name, 8192, {"n": 4096}) for name in ("rms_norm", "layer_norm")]
Step = Callable[[], list[torch.Tensor]]


def rms_norm(p: Any, x: Any) -> Any:
    return liger.liger_rms_norm(x, p["g"], 1e-6, in_place=False)  # in place, it would overwrite the caller's dout


def layer_norm(p: Any, x: Any) -> Any:
    return liger.liger_layer_norm(x, p["g"], p["b"], 1e-5)


def swiglu(p: Any, x: Any) -> Any:
    u = liger.liger_rms_norm(x, p["g"], 1e-6)
    return x + linear(liger.liger_swiglu(linear(u, p["w_gate"]), linear(u, p["w_up"])), p["w_down"])


def gelu_mlp(p: Any, x: Any) -> Any:
    return x + linear(gelu(linear(layer_norm(p, x), p["w1"], p["b1"]), approximate="tanh"), p["w2"], p["b2"])


def linear_cross_entropy(p: Any, x: Any, labels: Any) -> Any:
    return liger.liger_fused_linear_cross_entropy(x, p["w"], labels)


LIGERS: dict[str, Any] = {f.__name__: f for f in (rms_norm, layer_norm, swiglu, gelu_mlp, linear_cross_entropy)}


def steps_of(layer: handgrad.Layer, rows: int, device: str) -> dict[str, Step]:
    """Each gives the outputs and the gradients. Liger's weights are [outputs, inputs], as in nn.Linear."""
    draw = functools.partial(torch.randn, device=device, dtype=torch.bfloat16)
    ours = {name: draw(shape) * shape[0] ** -0.5 + (name == "g") for name, shape in layer.shapes.items()}
    with torch.device("meta"):
        module = handgrad.torch_module(layer, "triton", "bf16")
    module.load_state_dict(ours, assign=True)
    theirs = {
        name: values.t().clone(memory_format=torch.contiguous_format).requires_grad_() for name, values in ours.items()
    }
    x, labels = (
        draw(rows, layer.n, requires_grad=True),
        [torch.randint(layer.outputs, (rows,), device=device)] * layer.is_loss,
    )
    dout = None if labels else draw(rows, layer.outputs)

    def step(function: Any, params: Any, is_transposed: bool) -> list[torch.Tensor]:
        out = function(x, *labels)
        dx, *grads = torch.autograd.grad(out, [x, *params], dout)
        return [out.detach(), dx, *(grad.t() if is_transposed else grad for grad in grads)]

    return {
        "ours": functools.partial(step, module, list(module.parameters()), False),
        "Liger": functools.partial(step, functools.partial(LIGERS[layer.name], theirs), theirs.values(), True),
    }


def peak_mib(step: Step) -> float:
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    step()
    return (torch.cuda.max_memory_allocated() - before) / 2**20


def main() -> None:
    torch.manual_seed(0)
    print("| layer | rows | ours, µs | Liger, µs | Liger ÷ ours | ours, MiB | Liger, MiB |\n|---" + "|---:" * 6 + "|")
    for name, rows, sizes in (case for case in (*NORMS, *LAYERS) if case[0] in LIGERS):
        steps = steps_of(layer := handgrad.layer(name, **sizes), rows, "cuda")
        for own, other in zip(steps["ours"](), steps["Liger"](), strict=True):
            error = float((own.float() - other).norm() / own.float().norm())
            assert error < 3e-2, f"{layer} differs from Liger's by {error:.1e}"
        clocks = [RepeatedCall(step, lambda _: torch.cuda.synchronize()) for step in steps.values()]
        turns = [[1000 * clock.take_samples(1)[0][0] for clock in clocks] for _ in range(5)]
        ours, theirs = map(statistics.median, zip(*turns, strict=True))
        cells = [f"{layer}", f"{rows:,}", f"{ours:,.0f}", f"{theirs:,.0f}", f"{theirs / ours:.2f}"]
        print("|", " | ".join([*cells, *(f"{peak_mib(step):,.0f}" for step in steps.values())]), "|", flush=True)


if __name__ == "__main__":
    main()
