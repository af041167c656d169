"""The bounds are wide enough for every right network, and narrow enough to catch a mistake in bf16."""

import dataclasses
import functools
import json
import pickle
import types

import numpy as np
import pytest

import handgrad
from handgrad.backends import open_backend
from handgrad.bench.check import run
from handgrad.bench.check.bounds import draw_trial
from handgrad.bench.check.cases import draw_case
from handgrad.bench.check.conditioning import kinks
from handgrad.bench.check.rounding import Rounder
from handgrad.bench.check.schedule import Comparison, Runner, Subject, subjects_like
from handgrad.bench.config import cell_of
from handgrad.bench.pool import outcome
from handgrad.bench.timing.measure import check_workload, make_workload
from handgrad.errors import WrongResultError
from handgrad.model import PRECISIONS, VARIANTS, ArrayOps, Routine
from handgrad.report import check_summary
from own_support import FILES, own
from project import TESTS
from random_networks import random_network
from support import as_param, assert_agrees, cli, runners, step_of

pytestmark = pytest.mark.usefixtures("unoptimized_xla")
BF16, SWIGLU = PRECISIONS["bf16"], TESTS / "bench" / "networks" / "swiglu.py"
DEEP, NARROW = handgrad.mlp([32] * 30 + [10]), handgrad.mlp([64] * 5 + [16])
# The bounds that the variants were released with: of the derivation, and of the baselines.
RELEASED = {"fp64": (1e-10,) * 2, "fp32": (1e-4,) * 2, "tf32": (5e-3,) * 2, "fp16": (5e-3,) * 2, "bf16": (1e-2, 3e-2)}


@functools.cache
def trial_of(net, batch, precision="bf16", by_hand=True, probe=None):
    return draw_trial(net, batch, PRECISIONS[precision], [by_hand], probe)


def in_float64(net, case):
    backend = open_backend("numpy", net, "fp64")
    return backend.step(backend.place(case.params, case.x, case.y), case.seed)


def caught_at_5_percent(trial, by_hand, loss, grads):
    """The tensors that fail when they are 5% too large, and also when they are 5% too small."""
    wrong = ((loss * factor, {name: grad * factor for name, grad in grads.items()}) for factor in (0.95, 1.05))
    return set.intersection(*({v.tensor for v in trial.verdicts(by_hand, *each) if v.share > 1} for each in wrong))


@pytest.mark.parametrize("variant", VARIANTS)
def test_no_bound_of_a_variant_is_looser_than_it_was_released(variant):
    small, awkward, one_row, _ = subjects_like(handgrad.network(variant))
    others = [name for name in RELEASED if name != "bf16"]
    for subject, precision in ((awkward, "bf16"), (one_row, "bf16"), (small, others[variant % len(others)])):
        for by_hand, released in zip((True, False), RELEASED[precision], strict=True):
            assert max(trial_of(subject.net, subject.batch, precision, by_hand).bounds[by_hand].values()) <= released


@pytest.mark.parametrize("variant", VARIANTS)
def test_5_percent_in_any_tensor_of_a_variant_is_caught_in_bf16(variant):
    """With one row, no gradient's terms cancel."""
    net = subjects_like(handgrad.network(variant))[2].net
    for by_hand in (True, False):
        trial = trial_of(net, 1, "bf16", by_hand)
        assert caught_at_5_percent(trial, by_hand, *in_float64(net, trial.case)) == {"loss", *net.shapes}


@pytest.mark.parametrize("name", FILES)
def test_5_percent_in_any_tensor_of_a_users_network_is_caught_in_bf16(name):
    trial = trial_of(net := own(name), 1)
    assert caught_at_5_percent(trial, True, *in_float64(net, trial.case)) == {"loss", *net.shapes}


@pytest.mark.parametrize("runner", runners("jax", precision="bf16") + runners("triton", device="gpu", precision="bf16"))
def test_a_perceptron_of_30_layers_passes_in_bf16_and_fails_with_5_percent(runner):
    trial = trial_of(DEEP, 37)
    result = step_of(DEEP, runner)(trial.case.params, trial.case.x, trial.case.y)
    trial.require_agreement(True, *result)
    assert caught_at_5_percent(trial, True, *result) >= {"loss", *(f"w{k}" for k in range(1, 31))}


@pytest.mark.parametrize(
    ("net", "probe"),
    [
        *((handgrad.network(variant, 64, 4), "last") for variant in (1, 2, 13)),
        (handgrad.mlp([16] * 10 + [4]), "first"),
        (own("leaky_layers"), "last"),
        (own("gelu_residual"), "random"),
    ],
    ids=str,
)
def test_a_dropped_tile_fails_in_every_gradient_in_bf16(net, probe):
    trial = trial_of(net, 4100, probe=probe)
    case, tile = trial.case, trial.case.tile
    (loss, grads), (_, lost) = in_float64(net, case), in_float64(net, case.part(tile))
    short = {name: grad - lost[name] * len(tile) / len(case.x) for name, grad in grads.items()}
    assert {each.tensor for each in trial.verdicts(True, loss, short) if each.share > 1} == set(net.shapes)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("seed", "layers", "batch", "runner"),
    [
        pytest.param(seed, layers, batch, *runner.values, marks=runner.marks, id=f"{seed}-{layers}-{runner.id}")
        for seed, (layers, batch, way) in enumerate(
            [
                (16, 16, "torch cpu bf16"),
                (30, 37, "numpy cpu fp32"),
                (30, 2, "torch cpu fp64"),
                (12, 37, "jax cpu bf16"),
                (12, 1, "jax cpu fp16"),
                (6, 400, "torch cpu fp16"),
                (6, 2, "jax cpu tf32"),
                (6, 37, "torch cpu tf32"),
                (6, 37, "jax-autodiff cpu bf16"),
                (4, 16, "triton cpu bf16"),
                (30, 300, "triton gpu tf32"),
                (30, 300, "triton gpu bf16"),
                (30, 300, "cublas gpu tf32"),
                (30, 300, "torch gpu bf16"),
                (30, 37, "wmma gpu fp16"),
                (30, 37, "jax-autodiff gpu bf16"),
            ]
        )
        for runner in [as_param(Runner(*way.split()))]
    ],
)
def test_a_right_random_network_passes(seed, layers, batch, runner):
    assert_agrees(random_network(seed, (8, 16, 24), layers), batch, runner)


@pytest.mark.exhaustive
def test_a_draw_that_overflows_is_not_taken_for_the_best():
    """This network squares its values again and again, so the draw with the largest weights gives NaN."""
    assert_agrees(random_network(258, layers=30), 2, Runner("torch", "cpu", "fp16"))


def assert_passes_before_timing(net, batch, backends, device):
    workload = make_workload(net, batch, "bf16", "numpy")
    for cell in (cell_of(net, batch, Runner(backend, device, "bf16")) for backend in backends):
        fields = check_workload(cell, open_backend(cell.backend, net, "bf16", device), workload)
        assert 0 < fields["max_error"] <= fields["error_bound"] < 0.05


def test_one_row_of_two_columns_passes_in_bf16():
    assert_passes_before_timing(handgrad.network(SWIGLU, n=2), 1, ["jax-autodiff", "torch"], "cpu")


@pytest.mark.exhaustive
def test_a_large_batch_of_a_narrow_perceptron_passes_in_bf16():
    assert_passes_before_timing(NARROW, 32768, ["jax"], "cpu")


@pytest.mark.parametrize("net", [handgrad.mlp([8, 8, 4]), handgrad.network(1, 16)], ids=str)
def test_a_long_sum_of_repeated_rows_passes_in_fp32(net):
    """NumPy adds a column's terms one by one."""
    trial = trial_of(net, 262144, "fp32")
    result = step_of(net, Runner("numpy", "cpu", "fp32"))(trial.case.params, trial.case.x, trial.case.y)
    assert trial.require_agreement(True, *result).bound == RELEASED["fp32"][0]


@pytest.mark.gpu
@pytest.mark.parametrize(("net", "shape"), [(NARROW.name, "262144x64"), (SWIGLU, "8192x1024")], ids=["mlp", "swiglu"])
def test_suite_times_every_contender_of_a_right_network(net, shape, tmp_path):
    done = cli("suite", net, "--shapes", shape, "--ways", "step", "--device", "gpu", "--out", tmp_path, "--json")
    assert done.returncode == 0, done.stdout + done.stderr
    records = json.loads(done.stdout)["results"]
    assert [record["status"] for record in records] == ["ok"] * 6
    assert all(record["max_error"] <= record["error_bound"] < 0.05 for record in records)


def test_the_bounds_follow_the_depth_and_the_tensor():
    shallow, deep = (trial_of(net, 37).bounds[True] for net in (handgrad.mlp([32, 10]), DEEP))
    assert shallow["w1"] < deep["w1"] and deep["loss"] < deep["w1"] and deep["w1"] > RELEASED["bf16"][0]


def test_each_copy_of_a_network_that_reaches_a_worker_gets_the_same_inputs():
    first, second = (draw_case(pickle.loads(pickle.dumps(NARROW)), 37, BF16) for _ in range(2))
    assert (first.x == second.x).all() and len(np.unique(second.x, axis=0)) < 32
    assert all((first.params[name] == second.params[name]).all() for name in NARROW.shapes)


def test_no_input_of_a_wide_relu_with_no_bias_is_near_0():
    net = own("leaky_layers", 2048)
    case = draw_case(net, 37, BF16)
    for z in Routine(net.traced.loss, kinks(net)).run(ArrayOps(), case.params | {"x": case.x}):
        assert abs(z).min() > 3 * BF16.roundoff * z.std() and 0.3 < (z > 0).mean() < 0.7


@pytest.mark.parametrize("name", ["bf16", "fp16", "tf32"])
def test_a_run_rounds_twice_as_coarsely_as_the_precision(name):
    precision, values = PRECISIONS[name], np.random.default_rng(0).standard_normal(10_000, np.float32)
    real = values - precision.round(values)
    if name == "tf32":
        real = values - (values.view(np.uint32) & np.uint32(0xFFFFE000)).view(np.float32)
    assert (Rounder(precision, 0)(values) - values).std() == pytest.approx(2 * real.std(), rel=0.3)
    assert (Rounder(precision, 0)(exact := precision.round(values)) == exact).all()


class Chaotic(handgrad.Network):
    """The second matmul's input is rounded, and then its sine is taken 10,000 times as fast."""

    def shapes(self, n):
        return {"w": (n, 8), "v": (8, 2)}

    def predict(self, f, p, x):
        return f.sin(1e4 * (x @ p["w"] @ p["v"]))

    def forward(self, ops, p, x, y):
        h = x @ p["w"]
        z = 1e4 * (h @ p["v"])
        return ops.row_sum((ops.sin(z) - y) ** 2), (h, z, ops.sin(z) - y)

    def backward(self, ops, p, x, saved, dloss):
        h, z, error = saved
        dz = 2e4 * dloss * error * ops.cos(z)
        return {"w": x.T @ (dz @ p["v"].T), "v": h.T @ dz}


def test_a_bound_that_shows_nothing_is_not_called_agreement():
    subject, here = Subject("chaotic", "small", handgrad.network(Chaotic, 8), 16), types.SimpleNamespace()
    here.call = lambda function, *args: function(*args)
    fields = outcome(run.compare, here, Comparison(subject, Runner("jax", "cpu", "bf16"), "numpy"))
    assert fields["status"] == "skipped" and "a comparison would show nothing" in fields["reason"]
    assert outcome(run.compare, here, Comparison(subject, Runner("numpy", "cpu", "fp64"), "torch"))["status"] == "ok"


def test_a_result_that_is_not_finite_fails_whatever_the_bound():
    trial = trial_of(net := handgrad.mlp([32, 10]), 37)
    loss, grads = in_float64(net, trial.case)
    unbounded = dataclasses.replace(trial, bounds={True: dict.fromkeys(trial.bounds[True], np.inf)})
    with pytest.raises(WrongResultError, match="w1 is NaN"):
        unbounded.require_agreement(True, loss, grads | {"w1": grads["w1"] * np.nan})


def test_each_cell_of_the_table_has_its_own_bound():
    def record(size, status, error, bound, probe=None):
        place = ("The CPU against NumPy", "7", "variant 7", size, 16, probe, "jax", "cpu", "bf16", "NumPy")
        return run.CheckRecord(*place, status=status, error=error, bound=bound)

    tiles = [record("large", "ok", 9e-3, 2e-2, "first"), record("large", "failed", 5e-3, 4e-3, "last")]
    (table,) = check_summary.error_tables([record("small", "ok", 2e-3, 1.25e-2), *tiles])
    assert table.rows[0][4:] == ["2.0e-3 / 1.3e-2", "5.0e-3 / 4.0e-3 FAILED"]


class Cancelling(handgrad.Network):
    """Its gradients are clipped, so a probe's few rows are no louder than the rounding of a few large quiet ones."""

    def shapes(self, n):
        return {"w": (n, 4), "b": (4,), "v": (4, 3), "alpha": (1,)}

    def predict(self, f, p, x):
        return (x @ p["w"] + p["b"]) ** 3 * p["alpha"] @ p["v"]

    def loss(self, f, p, x, y):
        return f.mean_sum(f.sqrt(1 + (self.predict(f, p, x) - y) ** 2))

    def forward(self, ops, p, x, y):
        z = x @ p["w"] + p["b"]
        error = z**3 * p["alpha"] @ p["v"] - y
        return ops.row_sum(ops.sqrt(1 + error**2)), (z, error)

    def backward(self, ops, p, x, saved, dloss):
        z, error = saved
        dout = dloss * error / ops.sqrt(1 + error**2)
        dz = 3 * z**2 * p["alpha"] * (dh := dout @ p["v"].T)
        grads = {"w": x.T @ dz, "b": ops.column_sum(dz), "v": (z**3 * p["alpha"]).T @ dout}
        return grads | {"alpha": ops.column_sum(ops.row_sum(dh * z**3))}


@pytest.mark.exhaustive
def test_a_cost_near_the_bound_of_fp32_keeps_its_headroom():
    net = handgrad.network(Cancelling, n=1056)
    trial = draw_trial(net, 4100, PRECISIONS["fp32"], probe="last")
    result = step_of(net, Runner("cpp", "cpu", "fp32"))(trial.case.params, trial.case.x, trial.case.y)
    trial.require_agreement(True, *result)
    assert RELEASED["fp32"][0] < trial.widest == 3 * trial.cost < 1e-2
