"""Faults that an ordinary gradient check does not see."""

import os

import numpy as np
import pytest

import handgrad
from handgrad.backends import arrays, memory
from handgrad.bench.check.agreement import compute_reference
from handgrad.bench.check.cases import Case, draw_case
from handgrad.bench.check.schedule import Runner
from handgrad.model.arrays import ArrayOps
from handgrad.model.precision import PRECISIONS
from handgrad.system.hardware.gpu import find_gpu
from handgrad_native import cpu
from support import (
    COMPILED,
    EVERY_OP,
    FOR_CUBLAS,
    NAMES,
    assert_agrees,
    bound_of,
    build,
    default_runners,
    paired,
    python,
    runners,
    sampled,
    step_of,
)

on_gpu = pytest.mark.parametrize("runner", runners("triton", "wmma", device="gpu", precision="fp16"))


@pytest.mark.parametrize("runner", runners(precision="fp32"))
def test_fp32_is_not_tf32(runner):
    """2049 needs 12 bits, and TF32 has 11. With out = I w and y = 0, dw = 2 w / B exactly."""
    params = {"w1": np.full((64, 64), 2049, np.float32), "b1": np.zeros(64, np.float32)}
    step = step_of(handgrad.mlp([64, 64], "squared"), runner)
    _, grads = step(params, np.eye(64, dtype=np.float32), np.zeros((64, 64), np.float32))
    assert (grads["w1"] * 32 == 2049).all()


@pytest.mark.parametrize(
    "runner", runners("jax", precision="fp16") + runners("triton", "wmma", device="gpu", precision="fp16")
)
def test_small_errors_survive_fp16_at_a_large_batch(runner):
    net, fp16 = handgrad.network(12, n=64), PRECISIONS["fp16"]
    params = {name: fp16.round(values) for name, values in net.init().items()}
    x = fp16.round(net.sample(65536)[0])
    case = Case(params, x, net.run_predict(ArrayOps(), params, x) - np.float32(1e-3))
    loss, grads = step_of(net, runner)(params, x, case.y)
    assert compute_reference(net, case).worst(loss, grads)[1] <= bound_of(runner)
    assert all((grad != 0).all() for grad in grads.values())


@on_gpu
def test_offsets_past_32_bits(runner):
    import torch

    if find_gpu().memory_bytes < 12 * 2**30:
        pytest.skip("needs a GPU of 12 GiB")
    net, batch = handgrad.mlp([10_000, 8], "squared"), 215_000
    case = draw_case(net, 1, PRECISIONS["fp16"])
    x, y = torch.zeros(batch, net.n, dtype=torch.float16, device="cuda"), np.tile(case.params["b1"], (batch, 1))
    x[-1], y[-1] = torch.from_numpy(case.x[0]), case.y[0]
    loss, grads = step_of(net, runner)(case.params, x, y)
    scaled = {name: grad * batch for name, grad in grads.items()}
    assert compute_reference(net, case).worst(loss * batch, scaled)[1] <= bound_of(runner)


@on_gpu
def test_the_first_call_with_an_empty_cache_equals_the_second(runner, tmp_path):
    program = f"""
import handgrad
net = handgrad.network(7, n=256)
step = handgrad.value_and_grad(net, {runner.backend!r}, "fp16")
first, second = (step(net.init(), *net.sample(5000)) for _ in range(2))
assert first[0] == second[0] > 0 and all((first[1][name] == second[1][name]).all() for name in net.shapes)
"""
    caches = {"HANDGRAD_CACHE": str(tmp_path / "ours"), "TRITON_CACHE_DIR": str(tmp_path / "triton")}
    done = python("-c", program, env=os.environ | caches)
    assert done.returncode == 0, done.stderr


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("backend", "name"),
    [*(("triton", name) for name in ("2", "3", "7", "11", "13", "17", "18")), ("wmma", "3"), ("wmma", "8")],
)
@pytest.mark.parametrize(("batch", "n"), [(32768, 1024), (4096, 4096)])
def test_a_full_card_gives_the_same_bits_every_time(backend, name, batch, n):
    """These read tiles twice, or pass them between blocks. A missing wait shows only when the whole GPU is busy."""
    import torch

    net, runner = build(name, n, 32 if name == "8" else 5), Runner(backend, "gpu", "bf16")
    case, step = draw_case(net, batch, PRECISIONS["bf16"]), step_of(net, runner)
    x = torch.from_numpy(case.x).cuda()
    first, *later = [step(case.params, x, case.y, case.seed) for _ in range(8)]
    assert compute_reference(net, case).worst(*first)[1] <= bound_of(runner)
    assert all(torch.equal(grads[key], first[1][key]) for _, grads in later for key in grads)


@pytest.mark.gpu
def test_jax_and_torch_share_the_card_in_either_order():
    program = """
import sys, handgrad
net = handgrad.network(7)
losses = {name: handgrad.value_and_grad(net, name, device="gpu")(net.init(), *net.sample())[0] for name in sys.argv[1:]}
import jax
stats = jax.devices()[0].memory_stats()
assert stats["pool_bytes"] < stats["bytes_limit"] / 2
print(f"{losses['jax']:.5f} {losses['torch']:.5f}")
"""
    plain = {name: value for name, value in os.environ.items() if not name.startswith("XLA_PYTHON")}
    first, second = (python("-c", program, *order, env=plain) for order in (["jax", "torch"], ["torch", "jax"]))
    assert first.returncode == second.returncode == 0, first.stderr + second.stderr
    assert first.stdout == second.stdout


@paired((NAMES, default_runners("cpp", "triton", "wmma")), (FOR_CUBLAS, default_runners("cublas")))
def test_nothing_reads_memory_that_it_has_not_written(name, runner, monkeypatch):
    """Nor writes past its allocations: each is NaN at first, and has a guard on either side."""
    kind, allocations = memory.TorchMemory if runner.device == "gpu" else memory.Memory, []
    allocate = kind.empty

    def poisoned(self, floats):
        allocations.append(allocate(self, floats + 128))
        allocations[-1][:] = np.nan
        return allocations[-1][64:-64]

    monkeypatch.setattr(kind, "empty", poisoned)
    assert_agrees(build(name), 37, runner)
    assert allocations
    for allocation in map(arrays.to_numpy, allocations):
        assert np.isnan(allocation[:64]).all() and np.isnan(allocation[-64:]).all()


POISONED_SCRATCH = """
#include <algorithm>
#include <atomic>
#include <cmath>
#define Scratch PlainScratch
#include "cpu/scratch.hpp"
#undef Scratch

static std::atomic<int> poisoned{0};
extern "C" __attribute__((visibility("default"))) int poisoned_matrices() { return poisoned; }

struct Scratch : PlainScratch {
    Matrix matrix(Index rows, Index columns) {
        const Matrix taken = PlainScratch::matrix(rows, columns);
        std::fill_n(taken.data, rows * std::max(taken.row_stride, ceil_div(columns, kLine) * kLine), NAN);
        ++poisoned;
        return taken;
    }
    Matrix columns(Index rows, Index columns) { return matrix(columns, rows).T(); }
};
"""


@sampled("mlp", names=EVERY_OP)
def test_cpp_reads_no_scratch_that_it_has_not_written(name, monkeypatch):
    """`cpp` has no arena. So each matrix that it takes from its own scratch is filled with NaN, padding included."""
    libraries, load = [], cpu.load

    def poisoning(source, *flags):
        libraries.append(load(POISONED_SCRATCH + source, *flags))
        return libraries[-1]

    monkeypatch.setattr(cpu, "load", poisoning)
    for batch in (37, 1500):
        assert_agrees(build(name), batch, Runner("cpp", "cpu", "fp32"))
    assert libraries[-1].poisoned_matrices() > 0


@pytest.mark.parametrize("name", ["2", "7", "18", "mlp"])
@pytest.mark.parametrize("runner", default_runners("numpy", "jax", *COMPILED))
def test_saturated_activations_stay_finite(name, runner):
    net = build(name)
    case = draw_case(net, 37, PRECISIONS[runner.precision])
    loss, grads = step_of(net, runner)(case.params, 200 * case.x, case.y)
    assert np.isfinite(loss) and all(np.isfinite(grad).all() for grad in grads.values())


@pytest.mark.parametrize("name", ["1", "8", "mlp"])
@pytest.mark.parametrize("runner", default_runners("numpy", "jax", *COMPILED))
def test_nan_in_the_batch_reaches_the_loss(name, runner):
    net = build(name)
    x, y = net.sample(37)
    x[-1, -1] = np.nan
    assert np.isnan(step_of(net, runner)(net.init(), x, y)[0])
