"""The optimizers in our own ops: they take optax's steps, in place, and in the epilogues of the gradients."""

import jax
import numpy as np
import optax
import pytest

import handgrad
from handgrad.backends import arrays, open_backend
from handgrad.backends.step import step_on
from handgrad.backends.triton import TritonTarget
from handgrad.compiler.codegen.triton.launches import generate_plan
from handgrad.compiler.gpu.planner import plan
from handgrad.compiler.lowering import step_program
from handgrad.compiler.optimizers import MOMENTS, SCALARS, Optimizer, state_name, step_scalars, with_update
from handgrad.model import PRECISIONS
from handgrad.training.settings import Settings
from handgrad.training.update import optimizer_of
from handgrad.vram.footprint import H100
from support import build, paired, runners

BF16, RATE = PRECISIONS["bf16"], 0.01


def assert_takes_optaxs_steps(runner, net, batch, optimizer, steps=2):
    """optax is given the back end's own gradients, so rounding to 16 bits hides nothing."""
    gradient = step_on(engine := open_backend(runner.backend, net, runner.precision, runner.device))
    operand, shapes = engine.precision.operand, net.matrix_shapes
    run = engine.compile(with_update(step_program(net, batch, engine.precision), optimizer, operand))
    rule = optimizer_of(Settings(network="", optimizer=optimizer.name, weight_decay=optimizer.weight_decay), RATE)
    params, (x, y) = net.init(), net.sample(batch)
    data, moments = {"x": x} | ({} if y is None else {"y": y.reshape(batch, -1).astype(np.float32)}), rule.init(params)
    state = {}
    for name, values in params.items():
        state[name], state[state_name("weights", name, operand)] = (values.reshape(shapes[name]).copy() for _ in "ab")
        state |= {state_name(k, name, operand): np.zeros(shapes[name], np.float32) for k in MOMENTS[optimizer.name]}
    for count in range(1, steps + 1):
        loss, grads = gradient(params, x, y)
        updates, moments = rule.update(grads, moments, params)
        state = run(data | state | {SCALARS: step_scalars(np, RATE, np.float32([count]))})
        state = {name: arrays.to_numpy(array, "fp32").copy() for name, array in state.items()}
        assert state.pop("loss") == pytest.approx(float(loss), rel=1e-5)
        weights = {name: state[state_name("weights", name, operand)].copy() for name in params}
        before, params = params, {name: weights[name].reshape(shape) for name, shape in net.shapes.items()}
        for name, expected in jax.device_get(optax.apply_updates(before, updates)).items():
            assert np.linalg.norm(params[name] - expected) <= 1e-3 * np.linalg.norm(updates[name]), name
            np.testing.assert_array_equal(state[name].ravel(), engine.precision.round(params[name]).ravel())


@pytest.mark.parametrize("runner", runners("triton", "wmma", precision="bf16"))
@pytest.mark.parametrize(("name", "decay"), [("sgd", 0.1), ("momentum", 0), ("adam", 0.1), ("adamw", 0.1)])
def test_each_optimizer_takes_optaxs_steps(runner, name, decay):
    assert_takes_optaxs_steps(runner, handgrad.mlp([20, 9, 4]), 37, Optimizer(name, decay))


@pytest.mark.parametrize("runner", runners("triton", precision="bf16"))
def test_a_chain_of_narrow_layers_takes_optaxs_steps(runner):
    assert_takes_optaxs_steps(runner, handgrad.mlp([20, 24, 9, 4]), 130, Optimizer("adam"))


@pytest.mark.exhaustive
@pytest.mark.parametrize("runner", runners("triton", "wmma", precision="bf16"))
@pytest.mark.parametrize("name", ["1", "7", "9", "14", "15"])
def test_weights_that_are_tied_or_read_again_are_updated_last(runner, name):
    assert_takes_optaxs_steps(runner, build(name, n=64, m=4), 40, Optimizer("momentum"))


@paired(
    ([48, 250, 600], runners("triton", "wmma", device="gpu", precision="bf16")),
    ([48, 600], runners("triton", device="cpu", precision="bf16")),
)
def test_a_large_matrix_is_updated_tile_by_tile(runner, name):
    """The name is the batch. Up to 256 rows, `triton` keeps its columns of dz on the chip."""
    size = 3000 if runner.device == "gpu" else 392 if name <= 256 else 264
    assert_takes_optaxs_steps(runner, handgrad.mlp([size, size + 136], "squared"), name, Optimizer("adam"), steps=1)


def planned(net, batch):
    program = with_update(step_program(net, batch, BF16), Optimizer("adam"), "bf16")
    return plan(program, BF16, TritonTarget(H100, "bf16"), False)


@pytest.mark.parametrize(("sizes", "batch"), [([784, 256, 10], 256), ([784, 1024, 1024, 10], 4096), ([90, 70, 5], 999)])
def test_the_update_takes_no_launch_of_its_own(sizes, batch):
    net = handgrad.mlp(sizes)
    gradient_alone = plan(step_program(net, batch, BF16), BF16, TritonTarget(H100, "bf16"), False)
    with_it, without = (len(generate_plan(p, BF16, H100)["step"]) for p in (planned(net, batch), gradient_alone))
    assert with_it <= without


def test_no_gradient_of_a_large_matrix_is_stored():
    step = planned(handgrad.mlp([10_000, 30_000, 10]), 256)
    assert [name for name, buffer in step.results.items() if buffer.home != name] == ["loss"]
    assert step.arena_bytes + step.results_bytes < 10_000 * 30_000 / 4
    assert "stationary_matmul(\n" in generate_plan(step, BF16, H100)["step"][-1][0].source


def test_a_weight_is_stored_in_its_two_types_from_the_same_bits():
    launches = generate_plan(planned(handgrad.mlp([784, 256, 10]), 256), BF16, H100)["step"]
    assert {("tl.sqrt(" in kernel.source, kernel.uses_fma) for kernel, _ in launches} == {(True, False), (False, True)}


def test_the_arguments_of_a_deep_networks_launches_fit_in_4_kib():
    launches = generate_plan(planned(handgrad.mlp([24] * 55), 8192), BF16, H100)["step"]
    assert max(sum(168 if p.window else 8 for p in kernel.parameters) for kernel, _ in launches) < 4096
