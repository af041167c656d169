"""fp16 gives right gradients at any ordinary scale, and never a finite loss beside a wrong gradient."""

import dataclasses
import itertools
import math
from collections import defaultdict

import jax
import numpy as np
import pytest
import torch

import handgrad
from gpu_builds import CARDS, cuda_cubin, planned
from handgrad.backends import arrays, open_backend
from handgrad.backends.cublas import CublasTarget
from handgrad.backends.cuda import CudaTarget
from handgrad.backends.inside_jax import passes
from handgrad.backends.triton import TritonTarget, gpu_launches
from handgrad.bench.check.agreement import compute_reference
from handgrad.bench.check.bounds import Trial
from handgrad.bench.check.cases import Case, draw_case
from handgrad.bench.check.schedule import Runner
from handgrad.bench.suite.entries import SHAPES
from handgrad.bench.timing.measure import check_phases
from handgrad.compiler.codegen.cuda.launches import generate_kernel, grouped
from handgrad.compiler.codegen.triton.launches import generate_plan
from handgrad.compiler.gpu.plan import Slots
from handgrad.compiler.gpu.planner import plan
from handgrad.compiler.gpu.store import WIDE
from handgrad.compiler.loss_scaling import SCALES, scaled_step
from handgrad.compiler.lowering import step_program
from handgrad.model import PRECISIONS, ArrayOps, Routine, dropout
from handgrad_native.blocks import Limits
from own_support import FILES, own
from stand_in import StandIn
from support import EVERY_LAYOUT, NAMES, as_param, build, exhaustive, paired, runners, sampled, step_of

pytestmark = pytest.mark.usefixtures("unoptimized_xla")
FP16 = PRECISIONS["fp16"]
BOUND = 5e-3
ERRORS = (1e-6, 1, 1e6)
EVERY_NETWORK = [*NAMES, *FILES]
JAX = Runner("jax", "cpu", "fp16")
SMALL_GPU = Limits(86, 4, 101_376)
ON_GPU = runners("jax", "triton", "wmma", "cublas", device="gpu", precision="fp16")


def network(name):
    return own(name) if name in FILES else build(name)


def with_errors(net, scale, batch=37):
    """Returns a case whose errors, or else whose gradients below the last layer, are about `scale` times the usual.

    fp32 cannot resolve an error of 1e-6 in an output of 1. So for small errors, the last layer is small too.
    """
    case = draw_case(net, batch, FP16)
    params = dict(case.params)
    if scale < 1 or net.target != "values":
        factor = min(scale, 1 if net.target == "labels" else 1e4)
        params |= {name: FP16.round(factor * params[name]) for name in last_layer(net)}
    if net.target != "values":
        return Case(params, case.x, case.y)
    ops = ArrayOps(dropout.key_array(case.seed, net.dropout_sites))
    errors = net.run_predict(ops, case.params, case.x) - case.y
    out = net.run_predict(ops, params, case.x)
    return Case(params, case.x, out - max(scale, 2 * abs(out).max() * (scale < 1)) * errors)


def last_layer(net):
    """Returns the parameters of the plain formula that no later activation follows."""
    reached, names = {net.traced.predict.outputs["out"]}, set()
    for value in reversed(net.traced.predict.values):
        if value in reached:
            names |= {value.detail} if value.op == "input" else set()
            passes = value.op in ("+", "row", "slice", "transpose", "tanh", "row_sum", "*")
            reached.update(value.args[1:] if value.op == "matmul" else value.args if passes else ())
    return names & net.shapes.keys()


def assert_right(net, case, result):
    tensor, error = compute_reference(net, case).worst(*result)
    assert error <= BOUND, tensor


def assert_right_at_every_scale(backend, batch=37, ways=(False, True)):
    """A step that is queued gets one more try with no word from the host. The others get as many as they need."""
    for scale, is_queued in itertools.product(ERRORS, ways):
        case = with_errors(backend.net, scale, batch)
        inputs = dataclasses.replace(backend.place(case.params, case.x, case.y), is_queued=is_queued)
        assert_right(backend.net, case, backend.step(inputs, case.seed))


def flat(result):
    return np.concatenate([arrays.to_numpy(leaf).ravel() for leaf in jax.tree.leaves(result)])


@sampled("mlp-squared", names=["1", "2", "11", "13", "mlp-squared", "gelu_residual", "odd_names"])
def test_jax_is_right_at_every_scale(name):
    net = network(name)
    step = step_of(net, JAX)
    for case in (with_errors(net, scale) for scale in ERRORS):
        assert_right(net, case, step(case.params, case.x, case.y, case.seed))


@sampled("18", names=["1", "18"])
def test_triton_is_right_at_every_scale(name):
    assert_right_at_every_scale(open_backend("triton", network(name), "fp16", "cpu"))


@pytest.mark.exhaustive
def test_the_cuda_kernels_are_right_at_every_scale():
    assert_right_at_every_scale(backend := StandIn(net := build("4"), SMALL_GPU), ways=[True])
    inside_jax = jax.jit(passes(backend)[1])
    for case in (with_errors(net, scale) for scale in ERRORS):
        assert_right(net, case, inside_jax(*jax.device_put((case.params, case.x, case.y), jax.devices("cpu")[0]), None))


@paired((EVERY_NETWORK, runners("triton", device="gpu", precision="fp16")))
def test_every_network_on_a_gpu_is_right_at_every_scale(runner, name):
    step = step_of(net := network(name), runner)
    for case in (with_errors(net, scale, 3000) for scale in ERRORS):
        assert_right(net, case, step(case.params, case.x, case.y, case.seed))


@paired((["13", "mlp"], ON_GPU), (["2", "18"], runners("triton", device="gpu", precision="fp16")))
def test_every_call_on_a_gpu_is_right_at_every_scale(runner, name):
    net = network(name)
    step = step_of(net, runner)
    loss = runner.backend != "cublas" and handgrad.loss_fn(net, runner.backend, "fp16", "gpu")
    jitted = loss and jax.jit(jax.value_and_grad(loss), static_argnums=3)
    for case in (with_errors(net, scale, 3000) for scale in (*ERRORS, 1)):
        given = case.params, case.x, case.y
        assert_right(net, case, step(*given, case.seed))
        params, x, y = jax.tree.map(lambda array: torch.from_numpy(array).cuda(), given)
        assert_right(net, case, step(params, x, y, case.seed))
        assert_right(net, case, step({key: w.half() for key, w in params.items()}, x.half(), y, case.seed))
        if jitted:
            assert_right(net, case, jitted(*jax.device_put(given, jax.devices("gpu")[0]), case.seed))


def test_under_jit_and_vmap_each_batch_finds_its_own_scales():
    net = handgrad.mlp([16, 32, 1])
    cases = [with_errors(net, scale) for scale in ERRORS]
    stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *((case.params, case.x, case.y) for case in cases))
    results = jax.jit(jax.vmap(jax.value_and_grad(handgrad.loss_fn(net, "jax", "fp16", "cpu"))))(*stacked)
    for index, case in enumerate(cases):
        assert_right(net, case, jax.tree.map(lambda leaf, index=index: leaf[index], results))


def test_xla_moves_nothing_out_of_the_loop_of_later_tries():
    """It would convert x for them at every step, which more than doubles the temporaries."""
    jax.config.update("jax_disable_most_optimizations", False)
    backend = open_backend("jax", net := handgrad.network(12, n=512), "fp16", "cpu")
    inputs = backend.place(net.init(), *net.sample(2048))
    one_try, with_loop = (
        jax.jit(backend.pure_step).lower(each.params, each.x, each.y, None).compile().memory_analysis()
        for each in (inputs.with_scales(None), inputs)
    )
    assert with_loop.temp_size_in_bytes < 1.2 * one_try.temp_size_in_bytes


def test_micro_batches_may_differ_in_scale_and_no_call_depends_on_another():
    net = handgrad.mlp([16, 32, 1])
    step, usual = handgrad.value_and_grad(net, "jax", "fp16", "cpu", micro_batch=20), with_errors(net, 1, 40)
    before = flat(step(usual.params, usual.x, usual.y))
    mixed = Case(usual.params, usual.x, np.concatenate([usual.y[:20], 1e6 + usual.y[20:]]))
    assert_right(net, mixed, step(mixed.params, mixed.x, mixed.y))
    np.testing.assert_array_equal(flat(step(usual.params, usual.x, usual.y)), before)


def layers_times(net, factors):
    """Returns a case of a perceptron in which the activations after each layer are that many times as large again."""
    case, so_far = draw_case(net, 37, FP16), np.cumprod(factors)
    params = {}
    for layer, (factor, product) in enumerate(zip(factors, so_far, strict=True), start=1):
        params[f"w{layer}"] = FP16.round(case.params[f"w{layer}"] * factor)
        params[f"b{layer}"] = FP16.round(case.params[f"b{layer}"] * (product if 1e-4 < product < 1e4 else 0))
    return Case(params, case.x, case.y)


@pytest.mark.parametrize("runner", [as_param(JAX), *ON_GPU])
def test_activations_and_deep_gradients_may_leave_the_range_too(runner):
    net = handgrad.mlp([8, 8, 8, 8, 1])
    step = step_of(net, runner)
    for factors in ([1e3, 1e3, 1e-3, 1e-3], [1e-3, 1e-3, 1e3, 1e3], [1, 1e-3, 1e-3, 1e-3]):
        case = layers_times(net, factors)
        assert_right(net, case, step(case.params, case.x, case.y))


@pytest.mark.parametrize("backend", ["triton", exhaustive("cuda")])
def test_every_block_adds_its_squares_to_the_sum(backend):
    """The hidden layer has several blocks each way and a narrow edge. The next scales are ∝ 1 / √(Σ squares)."""
    net = handgrad.mlp([64, 530, 1])
    case = with_errors(net, 1, 260)
    engine = StandIn(net, SMALL_GPU) if backend == "cuda" else open_backend(backend, net, "fp16", "cpu")
    matrices = {name: case.params[name].reshape(shape) for name, shape in net.matrix_shapes.items()}
    program, given = scaled_step(net, 260, is_first=True, wide=WIDE), {**matrices, "x": case.x, "y": case.y}
    (expected,) = Routine(program, [program.outputs[SCALES]]).run(ArrayOps(), given)
    steps, results = engine._launched(engine.place(case.params, case.x, case.y), 0, "first")
    np.testing.assert_allclose(engine.read(steps, results, with_scales=True)[1][SCALES], expected, rtol=3e-4)


def test_a_split_k_result_is_checked_before_it_is_rounded():
    """`e = x @ embed` is stored as partial sums and then in fp16, where it could be all zeros."""
    net = own("gelu_residual", 1024)
    for target in (CudaTarget(CARDS[90]), CublasTarget(CARDS[90])):
        for stage in planned(net, 64, "fp16", target).phases["step"]:
            checked = [write.value for write in stage.writes if write.how == "square_sum"]
            assert all(stage.loads[value].buffer.dtype == "fp32" for value in checked if value in stage.loads)


@pytest.mark.parametrize("runner", runners("jax", "triton", "wmma", "cublas", precision="fp16"))
def test_what_fp16_cannot_hold_is_an_error_or_a_nan_loss(runner):
    """Variant 13 adds pairs of columns of x before its matmul."""
    net = build("13", 32)
    params, (x, y) = net.init(), net.sample(5)
    x[0, [0, -1]] = 60_000
    with pytest.raises(handgrad.HandgradError, match="fp16 cannot hold"):
        step_of(net, runner)(params, x, y)
    if runner == JAX:
        assert np.isnan(flat(jax.jit(jax.value_and_grad(handgrad.loss_fn(net, "jax", "fp16")))(params, x, y))).all()


@pytest.mark.parametrize("runner", runners("jax-autodiff", "torch", precision="fp16"))
def test_the_baselines_are_right_at_every_scale(runner):
    net = handgrad.mlp([16, 32, 1])
    step = step_of(net, runner)
    for case in (with_errors(net, scale) for scale in (1e-6, 1e-3, 1, 1e4, 1e6)):
        assert_right(net, case, step(case.params, case.x, case.y))


@pytest.mark.parametrize("runner", runners("jax", "triton", "wmma", "cublas", precision="fp16"))
def test_the_timed_phases_have_scales_that_fit(runner):
    net = build("4", 32)
    case, backend = with_errors(net, 1e6), open_backend(runner.backend, net, "fp16", runner.device)
    check_phases(backend, Trial(net, case, compute_reference(net, case), {True: defaultdict(lambda: BOUND)}))


@sampled(*EVERY_LAYOUT)
def test_the_check_adds_no_launch_and_no_pass_over_memory(name):
    def counts(steps, target):
        stages = steps.phases["step"]
        is_triton = isinstance(target, TritonTarget)
        launches = generate_plan(steps, FP16, CARDS[90])["step"] if is_triton else grouped(stages)
        return len(launches), sum(math.prod(t.shape) * t.partials for stage in stages for t in stage.tensors())

    targets = TritonTarget(CARDS[90], "fp16"), CudaTarget(CARDS[90]), CublasTarget(CARDS[90])
    for (batch, n), target in itertools.product(SHAPES["gpu"].values(), targets):
        net = build(name, n, 32)
        launches, elements = counts(planned(net, batch, "fp16", target), target)
        unchecked = counts(plan(step_program(net, batch, FP16), FP16, target, False), target)
        assert launches <= unchecked[0] and elements <= 1.01 * unchecked[1], (batch, n, target)


@pytest.mark.parametrize("batch", [16, 8192])
def test_the_scales_of_a_deep_perceptron_keep_each_launch_within_4_kib_of_arguments(batch):
    for each in planned(handgrad.mlp([64] * 30 + [10]), batch, "fp16", CudaTarget(CARDS[90]), "both").tries:
        kernels = [generate_kernel(group, Slots(each), CARDS[90]) for group in grouped(each.phases["step"])]
        assert max(len(kernel.words) for kernel in kernels) <= 512


def test_the_second_try_runs_only_after_a_failed_first():
    """At the usual scale, a second try would round differently."""
    backend = open_backend("triton", net := build("12", 32), "fp16", "cpu")
    case = with_errors(net, 1)
    inputs = backend.place(case.params, case.x, case.y)
    assert backend.plan(37, False, "both").retry
    queued = backend.step(dataclasses.replace(inputs, is_queued=True), 0)
    np.testing.assert_array_equal(flat(queued), flat(backend.step(inputs, 0)))


@pytest.mark.exhaustive
def test_both_tries_compile_for_a_gpu():
    limits, net = CARDS[90], build("12", 256)
    steps = planned(net, 300, "fp16", TritonTarget(limits, "fp16"), "both")
    assert len(gpu_launches(steps, FP16, limits)["step"]) == 2 * len({stage.level for stage in steps.phases["step"]})
    retry = planned(net, 300, "fp16", CudaTarget(limits), "both").retry
    kernels = [generate_kernel(group, Slots(retry), limits) for group in grouped(retry.phases["step"])]
    assert cuda_cubin(kernels, "fp16", 90)[1:4] == b"ELF"
