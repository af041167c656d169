"""Programs other than a network's step: any inputs and outputs, with dtypes, run-time scalars and aliases."""

import jax
import numpy as np
import optax
import pytest
import torch

import handgrad
from gpu_builds import CARDS
from handgrad.backends import arrays, open_backend
from handgrad.backends.inside_jax import program_call
from handgrad.backends.triton import TritonTarget
from handgrad.compiler.gpu.planner import plan
from handgrad.compiler.lowering import lowered, step_program
from handgrad.model.arrays import ArrayOps
from handgrad.model.contract import trace_program
from handgrad.model.precision import PRECISIONS
from handgrad.model.primitives import FUNCTIONS
from handgrad_native.blocks import Limits
from stand_in import StandIn
from support import default_runners, runners

compiled = pytest.mark.parametrize("runner", default_runners("cpp", "triton", "wmma", "cublas"))
RANDOM = np.random.default_rng(0)


def run(runner, program, **inputs):
    backend = open_backend(runner.backend, handgrad.mlp([1, 1]), runner.precision, runner.device)
    return backend.compile(program)({name: np.copy(a) if np.ndim(a) else a for name, a in inputs.items()})


def normal(*shape):
    return PRECISIONS["bf16"].round(RANDOM.standard_normal(shape, np.float32))


def adam(ops, h, dz, w, mean, square, rate):
    """The first step, with the weight gradient made in the same program."""
    grad = h.T @ dz
    mean, square = 0.9 * mean + 0.1 * grad, 0.999 * square + 0.001 * grad**2
    w = w - rate * (mean / 0.1) / (ops.sqrt(square / 0.001) + 1e-8)
    return {"w": w, "mean": mean, "square": square, "copy": w}


def adam_program(copy_dtype, rows=40, shape=(70, 36)):
    state = ("w", "mean", "square")
    shapes = {"h": (rows, shape[0]), "dz": (rows, shape[1]), **dict.fromkeys(state, shape), "rate": (1, 1)}
    dtypes = dict.fromkeys((*state, "rate"), "fp32")
    return trace_program(adam, shapes, dtypes=dtypes, output_dtypes={"copy": copy_dtype}, aliases={k: k for k in state})


@compiled
def test_an_optimizers_update_is_a_program(runner):
    h, dz, w, zeros = (
        normal(40, 70),
        normal(40, 36),
        RANDOM.random((70, 36), np.float32),
        np.zeros((70, 36), np.float32),
    )
    copy_dtype = "fp32" if runner.backend == "cpp" else "fp16"
    got = run(runner, adam_program(copy_dtype), h=h, dz=dz, w=w, mean=zeros, square=zeros, rate=0.25)
    update, (state, _) = optax.adam(0.25).update(h.T @ dz, optax.adam(0.25).init(w))
    for name, expected in {"w": w + update, "mean": state.mu, "square": state.nu}.items():
        np.testing.assert_allclose(arrays.to_numpy(got[name]), expected, rtol=1e-4, atol=1e-5)
    np.testing.assert_array_equal(arrays.to_numpy(got["copy"]), arrays.to_numpy(got["w"], copy_dtype), strict=True)


@pytest.mark.parametrize(
    "runner",
    [*default_runners("cpp"), "stand-in", *runners("triton", "wmma", "cublas", device="gpu", precision="bf16")],
)
def test_a_program_updates_its_state_inside_a_jitted_loop(runner):
    net = handgrad.mlp([1, 1])
    backend = StandIn(net, CARDS[80]) if runner == "stand-in" else open_backend(runner.backend, net, runner.precision)
    program = lowered(adam_program("fp32" if backend.precision.name == "fp32" else "fp16"))
    call, h, dz = program_call(backend, program), normal(40, 70), normal(40, 36)

    def once(run, state):
        return run({"h": h, "dz": dz, "rate": np.float32([[0.25]])} | state)

    first = {name: RANDOM.random((70, 36), np.float32) for name in ("w", "mean", "square")}
    expected, run_outside = jax.tree.map(np.copy, first), backend.compile(program)
    for _ in range(3):
        expected = jax.tree.map(arrays.to_numpy, once(run_outside, expected))
    thrice = jax.jit(lambda state: once(call, once(call, once(call, state))))
    placed = jax.device_put(first, jax.devices(backend.device)[0])
    np.testing.assert_equal(jax.device_get(thrice(placed)), expected)
    np.testing.assert_equal(jax.device_get(placed), first)
    in_place = sum(buffer.home in first for buffer in backend.plan_program(program).results.values())
    assert thrice.lower(placed).as_text().count("stablehlo.output_operand_alias") == 3 * in_place
    with pytest.raises(handgrad.HandgradError, match="w has shape"):
        once(call, first | {"w": first["w"][1:]})


def homes(program):
    planned = plan(lowered(program), PRECISIONS["bf16"], TritonTarget(Limits(90, 132, 232_448), "bf16"), False)
    return {name: buffer.home for name, buffer in planned.results.items()}, len(planned.phases["step"])


def test_an_update_runs_in_place_in_the_gradients_epilogue():
    places = {"w": "w", "mean": "mean", "square": "square", "copy": "results"}
    assert homes(adam_program("bf16", 256, (4096, 4096))) == (places, 1)


@compiled
def test_an_input_that_is_read_elsewhere_is_overwritten_afterwards(runner):
    def mixed(ops, a, b):
        return {"a": a + a.T, "b": 2 * b, "total": ops.row_sum(a @ a) * b[:, :1]}

    fp32 = dict.fromkeys("ab", "fp32")
    program = trace_program(mixed, dict.fromkeys("ab", (130, 130)), dtypes=fp32, aliases={"a": "a", "b": "b"})
    assert homes(program)[0] == {"a": "a", "b": "b", "total": "results"}
    a, b = (RANDOM.integers(-9, 10, (130, 130)).astype(np.float32) for _ in range(2))
    got = run(runner, program, a=a, b=b)
    np.testing.assert_equal({name: arrays.to_numpy(array) for name, array in got.items()}, mixed(ArrayOps(), a, b))


@compiled
def test_a_single_column_has_the_number_zero_in_a_wider_kernel(runner):
    def shifted(ops, a):
        return {"out": a + ops.column_index(1) + ops.row_sum(a)}

    a = RANDOM.integers(1, 9, (20, 24)).astype(np.float32)
    got = run(runner, trace_program(shifted, {"a": a.shape}), a=a)["out"]
    np.testing.assert_array_equal(arrays.to_numpy(got), a + a.sum(1, keepdims=True))


@compiled
def test_every_function_of_the_table(runner):
    def each(ops, z):
        return {name: getattr(ops, name)(abs(z) if name in ("log", "sqrt", "rsqrt") else z) for name in FUNCTIONS}

    z = (RANDOM.standard_normal((33, 40)) * 10.0 ** RANDOM.integers(-3, 2, (33, 40))).astype(np.float32)
    got = run(runner, trace_program(each, {"z": z.shape}, dtypes={"z": "fp32"}), z=z)
    for name, expected in each(torch, torch.from_numpy(z).double()).items():
        np.testing.assert_allclose(arrays.to_numpy(got[name]), expected, rtol=1e-5, atol=1e-7, err_msg=name)


@pytest.mark.parametrize("runner", default_runners("cpp", "triton", "wmma"))
def test_a_perceptrons_step_gives_the_gradient_of_x_when_asked(runner):
    net, precision = handgrad.mlp([20, 9, 4], "squared"), PRECISIONS[runner.precision]
    params, (x, y) = jax.tree.map(precision.round, (net.init(), net.sample(37)))
    matrices = {name: params[name].reshape(shape) for name, shape in net.matrix_shapes.items()}
    got = run(runner, step_program(net.with_dx(), 37, precision), x=x, y=y, **matrices)["x"]
    z = x @ params["w1"] + params["b1"]
    dh = 2 / 37 * (np.maximum(z, 0) @ params["w2"] + params["b2"] - y) @ params["w2"].T
    expected = (dh * (z > 0)) @ params["w1"].T
    assert np.linalg.norm(arrays.to_numpy(got) - expected) < precision.bound * np.linalg.norm(expected)
    assert "x" not in step_program(net, 37, precision).outputs


@pytest.mark.parametrize("runner", default_runners("triton", "wmma", "cublas"))
@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
def test_a_matmul_is_stored_in_its_outputs_dtype_whatever_the_precision(runner, dtype):
    a, b = (RANDOM.integers(-2, 3, shape).astype(np.float32) for shape in ((40, 24), (24, 36)))
    shapes = {"a": a.shape, "b": b.shape}
    program = trace_program(lambda ops, a, b: {"product": a @ b}, shapes, output_dtypes={"product": dtype})
    np.testing.assert_array_equal(arrays.to_numpy(run(runner, program, a=a, b=b)["product"], "fp32"), a @ b)
