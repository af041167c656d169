"""Every network on every back end, and every op in every precision, against float64.

Compiling takes nearly all the time. So all networks run wherever the derivation or the plan could be wrong, and a
sample of them wherever only a hand-written kernel, a precision or a library could be.
"""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import handgrad
from handgrad.backends import open_backend
from handgrad.backends.cuda import CudaTarget
from handgrad.backends.triton import TritonTarget
from handgrad.bench.check.bounds import draw_trial
from handgrad.bench.check.cases import PROBES
from handgrad.bench.check.schedule import Runner
from handgrad.bench.timing.measure import check_phases
from handgrad_native.blocks import Limits
from support import (
    COMPILED,
    EVERY_LAYOUT,
    EVERY_OP,
    FOR_CUBLAS,
    NAMES,
    assert_agrees,
    bound_of,
    build,
    default_runners,
    exhaustive,
    other_precisions,
    paired,
    runners,
    sampled,
    trial_for,
)

pytestmark = pytest.mark.usefixtures("unoptimized_xla")
every_network = pytest.mark.parametrize("name", NAMES)
TRITON_BF16, WMMA_BF16, CUBLAS_BF16 = (
    runners(backend, device="gpu", precision="bf16") for backend in ("triton", "wmma", "cublas")
)
FLOAT64, CPP = Runner("numpy", "cpu", "fp64"), Runner("cpp", "cpu", "fp32")


def assert_backend_agrees(backend, batch):
    check_phases(backend, draw_trial(backend.net, batch, backend.precision), passes=False)


@every_network
def test_the_derivation_matches_pytorchs_autograd(name):
    assert_agrees(build(name), 37, FLOAT64, against="torch")


@sampled(*EVERY_OP)
def test_the_derivation_matches_jax_grad(name):
    assert_agrees(build(name), 37, FLOAT64, against="jax-autodiff")


@every_network
@pytest.mark.parametrize("runner", runners("numpy", "torch"))
def test_back_ends_that_compile_nothing(name, runner):
    assert_agrees(build(name), 37, runner)


@paired(
    (EVERY_OP, runners("jax", device="gpu", precision="fp32")),
    (NAMES, runners("jax", device="cpu", precision="fp16")),  # the tests of training run every network in fp32
    (NAMES, runners("triton", device="cpu", precision="bf16")),  # 16 bits have plans of their own
    (["11", "13", "mlp"], runners("torch-compile", device="gpu", precision="fp32")),
    (EVERY_OP, runners("jax", device="cpu", precision="fp32") + default_runners("jax-autodiff")),
)
def test_awkward_size(name, runner):
    """test_numerics.py runs every network at this size on the compiled back ends, in memory that it watches."""
    assert_agrees(build(name), 37, runner)


@paired(
    (EVERY_OP, other_precisions("triton", "wmma") + other_precisions("jax", device="cpu")),
    (FOR_CUBLAS, other_precisions("cublas")),
    (["2", "mlp"], other_precisions("jax-autodiff") + other_precisions("jax", device="gpu")),
    (["mlp"], other_precisions("torch-compile", device="gpu")),
    quick=["2"],
)
def test_other_precisions(name, runner):
    assert_agrees(build(name), 37, runner)


@sampled(*EVERY_OP)
def test_torch_compile_traces_the_whole_loss(name, dynamo_alone):
    assert_agrees(build(name), 37, Runner("torch-compile", "cpu", "fp32"))


@pytest.mark.exhaustive
@pytest.mark.parametrize(("name", "precision"), [("2", "fp32"), ("11", "bf16"), ("mlp", "fp16")])
def test_torch_compile_on_the_cpu(name, precision):
    """A sample, since each case compiles for seconds. `handgrad check --thorough` runs them all."""
    assert_agrees(build(name), 37, Runner("torch-compile", "cpu", precision))


@paired((NAMES, default_runners("numpy", "cpp", "triton", "wmma")), (FOR_CUBLAS, default_runners("cublas")))
@pytest.mark.exhaustive
def test_the_smallest_size(name, runner):
    net = (usual := build(name)).source.near(1, usual, {"m": 1}) if name.isdigit() else build(name, 4, 1)
    assert_agrees(net, 1, runner)


@paired(
    (NAMES, runners("cpp", "triton", device="cpu", precision="fp32")),
    (EVERY_OP, runners("triton", device="gpu", precision="fp32") + default_runners("wmma")),
    (FOR_CUBLAS, default_runners("cublas")),
)
def test_forward_and_backward_run_apart(name, runner):
    net = build(name)
    backend = open_backend(runner.backend, net, runner.precision, runner.device)
    assert check_phases(backend, trial_for(net, 37, runner))["max_error"] <= bound_of(runner)


@paired((["1", "2", "5", "8", "10", "13", "16", "mlp"], default_runners("triton")), quick=["8", "10"])
@pytest.mark.parametrize(("batch", "n", "m"), [(2100, 96, 96), (3, 1128, 2)], ids=["split-sums", "rows-past-a-tile"])
def test_sizes_that_change_the_plan(name, runner, batch, n, m):
    assert_agrees(build(name, n, m), batch, runner)


@paired((NAMES, runners("triton", precision="bf16")), quick=["3", "7", "13", "18"])
def test_aligned_rows_with_ragged_tiles(name, runner):
    """Descriptors, operands computed on tiles, side sums and thin matmuls all need aligned rows."""
    net = build(name, 400, 5)
    assert_agrees(net, 150, runner)
    backend = open_backend(runner.backend, net, runner.precision, runner.device)
    assert check_phases(backend, trial_for(net, 21, runner))["max_error"] <= bound_of(runner)


@pytest.mark.parametrize("runner", runners("triton", precision="fp16"))
@pytest.mark.parametrize(("name", "batch", "n"), [("18", 37, 2104), ("7", 2100, 64), ("3", 20, 2056), ("7", 600, 515)])
def test_long_rows_split_side_sums_and_repacked_operands(runner, name, batch, n):
    assert_agrees(build(name, n), batch, runner)


@pytest.mark.parametrize("runner", runners("triton", device="gpu", precision="fp32"))
def test_a_kernel_that_is_given_more_warps(runner):
    assert_agrees(handgrad.network(7, n=2200), 15, runner)


@paired((EVERY_LAYOUT, TRITON_BF16))
def test_the_triton_path_for_capability_8_6(name, runner, monkeypatch):
    """Its tiles and its features, compiled for the GPU that is here."""
    monkeypatch.setattr(Limits, "has_tma", False)
    monkeypatch.setattr(Limits, "overlaps_launches", False)
    net = build(name, 1056, 32)
    backend = open_backend(runner.backend, net, runner.precision, runner.device)
    backend.target = TritonTarget(Limits(backend.target.limits.capability, 28, 101_376), runner.precision)
    assert_backend_agrees(backend, 4100)


@pytest.mark.parametrize("runner", runners("triton", precision="bf16"))
@pytest.mark.parametrize(
    ("name", "batch", "n"),
    [("9", 1400, 528), exhaustive("12", 1400, 528), ("7", 1400, 264)]
    + [exhaustive(name, 1400, 784) for name in ("3", "5", "10", "13", "16", "17")]
    + [exhaustive("1", 2000, 784), exhaustive("mlp", 1900, 784)],
)
def test_blocks_that_walk_past_the_last_row(runner, name, batch, n):
    """Planned for three multiprocessors, so that a small batch gives each block several tiles."""
    backend = open_backend(runner.backend, build(name, n), runner.precision, runner.device)
    backend.target = TritonTarget(replace(backend.target.limits, multiprocessors=3), runner.precision)
    if backend.target.limits.capability != 90:
        pytest.skip("blocks walk on Hopper")
    assert any(stage.matmuls and stage.tiling.tiles_per_cta > 1 for stage in backend.plan(batch, False).phases["step"])
    assert_backend_agrees(backend, batch)


@paired((EVERY_OP, default_runners("wmma")))
def test_the_wmma_path_for_capability_7_5(name, runner):
    """Its tiles and its features, compiled for the GPU that is here."""
    net = build(name, 1152, 32)
    backend = open_backend(runner.backend, net, runner.precision, runner.device)
    backend.target = CudaTarget(Limits(75, 40, 65_536))
    assert_backend_agrees(backend, 4100)


@paired((["1", "2", "5", "7", "9", "13", "17", "mlp"], TRITON_BF16), (["2", "7", "17"], WMMA_BF16))
def test_the_largest_tiles_with_ragged_edges(name, runner):
    assert_agrees(build(name, 4112 if name != "13" else 4128), 4100, runner)


@paired((["3", "8"], runners("triton", precision="bf16")), quick=[])
def test_one_tile_and_an_edge_or_short_unaligned_groups(name, runner):
    """Variant 3 has 275 hidden units, and variant 8 has groups of 9 in blocks of one warp."""
    batch = 11_000 if runner.device == "gpu" else 130
    assert_agrees(build(name, 2200 if name == "3" else 288, 32), batch, runner)


@sampled(names=["3", "7"])
def test_a_narrow_edge_and_shared_side_sums_in_the_interpreter(name):
    assert_agrees(build(name, 4104), 130, Runner("triton", "cpu", "fp16"))


@paired((NAMES, runners("cpp") + TRITON_BF16), (EVERY_LAYOUT, WMMA_BF16), (FOR_CUBLAS, CUBLAS_BF16))
def test_many_tiles_of_rows(name, runner):
    for probe in (None, *PROBES):
        assert_agrees(build(name, 288, 32), 4100, runner, probe=probe)


@paired((NAMES, runners("cpp")), (EVERY_LAYOUT, TRITON_BF16), (EVERY_OP, WMMA_BF16), (FOR_CUBLAS, CUBLAS_BF16))
def test_many_tiles_of_columns(name, runner):
    assert_agrees(build(name, 4402, 2), 5, runner)


@sampled(*EVERY_OP)
@settings(max_examples=5)
@given(batch=st.integers(1, 300), group=st.integers(32, 70), m=st.integers(1, 9))
def test_random_sizes_in_cpp(name, batch, group, m):
    assert_agrees(build(name, group * m, m), batch, CPP)


@pytest.mark.parametrize("runner", default_runners(*COMPILED))
@pytest.mark.parametrize("sizes", [[7, 1, 1, 3], *map(exhaustive, ([5, 1], [3, 2], [9, 1100]))], ids=str)
def test_unusual_perceptrons(runner, sizes):
    assert_agrees(handgrad.mlp(sizes), 19, runner)
