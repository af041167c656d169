"""Chains of narrow matmuls, which `triton` makes in one kernel with the weights on the chip."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import handgrad
from gpu_builds import CARDS, planned
from handgrad.backends import arrays, open_backend
from handgrad.backends.triton import TritonTarget
from handgrad.bench.check.bounds import draw_trial
from handgrad.bench.timing.measure import check_phases
from handgrad.compiler.codegen.triton.launches import generate_plan
from handgrad.compiler.gpu.planner import plan
from handgrad.compiler.layer_programs import layer_programs
from handgrad.model import PRECISIONS
from handgrad_kernels.compiler import compile_kernels, stack_bytes
from handgrad_native.cache import cache_folder
from support import exhaustive, runners

H100 = TritonTarget(CARDS[90], "bf16")
NETWORKS = {
    "whole": handgrad.mlp([64, 64, 64, 64, 10]),
    "ragged": handgrad.mlp([21, 50, 9, 33, 1], dropout=0.2),
    "cut": handgrad.mlp([200, 128, 100, 128, 72, 24], loss="squared"),
}


def kinds(planned):
    return [stage.kind for stage in planned.phases["step"]]


def layer_plans(layer, rows, target=H100):
    programs = layer_programs(layer, PRECISIONS["bf16"], dict.fromkeys(["x", *layer.shapes], "bf16"), target)
    return [plan(program.with_sizes({"batch": rows}), PRECISIONS["bf16"], target, False) for program in programs]


@pytest.mark.parametrize("runner", runners("triton", precision="bf16") + runners("triton", precision="fp16"))
@pytest.mark.parametrize("name", ["ragged", exhaustive("whole"), exhaustive("cut")])
def test_a_perceptron_agrees_with_float64_and_repeats_its_bits(runner, name):
    """On the CPU it is planned for one multiprocessor, so that a CTA has several tiles."""
    backend = open_backend(runner.backend, NETWORKS[name], runner.precision, runner.device)
    on_gpu = runner.device == "gpu"
    if not on_gpu:
        backend.target = replace(backend.target, limits=replace(backend.target.limits, multiprocessors=1))
    trial = draw_trial(backend.net, batch := 50_021 if on_gpu else 300, backend.precision)
    assert "matmul_chain" in kinds(backend.plan(batch, False))
    check_phases(backend, trial, passes=runner.precision == "bf16")
    inputs = backend.place(trial.case.params, trial.case.x, trial.case.y)
    first, *others = (backend.step(inputs, 1)[1] for _ in range(20 if on_gpu else 1))
    for grads in others:
        assert all(np.array_equal(arrays.to_numpy(grads[name]), arrays.to_numpy(first[name])) for name in grads)


def rounded_as_the_kernels_do(x, weights, dout):
    """Returns out, dx and the weight gradients. Exact sums would put other values on each side of ReLU's kink."""
    weights, hs = [w.detach().bfloat16().double() for w in weights], [x.detach().double()]
    for w in weights[:-1]:
        hs.append((hs[-1] @ w).relu().bfloat16().double())
    dz, grads = dout.double(), []
    for h, w in zip(hs[::-1], weights[::-1], strict=True):
        grads.insert(0, h.T @ dz)
        dz = (dz @ w.T * (1 if h is hs[0] else h > 0)).bfloat16().double()
    return hs[-1] @ weights[-1], dz, *grads


@pytest.mark.parametrize("runner", runners("triton", precision="bf16"))
@pytest.mark.parametrize(("n", "hidden"), [(64, 64), exhaustive(20, 32), exhaustive(100, 128)])
def test_a_layer_gives_its_gradients_and_repeats_its_bits(runner, n, hidden):
    device, rows, runs = ("cuda", 100_000, 20) if runner.device == "gpu" else ("cpu", 250, 1)
    layer = handgrad.layer("narrow_mlp", n=n, hidden=hidden)
    module = handgrad.torch_module(layer, "triton", "bf16", seed=0).to(device)
    random = torch.Generator().manual_seed(0)
    x, dout = (torch.randn(rows, width, generator=random).to(device, torch.bfloat16) for width in (n, 16))
    given = x.requires_grad_(), *module.parameters()
    first, *others = ((out := module(x), *torch.autograd.grad(out, given, dout)) for _ in range(runs))
    for ours, right in zip(first, rounded_as_the_kernels_do(x, given[1:], dout), strict=True):
        assert (ours - right).norm() <= 1e-2 * right.norm()
    assert all(torch.equal(a, b) for again in others for a, b in zip(first, again, strict=True))


def test_a_layer_that_fits_on_the_chip_saves_nothing():
    forward, backward = layer_plans(handgrad.layer("narrow_mlp", n=64, hidden=64), 2**18)
    assert (kinds(forward), list(forward.results), forward.arena_bytes) == (["matmul_chain"], ["out"], 0)
    assert set(kinds(backward)) == {"matmul_chain", "rowwise"}
    assert backward.arena_bytes < 2**18 * 64 * 2  # one hidden layer


def test_a_network_that_does_not_fit_becomes_several_chains():
    made = kinds(planned(handgrad.mlp([64] * 16 + [10]), 2**16, "bf16", H100))
    assert 1 < made.count("matmul_chain") <= 6
    assert made.count("matmul") < 4  # of 47, since what is left at the end may be too short to pay


def test_the_checks_of_fp16_do_not_cut_a_chain():
    made = kinds(planned(NETWORKS["whole"], 2**16, "fp16", replace(H100, precision="fp16")))
    assert [kind for kind in made if kind != "rowwise"] == ["matmul_chain"]


def test_a_short_chain_needs_many_rows():
    net = handgrad.mlp([64, 64, 10])
    assert ["matmul_chain" in kinds(planned(net, rows, "bf16", H100)) for rows in (256, 2**16)] == [False, True]


@pytest.mark.parametrize("capability", [90, exhaustive(86)])
def test_a_layers_chains_fit_the_registers_and_the_shared_memory(capability):
    limits = CARDS[capability]
    _, backward = layer_plans(handgrad.layer("narrow_mlp", n=64, hidden=64), 2**18, replace(H100, limits=limits))
    kernels = [kernel for kernel, _ in generate_plan(backward, PRECISIONS["bf16"], limits)["step"]]
    binaries = compile_kernels([kernel for kernel in kernels if "chain" in kernel.name], capability, cache_folder())
    assert max(binary.shared_bytes for binary in binaries) <= limits.shared_bytes
    assert max(stack_bytes(binary.cubin) for binary in binaries) == 0
