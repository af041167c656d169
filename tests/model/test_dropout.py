import numpy as np
import pytest

import handgrad
from handgrad.model import dropout
from support import COMPILED, assert_agrees, cli_in_process, default_runners, runners, step_of


def mask(seed, site=0, shape=(1024, 1024), rate=0.1):
    return dropout.array_keep(np, np.array(dropout.site_keys(seed, 2), np.uint32)[site], shape, rate)


def assert_uncorrelated(a, b):
    assert abs(np.corrcoef(a.ravel(), b.ravel())[0, 1]) < 4.5 / np.sqrt(a.size)


def test_the_bits_never_change():
    assert np.packbits(mask(2**40 + 7, 1, (4, 16), 0.5)).tobytes().hex() == "78319ff92d4c28cb"


@pytest.mark.parametrize("rate", [0.1, 0.5, 0.9])
def test_rows_and_columns_drop_as_independent_draws_would(rate):
    dropped = ~mask(3, rate=rate)
    deviation = np.sqrt(rate * (1 - rate) / 1024)
    assert abs(dropped.mean() - rate) < 4 * deviation / 32
    for axis in (0, 1):
        assert dropped.mean(axis).std() == pytest.approx(deviation, rel=0.1)


def test_neighbours_sites_and_seeds_are_uncorrelated():
    kept = mask(0)
    assert_uncorrelated(kept[1:], kept[:-1])
    assert_uncorrelated(kept[:, 1:], kept[:, :-1])
    assert_uncorrelated(kept[1:, 1:] ^ kept[1:, :-1], kept[:-1, 1:] ^ kept[:-1, :-1])
    for other in (kept.T, mask(0, site=1), mask(1), mask(2**32)):
        assert_uncorrelated(kept, other)


def test_a_mask_does_not_depend_on_the_size_of_the_batch():
    np.testing.assert_array_equal(mask(5, shape=(7, 9)), mask(5)[:7, :9])


@pytest.mark.parametrize("runner", default_runners())
@pytest.mark.exhaustive
def test_every_back_end_drops_the_same_values(runner):
    """With one row, dw1[i, j] is 0 exactly where input i or hidden unit j was dropped."""
    net = handgrad.network(2, n=64, dropout=0.5)
    step = step_of(net, runner)
    for seed in (0, 1, 2**64 - 1):
        _, grads = step(net.init(), *net.sample(1), seed)
        expected = mask(seed, 0, (1, 64), 0.5).T & mask(seed, 1, (1, 16), 0.5)
        np.testing.assert_array_equal(grads["w1"] != 0, expected)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "runner",
    [*default_runners("numpy", "jax", "jax-autodiff", *COMPILED), *runners("triton", "wmma", precision="bf16")],
)
def test_a_perceptron_with_dropout_agrees_with_autograd(runner):
    assert_agrees(handgrad.mlp([40, 33, 17, 5], dropout=0.4), 37, runner, against="torch")


def test_a_perceptron_drops_from_each_hidden_layer_by_its_own_mask():
    net, plain = handgrad.mlp([4, 9, 7, 1], dropout=0.5), handgrad.mlp([4, 9, 7, 1])
    params, (x, y) = net.init(), net.sample(6)
    h = x
    for k in (1, 2):
        h = np.maximum(h @ params[f"w{k}"] + params[f"b{k}"], 0)
        h = 2 * h * mask(3, k - 1, h.shape, 0.5)
    loss, _ = handgrad.value_and_grad(net, "numpy")(params, x, y, 3)
    assert loss == pytest.approx(np.mean((h @ params["w3"] + params["b3"] - y) ** 2), rel=1e-5)
    assert (
        net != plain == handgrad.mlp([4, 9, 7, 1], dropout=0) and str(net) == "mlp 4-9-7-1 (squared loss, dropout 0.5)"
    )


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("show 7 --m 4", "--m has no effect on variant 7"),
        ("check 7 8-4 --m 4", "--m has no effect on variant 7, 8-4"),
        ("stress 8-4 --m 4", "--m has no effect on 8-4"),
        ("memory 7 --loss cross-entropy", "variant 7 has the squared loss"),
    ],
)
def test_a_size_or_a_loss_that_the_network_lacks_is_refused(arguments, cause, tmp_path):
    done = cli_in_process(*arguments.split(), cwd=tmp_path)
    assert done.returncode == 2 and cause in done.stderr
