"""When a run stops, which weights it keeps, its learning rate, and what its summary says."""

import itertools
import json
import shutil

import numpy as np
import optax
import pytest
from safetensors.numpy import load_file
from sklearn import dummy, metrics

import handgrad
from handgrad.training.folder import RunFolder
from handgrad.training.history import History, Plateau
from handgrad.training.schedule import Split
from handgrad.training.scores import Scores
from handgrad.training.summary import summary_of
from support import cli_in_process
from training_runs import PLANS, train_with

pytestmark = pytest.mark.usefixtures("unoptimized_xla")
X = np.random.default_rng(0).normal(size=(90, 6)).astype(np.float32)
Y = 50 + 3 * X[:, 0] + 3 * np.random.default_rng(1).normal(size=90).astype(np.float32)  # so noisy that it overfits
LABELS = np.digitize(Y, [47, 53])
EARLY = {"samples": None, "epochs": None, "patience": 6, "optimizer": "adam", "lr": 0.01}
VALIDATION, TRAINING = Split(60, 12, 0).validation_rows(np.arange(12)), Split(60, 12, 0).training_rows(np.arange(48))
EXHAUSTIVE = pytest.mark.exhaustive


@pytest.fixture(scope="module")
def train(tmp_path_factory):
    def run(net="6-9-1", y=Y, plan=None, **options):
        options = {"out": tmp_path_factory.mktemp("run"), "held_out": 0.2, **EARLY, **options}
        return train_with(net, plan, data=X[:60], labels=y[:60], **options)

    return run


def losses_of(result):
    return [epoch["loss"] for epoch in result.history]


def assert_same_bits(params, others):
    assert params.keys() == others.keys() and all((params[name] == others[name]).all() for name in params)


def test_a_plateau_halves_the_rate_and_then_ends_the_run():
    history, seen = History(plateau=Plateau(6)), []
    for loss in [4, 2, 3, 3, 1, 1.5, 0.99999, 1.5, 1.5, 1.5, 1.5]:
        history.add_steps(np.ones(1), 1, 1, may_skip=False)
        history.end_epoch(Scores(loss, None, 1.0, None))
        seen.append((history.plateau.rate_factor, history.has_stalled))
    assert [1 / factor for factor, _ in seen] == [1, 1, 1, 2, 2, 2, 4, 4, 8, 8, 16]
    assert [stalled for _, stalled in seen] == [False] * 10 + [True] and history.kept_epoch == 7


def test_the_best_weights_are_kept_and_scored_beside_the_mean(train):
    losses = losses_of(stopped := train())
    assert (stopped.stopped_by, stopped.epochs, stopped.loss) == ("patience", len(losses), min(losses))
    assert stopped.kept_epoch == 1 + np.argmin(losses) < stopped.epochs
    assert_same_bits(load_file(f"{stopped.folder}/weights.safetensors"), stopped.params)
    true, predicted = Y[VALIDATION], handgrad.predict(stopped.folder, X[VALIDATION])["target"]
    mean = dummy.DummyRegressor().fit(X[TRAINING], Y[TRAINING]).predict(X[VALIDATION])
    expected = *(metrics.root_mean_squared_error(true, p) for p in (predicted, mean)), metrics.r2_score(true, predicted)
    assert (stopped.rmse, stopped.baseline_rmse, stopped.r2) == pytest.approx(expected, rel=1e-4)
    assert f"R² is {stopped.r2:.3f}" in summary_of(stopped) and f"epoch {stopped.kept_epoch}," in summary_of(stopped)


@pytest.mark.parametrize(
    ("plan", "options"),
    [
        (None, {}),
        pytest.param("all", {}, marks=EXHAUSTIVE),
        pytest.param("resident micro-batches", {}, marks=EXHAUSTIVE),
        pytest.param(None, {"backend": "numpy"}, marks=EXHAUSTIVE),
        pytest.param("all", {"backend": "triton", "precision": "bf16"}, marks=pytest.mark.gpu),
        pytest.param(None, {"backend": "wmma", "stream": True}, marks=pytest.mark.gpu),
    ],
)
def test_a_run_resumes_to_the_same_bits_from_beyond_its_best_epoch(plan, options, train, tmp_path, monkeypatch):
    """The copy is what `kill -9` would leave, within an epoch, after the rate has been halved."""
    save, left = RunFolder.save, tmp_path / "left"

    def save_once(folder, params, moments, history, best):
        if history.plateau.epochs == 3 and history.current.steps and not left.exists():
            save(folder, params, moments, history, best)
            shutil.copytree(folder.path, left)

    options = {"plan": PLANS.get(plan), "test": X[60:], "test_labels": Y[60:], "lr": 0.05, **options}
    with monkeypatch.context() as patch:
        patch.setattr(RunFolder, "save", save_once)
        whole = train(save_every=0, **options)
    resumed = train(out=left, resume=True, save_every=100, **options)
    assert (losses_of(resumed), resumed.rmse) == (losses_of(whole), whole.rmse)
    assert_same_bits(resumed.params, whole.params)
    predicted = handgrad.predict(left, X[60:])["target"]
    assert whole.rmse == pytest.approx(metrics.root_mean_squared_error(Y[60:], predicted), rel=1e-2)


def test_a_capped_run_goes_on_as_if_unbroken_and_a_stopped_one_only_with_epochs(train, tmp_path):
    stopped, capped = train(), train(out=tmp_path, max_epochs=2)
    assert capped.stopped_by == "max_epochs" and "larger --max-epochs" in summary_of(capped)
    for _ in range(2):
        assert losses_of(train(out=tmp_path, resume=True, max_epochs=500)) == losses_of(stopped)
    longer = train(out=tmp_path, resume=True, epochs=stopped.epochs + 2, patience=None)
    assert (longer.epochs, longer.loss) == (stopped.epochs + 2, min(losses_of(longer)))


def test_a_test_set_is_scored_with_the_kept_weights_and_chooses_nothing(train):
    result, alone = train("6-9-3", LABELS, test=X[60:], test_labels=LABELS[60:]), train("6-9-3", LABELS)
    assert losses_of(result) == losses_of(alone) and (result.scored_on, result.scored_rows) == ("test", 30)
    predicted, commonest = handgrad.predict(result.folder, X)["prediction"], np.bincount(LABELS[TRAINING]).argmax()
    for scored, rows in ((result, np.arange(60, 90)), (alone, VALIDATION)):
        assert scored.confusion == metrics.confusion_matrix(LABELS[rows], predicted[rows].astype(int)).tolist()
        assert (scored.baseline_class, scored.baseline_accuracy) == (str(commonest), (LABELS[rows] == commonest).mean())
    assert ["1", *map(str, result.confusion[1])] in [line.split() for line in summary_of(result).splitlines()]


def test_a_validation_set_chooses_the_epoch_and_all_other_rows_train(tmp_path):
    np.savez(tmp_path / "rows.npz", x_train=X[:60], y_train=Y[:60], x_val=X[60:], y_val=Y[60:])
    result = train_with("6-9-1", data=tmp_path / "rows.npz", out=tmp_path / "run", **EARLY)
    assert (result.training_rows, result.scored_rows, result.loss) == (60, 30, min(losses_of(result)))
    predicted = handgrad.predict(result.folder, X[60:]).iloc[:, 0]
    assert result.r2 == pytest.approx(metrics.r2_score(Y[60:], predicted), rel=1e-4)
    assert RunFolder(tmp_path / "run").description()[0].weight_decay == 1 / 60


def test_with_no_validation_rows_the_training_loss_ends_the_run(tmp_path):
    np.save(tmp_path / "rows.npy", np.c_[X, Y])
    flags = ["--data", "rows.npy", "--target", 7, "--held-out", 0, "--lr", 0.05, "--patience", 3, "--json"]
    result = json.loads(cli_in_process("train", "6-1", *flags, cwd=tmp_path).stdout)
    least = np.linalg.lstsq(np.c_[X, np.ones(90)], Y)[1][0] / 90
    assert (result["stopped_by"], result["scored_on"]) == ("patience", "training")
    assert (result["rmse"], result["baseline_rmse"]) == pytest.approx((least**0.5, Y.std()), rel=1e-2)


@pytest.mark.parametrize(
    ("plan", "backend"),
    [
        (None, "jax"),
        (None, "numpy"),
        *(pytest.param(plan, "jax", marks=EXHAUSTIVE) for plan in ("micro-batches", "blocks")),
    ],
)
def test_the_steps_are_taken_at_the_rates_of_the_schedule(plan, backend, tmp_path):
    """With x = 0 and the target 1, SGD multiplies the error of the bias by 1 − 2 × rate."""
    rows, folders = np.zeros((32, 1), np.float32), (tmp_path / str(k) for k in itertools.count())
    plain = {"data": rows, "samples": None, "held_out": 0, "standardize": False, "backend": backend, "lr": 0.05}

    def error_after(**options):
        result = train_with("1-1", PLANS.get(plan), labels=rows + 1, out=next(folders), **plain | options)
        return result, (result.params["b1"][0] - 1) / (handgrad.mlp([1, 1]).init()["b1"][0] - 1)

    rates = np.array(optax.warmup_cosine_decay_schedule(0, 0.05, 3, 10)(np.arange(10)))
    assert error_after(schedule="cosine", warmup=3, epochs=5)[1] == pytest.approx(np.prod(1 - 2 * rates), rel=1e-4)
    # At a rate of 1 the error only changes its sign, and at half of that it vanishes.
    result, error = error_after(epochs=None, patience=3, lr=1.0)
    assert abs(error) < 1e-6 and result.kept_epoch == 3


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"epochs": 3}, "--patience has no effect, because this run takes exactly --epochs 3"),
        ({"schedule": "cosine"}, "cosine needs --epochs"),
        ({"schedule": "plateau", "epochs": 3, "patience": None}, "plateau is for a run that stops by itself"),
        ({"warmup": 5}, "--warmup has no effect without --schedule cosine"),
        ({"schedule": "cosine", "epochs": 3, "patience": None, "warmup": 9}, "less than the 9 steps"),
    ],
)
def test_options_that_do_not_go_together_are_refused(options, cause, train):
    with pytest.raises(handgrad.HandgradError, match=cause):
        train(**options)
