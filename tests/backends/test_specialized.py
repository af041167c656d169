"""Hopper's warp-specialized matmul. Triton's interpreter cannot run it, so its results are tested only on a GPU."""

import dataclasses

import pytest
import torch

import handgrad
from gpu_builds import CARDS, planned
from handgrad.backends.triton import TritonTarget
from handgrad.bench.check.run import gradcheck, measure
from handgrad.bench.check.schedule import Comparison, Runner, Subject
from handgrad.compiler.codegen.triton.launches import generate_plan
from handgrad.compiler.gpu.planner import plan
from handgrad.compiler.layer_programs import layer_programs
from handgrad.model import PRECISIONS
from handgrad_kernels.compiler import RESERVED_STACK, compile_kernels, stack_bytes
from handgrad_native.cache import cache_folder
from support import exhaustive

EVERY_FUNCTION = """
from handgrad import Layer


class EveryFunction(Layer):
    def shapes(self, n, hidden=6):
        return {"u": (hidden, n), "v": (hidden, n), "b": (hidden,), "c": (1,), "w": (hidden, n)}

    def gate(self, f, z):
        smooth = f.erf(z) + f.tanh(z) + f.sigmoid(z) + f.log(f.sqrt(1 + z * z)) + f.exp(-z * z)
        return smooth + f.rsqrt(1 + z * z) + z * f.abs(z) + z * f.relu(z)

    def slope(self, f, z):
        bell, root, s = f.exp(-z * z), f.rsqrt(1 + z * z), f.sigmoid(z)
        smooth = 1.1283791670955126 * bell + 1 - f.tanh(z) ** 2 + s * (1 - s) + z * root**2 - 2 * z * bell
        return smooth - z * root**3 + 2 * f.abs(z) + 2 * f.relu(z)

    def predict(self, f, p, x):
        return self.forward(f, p, x)[0]

    def forward(self, ops, p, x):
        z, stored = x @ p["u"].T + ops.sin(p["b"]) + ops.cos(p["c"]), x @ p["v"].T
        h = self.gate(ops, z) * stored
        return h @ p["w"] + x, (z, stored, h)

    def backward(self, ops, p, x, saved, dout):
        z, stored, h = saved
        dh = dout @ p["w"].T
        dz, ds = dh * stored * self.slope(ops, z), dh * self.gate(ops, z)
        db = ops.column_sum(dz)
        grads = {"w": h.T @ dout, "u": dz.T @ x, "v": ds.T @ x, "b": db * ops.cos(p["b"])}
        grads["c"] = -ops.row_sum(db) * ops.sin(p["c"])
        return dz @ p["u"] + ds @ p["v"] + dout, grads
"""
# Each has its rows, and the launches that are specialized. Most sizes leave a part of a tile, or of a step along K.
CASES = {
    "swiglu": ({"n": 1000, "hidden": 2792}, 4608, 3),
    "swiglu with split-K": ({"n": 760, "hidden": 2040}, 7168, 3),
    "gelu_mlp": ({"n": 712, "hidden": 3048}, 4096, 2),
    "linear_cross_entropy": ({"n": 584, "classes": 5001}, 1024, 1),
    "every function": ({"n": 1000, "hidden": 2792}, 4608, 3),
    "perceptron": ([1000, 3000, 3000, 1000], 1700, 2),
}


@pytest.fixture(scope="module")
def own_layer(tmp_path_factory):
    (path := tmp_path_factory.mktemp("layer") / "every_function.py").write_text(EVERY_FUNCTION)
    return path


def built(name, own_layer):
    sizes, rows, _ = CASES[name]
    if name == "perceptron":
        return handgrad.mlp(sizes), rows
    return handgrad.layer(own_layer if name == "every function" else name.split()[0], **sizes), rows


def specialized(net, rows, limits=CARDS[90], has_gluon=True):
    chosen, target = PRECISIONS["bf16"], TritonTarget(limits, "bf16")
    if isinstance(net, handgrad.Layer):
        programs = layer_programs(net, chosen, dict.fromkeys(["x", *net.shapes], "bf16"), target)
        plans = [plan(each.with_sizes({"batch": rows}), chosen, target, False) for each in programs if each]
    else:
        plans = [planned(net, rows, "bf16", target)]
    launches = (generate_plan(each, chosen, limits, has_gluon=has_gluon)["step"] for each in plans)
    return [kernel for each in launches for kernel, _ in each if kernel.in_gluon]


def test_the_layer_of_every_function_is_derived_rightly(own_layer):
    assert "status" not in gradcheck(handgrad.layer(own_layer, n=5))


@pytest.mark.parametrize("name", CASES)
def test_only_hopper_specializes_and_only_for_several_waves(name, own_layer):
    net, rows = built(name, own_layer)
    assert len(specialized(net, rows)) == CASES[name][2]
    assert not specialized(net, rows, limits=CARDS[80]) and not specialized(net, rows, has_gluon=False)
    assert not specialized(net, rows, limits=dataclasses.replace(CARDS[90], multiprocessors=2000))


def test_a_weight_gradient_with_split_k_shares_a_launch(own_layer):
    assert "SPLIT_K=2" in specialized(*built("swiglu with split-K", own_layer))[-1].source


def test_a_stage_alone_is_persistent(own_layer):
    gate, down, both = specialized(*built("swiglu", own_layer))
    assert gate.ctas == down.ctas == CARDS[90].multiprocessors < both.ctas


@pytest.mark.parametrize(("n", "launches"), [(256, 1), (4096, 0)])
def test_a_last_tile_that_is_half_empty_is_worth_it_only_for_a_short_k(n, launches):
    kernels = specialized(handgrad.layer("swiglu", n=n, hidden=704), 32768)
    assert sum("BLOCK_N=128" in kernel.source for kernel in kernels) == launches


@pytest.mark.parametrize("name", ["every function", "linear_cross_entropy", exhaustive("swiglu with split-K")])
def test_the_kernels_compile_and_fit(name, own_layer):
    binaries = compile_kernels(specialized(*built(name, own_layer)), 90, cache_folder())
    assert max(binary.shared_bytes for binary in binaries) <= CARDS[90].shared_bytes
    assert max(stack_bytes(binary.cubin) for binary in binaries) <= RESERVED_STACK


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "precision"), [*((name, "bf16") for name in CASES), ("swiglu", "fp16")])
def test_the_results_are_within_their_bounds(name, precision, own_layer):
    net, rows = built(name, own_layer)
    verdict = measure(Comparison(Subject(name, "given", net, rows), Runner("triton", "gpu", precision), "numpy"))
    assert verdict.share <= 1, verdict


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["swiglu", "gelu_mlp"])
def test_every_run_gives_the_same_bits(name, own_layer):
    """A race between the warps would not."""
    layer, rows = built(name, own_layer)
    module = handgrad.torch_module(layer, "triton", "bf16", seed=0).cuda().bfloat16()
    x, dout = torch.randn(2, rows, layer.n, generator=torch.Generator().manual_seed(0)).cuda().bfloat16()
    inputs = [x.requires_grad_(), *module.parameters()]

    def step():
        out = module(x)
        return out, *torch.autograd.grad(out, inputs, dout)

    first, *others = (step() for _ in range(50))
    assert all(all(map(torch.equal, first, other)) for other in others)
