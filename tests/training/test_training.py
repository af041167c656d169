"""What a run learns, and how it fails."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from safetensors.numpy import load_file
from sklearn.datasets import load_digits

import handgrad
from handgrad.bench.check.schedule import Runner
from handgrad.training import update
from handgrad.training.history import History
from handgrad.training.schedule import Schedule, Split
from handgrad.vram import feeding
from support import as_param, build, default_runners, runners, sampled

pytestmark = pytest.mark.usefixtures("unoptimized_xla")
TORCH_RULES = {
    "sgd": lambda params: torch.optim.SGD(params, 0.01, weight_decay=0.1),
    "momentum": lambda params: torch.optim.SGD(params, 0.01, momentum=0.9, weight_decay=0.1),
    "adam": lambda params: torch.optim.Adam(params, 0.01, weight_decay=0.1),
    "adamw": lambda params: torch.optim.AdamW(params, 0.01, weight_decay=0.1),
}
PLAINLY = {"held_out": 0, "standardize": False, "epochs": 2, "batch": 16, "seed": 5, "lr": 0.01, "weight_decay": 0.1}


@pytest.fixture
def train(tmp_path_factory):
    return lambda *arguments, **options: handgrad.train(*arguments, out=tmp_path_factory.mktemp("run"), **options)


def by_torch(net, x, y, optimizer):
    """The run of PLAINLY, from autograd and torch.optim."""
    params = {name: torch.from_numpy(values) for name, values in net.init(5).items()}
    rule, step = TORCH_RULES[optimizer](params.values()), handgrad.value_and_grad(net, "torch", device="cpu")
    for order in Schedule(Split(len(x), 0, 5), 0, 16, 5, steps_per_call=1).batches(range(2)):
        if order.trains:
            _, grads = step(params, x[order.rows[0]], y[order.rows[0]], seed=5 * 2**32 + order.first_step)
            for name, param in params.items():
                param.grad = torch.from_numpy(grads[name])
            rule.step()
    return {name: param.numpy() for name, param in params.items()}


def assert_same_steps(net, got, expected, bound):
    for name, start in net.init(5).items():
        assert np.linalg.norm(got[name] - expected[name]) <= bound * np.linalg.norm(expected[name] - start), name


@pytest.mark.parametrize("optimizer", TORCH_RULES)
@pytest.mark.parametrize(
    "runner",
    [*runners("jax", "cpp", device="cpu", precision="fp32"), *runners("triton", device="gpu", precision="fp32")],
)
@pytest.mark.exhaustive
def test_each_optimizer_takes_the_steps_of_pytorch(optimizer, runner, train):
    net = build("2", n=24)
    x, y = net.sample(70)
    result = train(net, x, y, optimizer=optimizer, **vars(runner), **PLAINLY)
    assert_same_steps(net, result.params, by_torch(net, x, y, optimizer), 1e-3)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "runner",
    [
        *default_runners("numpy", "cpp", "triton", "wmma", "cublas", "jax-autodiff", "torch"),
        *runners("jax", "jax-autodiff", "torch", precision="fp16"),
        *runners("jax", "triton", "wmma", "torch-compile", device="gpu", precision="bf16"),
    ],
)
def test_every_back_end_takes_the_same_steps_with_the_same_masks(runner, train):
    net = build("2", n=24)
    x, y = net.sample(70)
    result = train(net, x, y, optimizer="momentum", **vars(runner), **PLAINLY)
    assert {values.dtype for values in result.params.values()} == {np.dtype(np.float32)}
    bound = {"fp32": 1e-4, "fp16": 5e-3, "bf16": 3e-2}[runner.precision]
    assert_same_steps(net, result.params, by_torch(net, x, y, "momentum"), bound)


@pytest.mark.parametrize(
    "runner",
    [*default_runners("jax", "cpp"), *runners("jax", "triton", "wmma", "cublas", device="gpu", precision="bf16")],
)
@pytest.mark.parametrize("call_bytes", [2**15, 2**17])
@pytest.mark.exhaustive
def test_streamed_and_resident_data_give_the_same_bits(runner, call_bytes, train, monkeypatch):
    """On a GPU the two take different numbers of steps in a call, and the streamed run may take only one."""
    monkeypatch.setattr(feeding, "_CALL_BYTES", call_bytes)
    x, y = load_digits(return_X_y=True)
    options = {"test": x[1500:] / 1.0, "test_labels": y[1500:], "epochs": 2, "batch": 35, **vars(runner)}
    one, other = (train("64-32-10", x[:1500].astype(np.uint8), y[:1500], stream=s, **options) for s in (True, False))
    assert (one.streamed, other.streamed, one.scored_on, one.scored_rows) == (True, False, "test", 297)
    assert all((one.params[name] == other.params[name]).all() for name in one.params) and one.loss == other.loss


def test_a_cpu_copies_data_of_a_middle_size(train, monkeypatch):
    monkeypatch.setattr("handgrad.training.budget._LEAST_COPIED", 2**10)
    monkeypatch.setattr("handgrad.training.budget._MOST_COPIED", 2**13)
    options = {"backend": "numpy", "epochs": 1, "batch": 10, "held_out": 0}
    assert [train("7-2", samples=rows, **options).streamed for rows in (10, 100, 1000)] == [True, False, True]


@pytest.mark.parametrize(
    "runner",
    [as_param(Runner("jax", "cpu", "fp32")), *runners("triton", "wmma", device="gpu", precision="bf16")],
)
def test_digits_are_learnt_and_the_scores_are_those_of_the_predictions(runner, train):
    x, y = load_digits(return_X_y=True)
    result = train("mlp", x, y + 1, max_epochs=15, **vars(runner))
    assert (result.network, result.rows, result.features, result.scored_rows) == ("64-256-10", 1797, 64, 359)
    assert result.accuracy >= 0.95 and result.classes == [str(digit + 1) for digit in range(10)]
    held_out = Split(1797, 359, 0).validation_rows(np.arange(359))
    table = handgrad.predict(result.folder, x[held_out], probabilities=True)
    assert (table["prediction"].astype(int) == y[held_out] + 1).mean() == pytest.approx(result.accuracy)
    chances = table.iloc[:, 1:].to_numpy()[np.arange(359), y[held_out]]
    assert -np.log(chances).mean() == pytest.approx(result.loss, rel=1e-2)


def test_a_perceptron_takes_hidden_sizes_and_dropout_and_resumes_with_them(train):
    net = handgrad.mlp([6, 12, 5, 3], dropout=0.3)
    x, y = net.sample(70)
    first = train("mlp", x, y, hidden="12, 5", dropout=0.3, optimizer="momentum", **PLAINLY | {"epochs": 1})
    result = handgrad.train("mlp", x, y, out=first.folder, resume=True, epochs=2)
    assert result.network == "6-12-5-3"
    assert_same_steps(net, result.params, by_torch(net, x, y, "momentum"), 1e-4)
    assert (handgrad.predict(result.folder, x)["prediction"].astype(int) == y).mean() == pytest.approx(result.accuracy)


@sampled("1", "15")
def test_every_network_learns_its_synthetic_task(name, train):
    history = train(build(name, n=64, m=4), samples=2560, batch=32, epochs=8, lr=0.01).history
    assert history[-1]["training_loss"] < 0.8 * history[0]["training_loss"]


@pytest.mark.parametrize("net", ["3-16-1", 2])
def test_numbers_are_predicted_in_their_own_units(net, train):
    x = np.random.default_rng(0).uniform(-1, 1, (1000, 3 if net != 2 else 16)) * 1e4
    y = 3e5 + 7 * x[:, 0]
    result = train(net, x, y, lr=0.01, epochs=30, dropout=0.0)
    errors = handgrad.predict(result.folder, x)["target"] - y
    held_out = Split(1000, 200, 0).validation_rows(np.arange(200))
    assert np.sqrt((errors[held_out] ** 2).mean()) == pytest.approx(result.rmse, rel=1e-2)
    assert result.rmse < 0.15 * y.std() and result.accuracy is None


def test_a_thousand_small_updates_add_up_in_16_bits(train):
    """Adam moves a weight by its rate while the gradient keeps its sign and size."""
    net = handgrad.mlp([1, 1])
    ones = np.ones((1000, 1), np.float32)
    options = {"standardize": False, "held_out": 0, "batch": 1, "epochs": 1}
    result = train(net, ones, 1000 * ones, precision="bf16", lr=1e-4, **options)
    assert result.params["w1"] - net.init(0)["w1"] == pytest.approx(0.1, rel=1e-2)


def test_a_step_that_overflows_leaves_the_state_untouched():
    optimizer, params = optax.adam(0.1), {"w": jnp.ones(3)}
    state, _ = update.apply_if_finite(optimizer, update.State(params, optimizer.init(params)), 1.0, params)
    for loss, grad in [(1.0, [1, np.inf, 1]), (1.0, [np.inf, -np.inf, 1]), (1.0, [1, 1, np.nan]), (np.inf, [1, 1, 1])]:
        after, shown = update.apply_if_finite(optimizer, state, loss, {"w": jnp.array(grad, float)})
        assert np.isnan(shown) and jax.tree.all(jax.tree.map(np.array_equal, state, after))


def test_in_fp16_a_step_that_overflows_is_skipped_and_counted(train):
    x, y = (net := build("13", 32)).sample(64)
    options = {"standardize": False, "held_out": 0, "batch": 8, "epochs": 2, "precision": "fp16"}
    x[7, [0, -1]] = 60_000  # this network adds them before its matmul, so no loss scale helps
    result = train(net, x, y, **options)
    assert [epoch["skipped_steps"] for epoch in result.history] == [1, 1] and result.history[-1]["training_loss"] < 10
    with pytest.raises(handgrad.DivergedError, match="every step of the epoch overflowed fp16"):
        train(net, np.full_like(x, 60_000), y, **options)


def test_a_feature_of_70_000_is_named_in_fp16_unless_it_is_standardised(train):
    x, y = handgrad.mlp([4, 2]).sample(64)
    x[:, 2] += 70_000
    with pytest.raises(handgrad.HandgradError, match=r"'column 3' reaches [67]\d,\d\d\d.*fp16 goes up to only 65,504"):
        train("4-2", x, y, precision="fp16", standardize=False)
    assert np.isfinite(train("4-2", x, y, precision="fp16", epochs=1).loss)


@pytest.mark.parametrize(("optimizer", "sign"), [("sgd", "is not finite"), ("adam", "has grown from")])
def test_divergence_stops_the_run_and_leaves_the_folder_free(optimizer, sign, tmp_path):
    with pytest.raises(handgrad.DivergedError, match=f"diverged at step .* of epoch 1: .*{sign}.*smaller --lr"):
        handgrad.train("8-8-1", out=tmp_path, optimizer=optimizer, lr=1000, samples=320)
    assert [file.name for file in tmp_path.glob("[!.]*")] == []


def test_a_last_gradient_that_is_not_finite_leaves_the_last_checkpoint_whole(tmp_path, monkeypatch):
    """The loss of that step is finite, and the scores of its epoch come only later."""
    monkeypatch.setattr(feeding, "_CALL_BYTES", 1)
    x, y = np.float32([[0], [1e18]]), np.float32([[0], [0]])
    options = {"standardize": False, "held_out": 0, "batch": 1, "epochs": 9, "optimizer": "sgd", "save_every": 0}
    with pytest.raises(handgrad.DivergedError, match="a weight is not finite"):
        handgrad.train("1-1", x, y, out=tmp_path, lr=1e4, **options)
    assert np.isfinite(load_file(tmp_path / "weights.safetensors")["w1"]).all()


def test_ten_skipped_steps_in_a_row_are_divergence():
    history, nine = History(), np.array([1.0, *[np.nan] * 9])
    history.add_steps(np.tile(nine, 2), 4, 100, may_skip=True)
    with pytest.raises(handgrad.DivergedError, match="step 21 of epoch 1: 10 steps in a row"):
        history.add_steps(nine[1:], 4, 100, may_skip=True)


def test_the_gaps_of_an_array_are_counted_and_become_the_training_mean(train, capsys):
    x, y = handgrad.mlp([3, 1]).sample(50)
    x[[3, 4, 5], 1] = np.nan
    result = train("3-1", x, y, epochs=1, standardize=False)
    assert "missing in 3 rows" in capsys.readouterr().err
    mean = np.nanmean(x[Split(50, 10, 0).training_rows(np.arange(40)), 1])
    gap, filled = handgrad.predict(result.folder, np.array([[1, np.nan, 1], [1, mean, 1]]))["target"]
    assert gap == pytest.approx(filled)
    x = x.astype(np.float64)
    x[30, 2] = 1e39
    for use in (lambda: train("3-1", x, y), lambda: handgrad.predict(result.folder, x)):
        with pytest.raises(handgrad.HandgradError, match="the array, row 31, column 3"):
            use()


@pytest.mark.parametrize(
    ("net", "options", "cause"),
    [
        ("5-8-3", {}, "takes 5 inputs, but the data has 32 features; use 32-8-3"),
        ("32-8-8-4", {}, r"gives 4 outputs, but the data has 3 classes \('0', '1', '2'\); use 32-8-8-3"),
        (7, {"n": 64}, "takes 64 inputs, but the data has 32 features; leave out --n"),
        (8, {"m": 5}, r"n = 32, m = 5\): m must divide n"),
        (7, {"loss": "cross-entropy"}, "variant 7 has the squared loss"),
        (handgrad.network(7, n=32), {"n": 16}, "n = 16 contradicts"),
        (7, {"dropout": 0.5}, "--dropout has no effect on variant 7"),
        ("32-3", {"dropout": 0.5}, "dropout has no effect on mlp 32-3, which has no hidden layer"),
        ("mlp", {"dropout": 0.5, "size": {"dropout": 0.2}}, "dropout is given twice"),
        ("mlp", {"m": 4}, "--m has no effect on mlp"),
        ("32-8-3", {"hidden": 16}, "--hidden has no effect on 32-8-3"),
        (7, {"hidden": 16}, "--hidden has no effect on variant 7"),
        ("mlp", {"hidden": "16,x"}, "hidden.* must be a whole number, not 'x'"),
        ("mlp", {"hidden": [16, 0]}, "hidden.* must be at least 1"),
        ("mlp", {"epoch": 3}, "did you mean 'epochs'"),
        ("mlp", {"lr": 0}, "lr must be above 0, not 0"),
        ("mlp", {"lr": float("nan")}, "lr must be a number, not nan"),
        ("mlp", {"held_out": 20}, "held_out must be below 1, not 20"),
        ("mlp", {"optimizer": "adamm"}, "did you mean 'adam"),
        ("mlp", {"precision": "fp64"}, "weights in fp32"),
        ("mlp", {"samples": 10}, "does not go with --data"),
        ("mlp", {"test": [[1.0]]}, "test must be a path, a pandas DataFrame"),
        ("mlp", {"backend": "numpy", "devices": 2}, "numpy runs on only one device"),
        ("mlp", {"devices": 999}, "needs 999 in a process"),
        ("mlp", {"rank": 0}, "go together"),
        ("mlp", {"coordinator": "nowhere", "processes": 2, "rank": 0}, "must be HOST:PORT"),
    ],
)
def test_a_wrong_call_is_named(net, options, cause, train):
    with pytest.raises(handgrad.HandgradError, match=cause):
        train(net, np.random.default_rng(0).random((30, 32)), np.arange(30) % 3, **options)
