"""The networks against their specification: names, shapes, sizes, and formulas restated one row at a time."""

import numpy as np
import pytest

import handgrad
from handgrad.bench.timing.arithmetic import autodiff_flops
from handgrad.compiler.cost import step_cost
from handgrad.model.arrays import ArrayOps
from handgrad.model.precision import PRECISIONS
from support import NAMES, build, python

# At n = 100 and m = 5. Each wk has its bk, as wide as its last axis, unless the test says otherwise.
WEIGHTS = {
    1: {1: (100, 6), 2: (6, 100)},
    2: {1: (100, 25), 2: (25, 1)},
    3: {1: (100, 12), 2: (13, 1)},
    4: {1: (100, 12), 2: (12, 3)},
    5: {1: (100, 12), 2: (100, 12), 3: (24, 1)},
    6: {1: (20, 1), 2: (5, 1)},
    7: {1: (100, 12), 2: (24, 1)},
    8: {1: (5, 20), 0: (5, 1)},
    9: {1: (100, 12), 2: (13, 1)},
    10: {1: (50, 6), 2: (12, 1)},
    11: {1: (100, 1), 2: (5, 1)},
    12: {1: (100, 6), 2: (6, 1)},
    13: {1: (100, 6), 2: (12, 1)},
    14: {1: (100,), 2: (5, 1)},
    15: {1: (100, 6), 2: (6, 1)},
    16: {1: (100, 6), 2: (12, 1), 3: (100, 6)},
    17: {1: (50, 6), 2: (50, 6), 3: (12, 1)},
    18: {1: (100, 1), 2: (100, 1), 3: (100, 1), 4: (100, 1), 5: (4, 1)},
}


@pytest.mark.parametrize("variant", WEIGHTS)
def test_parameter_names_and_shapes(variant):
    expected = {f"w{k}": shape for k, shape in WEIGHTS[variant].items()}
    expected |= {f"b{k}": shape[-1:] for k, shape in WEIGHTS[variant].items() if (variant, k) != (14, 1)}
    if variant == 8:
        expected["b1"] = (5,)
    assert {name: value.shape for name, value in handgrad.network(variant, n=100, m=5).init().items()} == expected


def one_row(variant, p, x):
    def fc(k, *pieces):
        return np.hstack(pieces) @ p[f"w{k}"] + p[f"b{k}"]

    def s(z):
        return 1 / (1 + np.exp(-z))

    def relu(z):
        return np.maximum(z, 0)

    groups = np.split(x, 5)
    return {
        1: lambda: fc(2, relu(fc(1, x))),
        2: lambda: np.tanh(fc(2, np.tanh(fc(1, x)))),
        3: lambda: fc(2, s(fc(1, x)), x.mean()),
        4: lambda: fc(2, s(fc(1, x))),
        5: lambda: fc(3, s(fc(1, x)), fc(2, s(x))),
        6: lambda: fc(2, *(s(fc(1, group)) for group in groups)),
        7: lambda: fc(2, s(fc(1, x)), fc(1, s(x))),
        8: lambda: fc(0, *(s(groups[k] @ p["w1"][k] + p["b1"][k]) for k in range(5))),
        9: lambda: fc(2, s(fc(1, x)), s(fc(2, x[:13]))),
        10: lambda: fc(2, s(fc(1, x[:50])), relu(fc(1, x[50:]))),
        11: lambda: fc(2, *(s(x @ np.roll(p["w1"], k, 0) + p["b1"]) for k in range(5))),
        12: lambda: fc(2, s(fc(1, x))) + fc(1, x).mean(),
        13: lambda: fc(2, s(fc(1, x)), s(fc(1, x[::-1]))),
        14: lambda: fc(2, *(s(group @ w) for group, w in zip(groups, np.split(p["w1"], 5), strict=True))),
        15: lambda: fc(2, s(fc(1, x))),
        16: lambda: fc(2, s(fc(1, x)), s(fc(3, [x[i : i + 3].sum() for i in range(100)]))),
        17: lambda: fc(3, s(fc(1, x[0::2])), relu(fc(2, x[1::2]))),
        18: lambda: fc(5, relu(fc(1, x)), s(fc(2, x)), np.tanh(fc(3, x)), fc(4, x) / (1 + abs(fc(4, x)))),
    }[variant]()


@pytest.mark.parametrize("variant", WEIGHTS)
def test_the_loss_is_the_assignments(variant):
    net = handgrad.network(variant, n=100, m=5, dropout=0)
    params, (x, y) = net.init(), net.sample(6)
    x = x.astype(np.float64)
    expected = ((np.array([one_row(variant, params, row) for row in x]) - (x if y is None else y)) ** 2).sum() / 6
    if variant == 15:
        expected += ((1 + np.exp(-x @ params["w1"] - params["b1"])) ** -2).sum() / 6
    assert handgrad.value_and_grad(net, "numpy", "fp64")(params, x, y)[0] == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize("variant", [5, 7, 13])
def test_the_derivation_halves_the_arithmetic(variant):
    net, fp32 = handgrad.network(variant, n=8192), PRECISIONS["fp32"]
    assert step_cost(net, 8192, fp32).flops / autodiff_flops(net, 8192) == pytest.approx(0.5, abs=0.01)


@pytest.mark.parametrize(
    ("variant", "sizes", "message"),
    [
        (19, {}, "unknown network 19"),
        (True, {}, "unknown network True"),
        (8, {"n": 100}, "m must divide n.*n = 96 or 128.*m = 25 or 50"),
        (10, {"n": 33}, "n must be even.*n = 32 or 34"),
        (4, {"n": 31}, "nearest size that works is n = 32"),
        (11, {"n": 8}, "m ≤ n"),
        (7, {"n": 64.5}, "n must be a whole number"),
        (6, {"m": 0}, "m must be at least 1"),
        (2, {"dropout": 1}, "dropout must be"),
        (2, {"dropout": float("nan")}, "dropout must be"),
    ],
)
def test_illegal_sizes_are_refused(variant, sizes, message):
    with pytest.raises(handgrad.HandgradError, match=message):
        handgrad.network(variant, **sizes)


@pytest.mark.parametrize("sizes", [[], [5], [5, 0], "784-10", 5, [5, 2.5]], ids=repr)
def test_illegal_layers_are_refused(sizes):
    with pytest.raises(handgrad.HandgradError, match="size"):
        handgrad.mlp(sizes)


def test_what_cannot_fit_is_refused_before_it_is_allocated():
    with pytest.raises(handgrad.DoesNotFitError, match="GiB"):
        handgrad.network(2, n=10**7).init()
    with pytest.raises(handgrad.DoesNotFitError, match="GiB"):
        handgrad.network(2).sample(10**9)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.exhaustive
def test_the_synthetic_task_can_be_learnt(name):
    net = build(name, 64, 4)
    params, step, (x, y) = net.init(), handgrad.value_and_grad(net, "numpy"), net.sample(512, seed=1000)
    before = net.run_loss(ArrayOps(), params, x, y)
    for seed in range(400):
        _, grads = step(params, *net.sample(64, seed), seed)
        params = {key: params[key] - 0.003 * np.sign(grads[key]) for key in params}
    assert net.run_loss(ArrayOps(), params, x, y) < 0.8 * before


def test_importing_and_using_numpy_loads_no_framework():
    program = """
import sys, handgrad
net = handgrad.network(7)
handgrad.value_and_grad(net, "numpy")(net.init(), *net.sample())
print(sorted({"jax", "torch", "triton"} & set(sys.modules)))
"""
    assert python("-c", program).stdout == "[]\n"
