"""Our backward pass under JAX's transformations."""

import ctypes

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import handgrad
from handgrad.backends.baselines.jax_autodiff import JaxFormulaOps
from handgrad.backends.inside_jax import for_xla, script_call
from handgrad.bench.check.agreement import compute_reference
from handgrad.bench.check.cases import draw_case
from handgrad.compiler.gpu.plan import Buffer, Plan
from handgrad.model.precision import PRECISIONS
from handgrad_native.script import python_script
from support import bound_of, build, default_runners, exhaustive, runners, trial_for

every_backend = pytest.mark.parametrize(
    "runner", default_runners("jax", "cpp") + runners("triton", "wmma", device="gpu", precision="bf16")
)


def loss_of(net, runner):
    return handgrad.loss_fn(net, runner.backend, runner.precision, runner.device)


def placed(tree, runner):
    return jax.device_put(tree, jax.devices(runner.device)[0])


@every_backend
@pytest.mark.parametrize("name", ["1", "2", "7", "mlp"])
def test_jit_of_value_and_grad_agrees_with_float64(name, runner):
    net = build(name, 144)
    loss = loss_of(net, runner)
    step = jax.jit(jax.value_and_grad(loss), static_argnums=3)
    for seed in (0, 1):  # the second call has other buffers
        case = draw_case(net, 150, PRECISIONS[runner.precision], seed=seed)
        reference, arguments = compute_reference(net, case), placed((case.params, case.x, case.y), runner)
        assert reference.worst(*step(*arguments, case.seed))[1] <= bound_of(runner)
    assert reference.errors(loss(case.params, case.x, case.y, case.seed), {})["loss"] <= bound_of(runner)


@every_backend
def test_a_traced_seed_gives_the_same_masks(runner):
    net = build("2", 144)
    gradient, arguments = jax.grad(loss_of(net, runner)), placed((net.init(), *net.sample(150)), runner)
    traced = jax.jit(gradient)
    np.testing.assert_allclose(traced(*arguments, 5)["w1"], gradient(*arguments, 5)["w1"], atol=1e-6)
    assert not np.allclose(traced(*arguments, 5)["w1"], traced(*arguments, 6)["w1"], atol=1e-4)


@every_backend
def test_it_composes_and_keeps_the_parameters_type(runner):
    net = build("7", 144)
    loss, (params, x, y) = loss_of(net, runner), placed((net.init(), *net.sample(300)), runner)
    value, grads = jax.value_and_grad(loss)(params, x[:150], y[:150])
    squared = jax.grad(lambda params: loss(params, x[:150], y[:150]) ** 2)(params)
    np.testing.assert_allclose(squared["w1"], 2 * value * grads["w1"], rtol=1e-5, atol=1e-9)
    halves = jax.vmap(jax.grad(loss), (None, 0, 0))(params, x.reshape(2, 150, -1), y.reshape(2, 150, 1))
    np.testing.assert_allclose(halves["w1"][0], grads["w1"], atol=1e-5)
    narrow = jax.grad(loss)(jax.tree.map(lambda param: param.astype(jnp.bfloat16), params), x[:150], y[:150])
    assert {grad.dtype for grad in narrow.values()} == {jnp.dtype(jnp.bfloat16)}


@every_backend
def test_optax_trains_through_it(runner):
    net = build("mlp", 144)
    loss, optimizer = loss_of(net, runner), optax.adam(1e-2)
    params, x, y = placed((net.init(), *net.sample(150)), runner)

    def update(carried, _):
        params, state = carried
        value, grads = jax.value_and_grad(loss)(params, x, y)
        updates, state = optimizer.update(grads, state)
        return (optax.apply_updates(params, updates), state), value

    _, losses = jax.lax.scan(update, (params, optimizer.init(params)), length=60)
    assert losses[-1] < 0.1 * losses[0]


@pytest.mark.parametrize("backend", ["jax", "cpp"])
@pytest.mark.parametrize("wrap", [lambda function: function, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize(("argument", "name"), [(1, "x"), (2, "y")])
def test_a_gradient_of_the_data_is_an_error(backend, wrap, argument, name):
    net = build("7")
    with pytest.raises(handgrad.HandgradError, match=f"no gradient of {name}"):
        jax.grad(wrap(handgrad.loss_fn(net, backend, device="cpu")), (0, argument))(net.init(), *net.sample(5))


@every_backend
@pytest.mark.parametrize("name", ["mlp", exhaustive("mlp-squared")])
def test_a_perceptron_gives_the_gradient_of_x(name, runner):
    trial = trial_for(net := build(name, 144), 150, runner)
    params, x, y = placed((trial.case.params, trial.case.x, trial.case.y), runner)
    loss, (grads, dx) = jax.jit(jax.value_and_grad(loss_of(net, runner), (0, 1)))(params, x, y)
    trial.require_agreement(True, loss, grads)
    plain = JaxFormulaOps(PRECISIONS["fp32"], runner.device, None)
    right = jax.grad(lambda x: net.run_loss(plain, params, x, y))(x)
    assert dx.dtype == x.dtype and jnp.linalg.norm(dx - right) < bound_of(runner) * jnp.linalg.norm(right)


@every_backend
def test_a_traced_label_that_names_no_class_makes_the_results_nan(runner):
    net = build("mlp", 144)
    loss, (params, x, y) = loss_of(net, runner), placed((net.init(), *net.sample(150)), runner)
    alone, both = jax.jit(loss), jax.jit(jax.value_and_grad(loss))
    for label, is_known in [(0, True), (net.outputs - 1, True), (-1, False), (net.outputs, False), (2**31 - 1, False)]:
        results = alone(params, x, y.at[-1].set(label)), both(params, x, y.at[-1].set(label))
        assert all((np.isfinite if is_known else np.isnan)(leaf).all() for leaf in jax.tree.leaves(results)), label
    rows = jax.vmap(loss, (None, None, 0))(params, x, jnp.stack([y, y + net.outputs]))
    assert np.isnan(rows).tolist() == [False, True]
    with pytest.raises(handgrad.HandgradError, match="needs integer labels"):
        alone(params, x, y + 0.5)


def test_labels_may_have_a_type_that_cannot_name_every_class():
    net = handgrad.mlp([4, 300])
    loss, labels = jax.jit(handgrad.loss_fn(net, device="cpu")), np.array([0, 127])
    arguments = net.init(), net.sample(2)[0]
    assert loss(*arguments, labels.astype(np.int8)) == loss(*arguments, labels)


@every_backend
def test_forward_mode_gives_the_slope_along_the_tangent(runner):
    net = build("7", 144)
    loss, (params, tangent, x, y) = loss_of(net, runner), placed((net.init(), net.init(1), *net.sample(150)), runner)
    value, slope = jax.jvp(lambda params: loss(params, x, y), (params,), (tangent,))
    expected, grads = jax.value_and_grad(loss)(params, x, y)
    np.testing.assert_allclose([value, slope], [expected, optax.tree.vdot(grads, tangent)], rtol=1e-4)
    with pytest.raises(handgrad.HandgradError, match="no gradient of x"):
        jax.jvp(lambda x: loss(params, x, y), (x,), (x,))


def through_a_scan(function):
    return lambda b: jax.lax.scan(lambda total, _: (total + function(b), None), 0.0, length=1)[0]


SECOND_DERIVATIVES = {
    "hessian": jax.hessian,
    "reverse twice": lambda function: jax.jacrev(jax.grad(function)),
    "forward twice": lambda function: jax.jacfwd(jax.jacfwd(function)),
    "under jit": lambda function: jax.jit(jax.jacrev(jax.jit(jax.grad(function)))),
    "through a scan": lambda function: jax.jacrev(jax.grad(through_a_scan(function))),
}


@pytest.mark.parametrize("twice", SECOND_DERIVATIVES.values(), ids=list(SECOND_DERIVATIVES))
@pytest.mark.parametrize(
    "runner",
    default_runners("jax", "cpp")
    + runners("triton", "wmma", device="gpu", precision="bf16")
    + runners("jax", precision="fp16"),
)
def test_a_second_derivative_is_right_or_refused(twice, runner):
    """The loss is the mean of (… + b2 − y)², so its second derivative in b2 is 2."""
    net = build("12", 144)
    loss, (params, x, y) = loss_of(net, runner), placed((net.init(), *net.sample(150)), runner)
    second = twice(lambda b2: loss(params | {"b2": b2}, x, y))
    if (runner.backend, runner.precision) == ("jax", "fp32"):
        np.testing.assert_allclose(second(params["b2"]), 2, rtol=1e-5)
    else:
        with pytest.raises(handgrad.HandgradError, match=r'no second derivative.*backend="jax"'):
            second(params["b2"])


def test_bad_input():
    net = build("2")
    params, (x, y) = net.init(), net.sample(5)
    for call, message in [
        (lambda: handgrad.loss_fn(net, "torch"), "choose from jax, cpp, triton, wmma"),
        (lambda: handgrad.loss_fn(net, "triton", device="cpu"), "interpreter"),
        (lambda: handgrad.loss_fn(net, precision="fp64")(params, x, y), "jax_enable_x64"),
        (lambda: jax.jit(handgrad.loss_fn(net))(params, x.T, y), "x has shape"),
        (lambda: handgrad.loss_fn(net)(params, x, y, jax.random.key(0)), "seed must be a whole number"),
    ]:
        with pytest.raises(handgrad.HandgradError, match=message):
            call()


def test_xla_calls_a_script_back_in_python_at_each_turn_of_a_loop(capfd):
    """As `cublas` trains."""

    def double(values, _):
        result, operand = (ctypes.c_float.from_address(address) for address in values[1:])
        if operand.value < 0:
            raise ValueError("a negative operand")
        result.value = 2 * operand.value

    planned = Plan({"step": []}, {"a": Buffer("a", "a", "fp32", 1)}, {"b": Buffer("b", "results", "fp32", 1)}, 0, 4)
    call = script_call(python_script(double, 3, on_gpu=False), for_xla(planned), {})
    five_times = jax.jit(lambda a: jax.lax.fori_loop(0, 5, lambda _, a: call({"a": a})["b"], a))
    host = jax.devices("cpu")[0]
    assert five_times(jax.device_put(np.float32([3]), host)).tolist() == [96]
    with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match="handgrad's"):
        five_times(jax.device_put(np.float32([-3]), host)).block_until_ready()
    assert "a negative operand" in capfd.readouterr().err
