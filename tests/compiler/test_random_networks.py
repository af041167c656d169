"""Random networks give the same results compiled as they do when NumPy runs them as they are written."""

import numpy as np
import pytest

import handgrad
from handgrad.backends import open_backend
from handgrad.bench.check.schedule import Runner
from handgrad.compiler.lowering import step_program
from handgrad.model import dropout
from handgrad.model.arrays import ArrayOps
from handgrad.model.precision import PRECISIONS
from handgrad.model.routine import Routine
from handgrad.report.export.programs import programs
from random_networks import random_network
from support import as_param, exhaustive

SIZES = (1, 2, 8, 16, 24)


def case(seed):
    """Returns a network, arguments that 16 bits hold exactly, and the results as it is written."""
    net, exact = random_network(seed, SIZES), PRECISIONS["bf16"].round
    params, (x, y) = {name: exact(array) for name, array in net.init().items()}, net.sample([1, 2, 3, 7, 37][seed % 5])
    arguments = params, exact(x), y + 1
    return net, arguments, handgrad.value_and_grad(net, "numpy", "fp64")(*arguments, 5)


def assert_close(got, expected, bound):
    for ours, right in zip((got[0], *got[1].values()), (expected[0], *expected[1].values()), strict=True):
        assert np.linalg.norm(np.ravel(ours.tolist()) - right.ravel()) <= bound * (np.linalg.norm(right) + 0.01)


@pytest.mark.parametrize("seed", range(40))
def test_simplifying_and_exporting_change_no_result(seed):
    net, (params, x, y), expected = case(seed)
    assert_close(handgrad.value_and_grad(net, "torch", "fp64", "cpu")(params, x, y, 5), expected, 1e-9)
    program, given = step_program(net, len(x), PRECISIONS["fp64"]), params | {"x": x, "y": y}
    inputs = {name: given[name].reshape(value.shape).astype(float) for name, value in program.inputs.items()}
    ops = ArrayOps(dropout.key_array(5, net.dropout_sites), np.float64)
    loss, *grads = Routine(program, program.outputs.values()).run(ops, inputs)
    assert_close((loss, dict(zip(params, grads, strict=True))), expected, 1e-9)
    exported = {"__name__": "nn"}
    exec(programs(net, len(x))["nn.py"], exported)
    assert exported["agrees_with_autograd"](exported["Sizes"](len(x)))


# Seeds 6 and 57 drop values of a single column within a wider kernel, and 57 also has twin layers.
@pytest.mark.parametrize("seed", [6, *map(exhaustive, (57, 10, 13, 24))])
@pytest.mark.parametrize(
    "runner",
    [as_param(Runner(*way.split())) for way in ("cpp cpu fp32", "triton cpu fp16", "triton gpu fp16", "wmma gpu fp16")],
)
def test_the_kernels_give_the_same_results(seed, runner):
    net, arguments, expected = case(seed)
    backend = open_backend(runner.backend, net, runner.precision, runner.device)
    assert_close(backend.step(backend.place(*arguments), 5), expected, 2 * backend.precision.bound)
