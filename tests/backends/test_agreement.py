"""Every network, on every back end and in every precision, against float64."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

import handgrad
from handgrad.backends import open_backend
from handgrad.backends.cuda import CudaTarget
from handgrad.backends.triton import TritonTarget
from handgrad.bench.check.agreement import compute_reference
from handgrad.bench.check.cases import PROBES, draw_case
from handgrad.bench.check.schedule import Runner
from handgrad.bench.timing.measure import check_phases
from handgrad.model.networks import VARIANTS
from handgrad_native.blocks import Limits
from support import COMPILED, NAMES, assert_agrees, bound_of, build, default_runners, runners

every_network = pytest.mark.parametrize("name", NAMES)
FLOAT64, CPP = Runner("numpy", "cpu", "fp64"), Runner("cpp", "cpu", "fp32")


def assert_backend_agrees(backend, batch):
    case = draw_case(backend.net, batch, backend.precision)
    result = backend.step(backend.place(case.params, case.x, case.y), case.seed)
    assert compute_reference(backend.net, case).worst(*result)[1] <= backend.precision.bound


@every_network
@pytest.mark.parametrize("autodiff", ["torch", "jax-autodiff"])
def test_the_derivation_matches_autodiff(name, autodiff):
    assert_agrees(build(name), 37, FLOAT64, against=autodiff)


@every_network
@pytest.mark.parametrize(
    "runner", runners("numpy", "jax", *COMPILED, "jax-autodiff", "torch") + runners("torch-compile", device="gpu")
)
def test_awkward_size(name, runner):
    assert_agrees(build(name), 37, runner)


@pytest.mark.parametrize(("name", "precision"), [("2", "fp32"), ("11", "bf16"), ("mlp", "fp16")])
def test_torch_compile_on_the_cpu(name, precision):
    """A sample, since each case compiles for seconds. `handgrad check --thorough` runs them all."""
    assert_agrees(build(name), 37, Runner("torch-compile", "cpu", precision))


@every_network
@pytest.mark.parametrize("runner", default_runners("numpy", *COMPILED))
def test_the_smallest_size(name, runner):
    net = build(name, VARIANTS[int(name)].least_n(), 1) if name.isdigit() else build(name, 4, 1)
    assert_agrees(net, 1, runner)


@every_network
@pytest.mark.parametrize("runner", default_runners(*COMPILED))
def test_forward_and_backward_run_apart(name, runner):
    net = build(name)
    backend = open_backend(runner.backend, net, runner.precision, runner.device)
    case = draw_case(net, 37, backend.precision)
    assert check_phases(backend, case, compute_reference(net, case), bound_of(runner))["max_error"] <= bound_of(runner)


@pytest.mark.parametrize("name", ["1", "2", "5", "8", "10", "13", "16", "mlp"])
@pytest.mark.parametrize("runner", default_runners("triton"))
@pytest.mark.parametrize(("batch", "n", "m"), [(2100, 96, 96), (3, 1128, 2)], ids=["split-sums", "rows-past-a-tile"])
def test_sizes_that_change_the_plan(name, runner, batch, n, m):
    assert_agrees(build(name, n, m), batch, runner)


@every_network
@pytest.mark.parametrize("runner", runners("triton", precision="bf16"))
def test_aligned_rows_with_ragged_tiles(name, runner):
    """Descriptors, operands computed on tiles, side sums and thin matmuls all need aligned rows."""
    net = build(name, 400, 5)
    assert_agrees(net, 150, runner)
    backend = open_backend(runner.backend, net, runner.precision, runner.device)
    case = draw_case(net, 21, backend.precision)
    assert check_phases(backend, case, compute_reference(net, case), bound_of(runner))["max_error"] <= bound_of(runner)


@pytest.mark.parametrize("runner", runners("triton", precision="fp16"))
@pytest.mark.parametrize(("name", "batch", "n"), [("18", 37, 2104), ("7", 2100, 64), ("3", 20, 2056), ("7", 600, 515)])
def test_long_rows_split_side_sums_and_repacked_operands(runner, name, batch, n):
    assert_agrees(build(name, n), batch, runner)


@pytest.mark.parametrize("runner", runners("triton", device="gpu", precision="fp32"))
def test_a_kernel_that_is_given_more_warps(runner):
    assert_agrees(handgrad.network(7, n=2200), 15, runner)


@every_network
@pytest.mark.parametrize("runner", runners("triton", device="gpu", precision="bf16"))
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
    [("9", 1400, 528), ("12", 1400, 528), ("7", 1400, 264)]
    + [pytest.param(name, 1400, 784, marks=pytest.mark.exhaustive) for name in ("3", "5", "10", "13", "16", "17")]
    + [pytest.param(*case, 784, marks=pytest.mark.exhaustive) for case in (("1", 2000), ("mlp", 1900))],
)
def test_blocks_that_walk_past_the_last_row(runner, name, batch, n):
    """Planned for three multiprocessors, so that a small batch gives each block several tiles."""
    backend = open_backend(runner.backend, build(name, n), runner.precision, runner.device)
    backend.target = TritonTarget(replace(backend.target.limits, multiprocessors=3), runner.precision)
    if backend.target.limits.capability != 90:
        pytest.skip("blocks walk on Hopper")
    assert any(stage.matmuls and stage.tiling.tiles_per_cta > 1 for stage in backend.plan(batch, False).phases["step"])
    assert_backend_agrees(backend, batch)


@every_network
@pytest.mark.parametrize("runner", runners("wmma", precision="fp16"))
def test_the_wmma_path_for_capability_7_5(name, runner):
    """Its tiles and its features, compiled for the GPU that is here."""
    net = build(name, 1152, 32)
    backend = open_backend(runner.backend, net, runner.precision, runner.device)
    backend.target = CudaTarget(Limits(75, 40, 65_536))
    assert_backend_agrees(backend, 4100)


@pytest.mark.parametrize("name", ["1", "2", "5", "7", "9", "13", "17", "mlp"])
@pytest.mark.parametrize("runner", runners("triton", "wmma", device="gpu", precision="bf16"))
def test_the_largest_tiles_with_ragged_edges(name, runner):
    assert_agrees(build(name, 4112 if name != "13" else 4128), 4100, runner)


@pytest.mark.parametrize("name", ["3", pytest.param("7", marks=pytest.mark.exhaustive)])
def test_a_narrow_edge_and_shared_side_sums_in_the_interpreter(name):
    assert_agrees(build(name, 4104), 130, Runner("triton", "cpu", "fp16"))


@every_network
@pytest.mark.parametrize("runner", runners("cpp") + runners("triton", "wmma", "cublas", device="gpu", precision="bf16"))
@pytest.mark.parametrize(("batch", "n", "m"), [(4100, 288, 32), (5, 4402, 2)], ids=["tall", "wide"])
def test_many_tiles(name, runner, batch, n, m):
    for probe in (None, *PROBES) if batch > 1024 else (None,):
        assert_agrees(build(name, n, m), batch, runner, probe=probe)


@given(st.sampled_from(NAMES), st.integers(1, 300), st.integers(32, 70), st.integers(1, 9))
def test_random_sizes_in_cpp(name, batch, group, m):
    assert_agrees(build(name, group * m, m), batch, CPP)


@pytest.mark.parametrize("runner", default_runners(*COMPILED))
@pytest.mark.parametrize("sizes", [[5, 1], [3, 2], [7, 1, 1, 3], [9, 1100]], ids=str)
def test_unusual_perceptrons(runner, sizes):
    assert_agrees(handgrad.mlp(sizes), 19, runner)
