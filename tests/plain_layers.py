"""The built-in layers as their users would write them in PyTorch, to judge ours by in float64."""

import numpy as np
import torch
from torch.nn import functional

import handgrad

SIZES = {
    "rms_norm": {},
    "layer_norm": {},
    "swiglu": {"hidden": 80},
    "gelu_mlp": {"hidden": 72},
    "lora": {"rank": 3, "outputs": 20, "scale": 0.5},
    "narrow_mlp": {"hidden": 24, "depth": 2, "outputs": 5},
    "linear_cross_entropy": {"classes": 70},
}


def plain(name, p, x, labels=None):
    n = x.shape[-1:]
    match name:
        case "rms_norm":
            return functional.rms_norm(x, n, p["g"], 1e-6)
        case "layer_norm":
            return functional.layer_norm(x, n, p["g"], p["b"], 1e-5)
        case "swiglu":
            u = plain("rms_norm", p, x)
            return x + (functional.silu(u @ p["w_gate"]) * (u @ p["w_up"])) @ p["w_down"]
        case "gelu_mlp":
            z = plain("layer_norm", p, x) @ p["w1"] + p["b1"]
            return x + functional.gelu(z, approximate="tanh") @ p["w2"] + p["b2"]
        case "lora":
            return x @ p["w"].detach() + 0.5 * (x @ p["a"]) @ p["b"]
        case "narrow_mlp":
            return ((x @ p["w1"]).relu() @ p["w2"]).relu() @ p["w3"]
    return functional.cross_entropy((x @ p["w"]).flatten(0, -2), labels.flatten())


def built(name, n=32):
    return handgrad.layer(name, n=n, **SIZES[name])


def drawn(layer, leading=(3, 7), seed=0):
    """Returns parameters, the arguments that follow them, and a gradient of the result."""
    random = np.random.default_rng(seed)
    x = random.standard_normal((*leading, layer.n), np.float32)
    if layer.target != "labels":
        return layer.random_parameters(seed), (x,), random.standard_normal((*leading, layer.outputs), np.float32)
    labels = np.where(random.random(leading) < 0.2, -100, random.integers(layer.outputs, size=leading))
    return layer.random_parameters(seed), (x, labels), np.float32(1.5)


def expected(layer, params, arguments, dout):
    """Returns "out", and the gradient of x and of each parameter that has one."""
    p = {name: torch.tensor(np.asarray(a, float), requires_grad=True) for name, a in params.items()}
    x = torch.tensor(np.asarray(arguments[0], float), requires_grad=True)
    out = plain(layer.name, p, x, *map(torch.tensor, arguments[1:]))
    out.backward(torch.tensor(np.asarray(dout, float)))
    grads = {name: each.grad.numpy() for name, each in (p | {"x": x}).items() if each.grad is not None}
    return {"out": out.detach().numpy()} | grads


def assert_close(got, right, bound=1e-5):
    for name, values in right.items():
        ours = got[name].detach().double().cpu().numpy() if torch.is_tensor(got[name]) else np.asarray(got[name], float)
        assert ours.shape == np.shape(values), name
        assert np.linalg.norm(ours - values) <= bound * np.linalg.norm(values), name
