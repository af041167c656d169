"""A sweep with `task: train`: its file, its runs, and the tuning that its summary and its figures share."""

import dataclasses
import json
import math

import numpy as np
import pytest

import handgrad
from handgrad import HandgradError
from handgrad.bench.sweep.config import read_grid
from handgrad.bench.sweep.results import read_runs
from handgrad.bench.sweep.training import tuning
from handgrad.bench.sweep.training.grid import train_arguments
from handgrad.bench.sweep.training.record import Epoch, RunCell, RunRecord
from handgrad.report.run_summary import edge_notes, findings
from handgrad.system.storage import as_lines
from handgrad.system.workers import Worker
from project import ROOT
from support import cli_in_process


@pytest.fixture
def runs_of(tmp_path):
    def read(text, *overrides):
        (tmp_path / "sweep.yaml").write_text(f"task: train\n{text}")
        return [cell.options for cell in read_grid(tmp_path / "sweep.yaml", overrides).cells(False, 1)[0]]

    return read


@pytest.mark.parametrize(
    ("key", "text", "values"),
    [
        ("lr", "{from: 1e-4, to: 1e-2, count: 5}", [1e-4, 3.162e-4, 1e-3, 3.162e-3, 1e-2]),
        ("lr", "[{from: 1e-3, to: 0.1, times: 10}, 1]", [1e-3, 1e-2, 0.1, 1.0]),
        ("seed", "{from: 0, to: 2}", [0, 1, 2]),
        ("batch", "{from: 8, to: 32}", [8, 16, 32]),
        ("hidden", "[8, 16-8, [4, 2], '6,3']", [8, "16-8", "4-2", "6-3"]),
        ("optimizer", "[Adam, sgd]", ["adam", "sgd"]),
        ("standardize", "[yes, false]", [True, False]),
        ("ignore", "[[id, name], id]", ["id,name", "id"]),
        ("weight_decay", "[0, 1e-2]", [0, 0.01]),
    ],
)
def test_axes(runs_of, key, text, values):
    assert [run[key] for run in runs_of(f"network: mlp\n{key}: {text}")] == values


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("lr: 0", "line 3: lr must be above 0"),
        ("lr: {from: 1, to: 0.1}", "must rise"),
        ("lr: {from: 1, to: 2, times: 2, count: 3}", "not both"),
        ("seed: {from: 1, to: 4, times: 2}", "takes no `times`"),
        ("optimiser: adam", "did you mean 'optimizer'"),
        ("optimizer: adamm", "did you mean 'adam'"),
        ("m: 4", "m has no effect on mlp"),
        ("backend: cpp\nprecision: bf16", "no run: cpp does not run in bf16"),
        ("lr: [1, 2]\nexclude: {lr: 3}", "line 4: this exclusion matches nothing"),
    ],
)
def test_mistakes_in_the_file(runs_of, text, cause):
    with pytest.raises(HandgradError, match=cause):
        runs_of(f"network: mlp\n{text}")


def test_each_network_gets_only_its_own_sizes(runs_of, tmp_path):
    own = ROOT / "research/handgrad/bench/suite/networks/swiglu_block.py"
    runs = runs_of(f"network: [mlp, 6, 8-4-2, {own}]\nhidden: 8\nm: 2\nlr: [1, 2]\nexclude: {{lr: 2}}\ndata: a.csv")
    given = [train_arguments(run) for run in runs]
    sizes = [(each.get("hidden"), each.get("m"), each["size"]) for each in given]
    assert sizes == [("8", None, None), (None, 2, None), (None, None, None), (None, None, {"hidden": 8})]
    assert (runs[0]["data"], given[0]["data"]) == ("a.csv", str(tmp_path / "a.csv"))


def test_the_experiments_file_is_valid():
    assert len(read_grid(ROOT / "experiments/training/batches.yaml").cells(False, 1)[0]) == 5 * 7 * 3


def test_runs_are_recorded_resumed_and_kept_to_one_data_set(tmp_path, monkeypatch):
    """The runs are in this process, which has JAX loaded already."""
    monkeypatch.setattr(Worker, "call", lambda _, function, *args, timeout: function(*args))
    monkeypatch.setattr("jax.clear_caches", lambda: None)
    monkeypatch.setattr("handgrad.training.curve.curve_picture", lambda *_: b"")
    x = np.random.default_rng(0).standard_normal((40, 2))
    np.savetxt(table := tmp_path / "t.csv", np.c_[x, x.sum(1)], delimiter=",", header="a,b,y", comments="")
    (file := tmp_path / "s.yaml").write_text(
        "{task: train, network: 2-1, data: t.csv, target: y, optimizer: sgd, epochs: 3, batch: 8, lr: [0.1, 1e9]}"
    )
    out = tmp_path / "out"
    done = cli_in_process("sweep", file, "--out", out)
    frame = handgrad.load_results(out)
    assert done.returncode == 0 and list(frame.status) == ["ok", "diverged"] and list(frame.lr) == [0.1, 1e9]
    assert str(out / frame.folder[0]) in done.stdout and frame.rmse[0] < 0.5 and frame.seconds[0] > 0
    assert len(handgrad.predict(out / frame.folder[0], table)) == 40

    first, diverged = read_runs(out)
    assert (diverged.fingerprint, diverged.chosen) == (first.fingerprint, first.chosen)
    (out / "results.jsonl").write_text(as_lines([first])[:50])  # as if it was killed before its record was whole
    assert cli_in_process("sweep", file, "lr=0.1", "--out", out).returncode == 0
    assert read_runs(out)[0].history == first.history  # its seconds too, so it has not trained again

    assert "already holds 1" in cli_in_process("sweep", file, "lr=0.1", "--out", out).stderr

    done = cli_in_process("sweep", file, "lr=0.1", "batch=64,128", "--out", tmp_path / "large")
    rows = set(handgrad.load_results(tmp_path / "large").batch)
    assert len(rows) == 1 and max(rows) < 40 and f"each larger batch ran as {max(rows)}" in done.stdout

    table.write_text(table.read_text() + "1,1,2\n")
    for change in ("lr=0.1", "lr=0.05", "categorical=b"):  # the first is done, and the others are new
        done = cli_in_process("sweep", file, change, "--out", out)
        assert done.returncode == 2 and "t.csv has changed" in done.stderr and len(read_runs(out)) == 1
    for arguments, cause in {
        ("sweep", file, "data=none.csv"): "there is no",
        ("sweep", file, "task=time"): "add the line `task: train`",
        ("explain", out): "holds training runs",
    }.items():
        done = cli_in_process(*arguments)
        assert done.returncode == 2 and cause in done.stderr


def run(batch, lr, seed, accuracies, tested=0.5):
    """`accuracies` are on the validation rows, after each epoch. With none, it has diverged."""
    cell = RunCell({"network": "mlp", "data": "a.csv", "batch": batch, "lr": lr, "seed": seed})
    history = [Epoch(1, 1, accuracy, None, 1 if k else 30) for k, accuracy in enumerate(accuracies)]
    fields = {"loss": 1, "accuracy": tested, "scored_on": "test", "epochs_scored_on": "validation", "seconds": 32}
    fields |= {"status": "ok", "history": history, "kept_epoch": len(history), "steps_per_epoch": 64 // batch}
    return RunRecord.of(cell, fields if history else {"status": "diverged"})


RUNS = [
    *(run(8, 0.1, seed, [0.5, 0.6, 0.7], tested=0.99) for seed in range(3)),
    *(run(8, 1.0, seed, [0.7, 0.8, 0.9], tested=0.8 + seed / 100) for seed in range(3)),
    *(run(8, 10.0, seed, [] if seed else [1, 1, 1]) for seed in range(3)),
    *(run(32, lr, seed, [0.3, 0.4, last]) for lr, last in ((0.1, 0.5), (1.0, 0.6), (10.0, 0.8)) for seed in range(3)),
]


def test_tuning_goes_by_the_median_on_the_validation_rows():
    (study,) = tuning.studies([*RUNS, RunRecord.of(RUNS[0].cell, {"status": "oom"})])
    small, large = map(tuning.best_of, study.along("batch").values())
    assert (small.options["lr"], small.scores, large.options["lr"]) == (1, pytest.approx([0.8, 0.81, 0.82]), 10)
    (edge,) = edge_notes(study)
    assert edge.startswith("With batch 32, the best learning rate, 10, is the highest")
    assert tuning.usual_target(study, "batch") == 0.8
    assert [tuning.steps_to(0.8, each) for each in (RUNS[0], RUNS[3], RUNS[-1])] == [math.inf, 16, 6]
    assert tuning.seconds_to(0.8, RUNS[3]) == 2  # the first epoch's compilation is left out


def test_runs_on_other_data_are_not_compared():
    other = [dataclasses.replace(each, options=each.options | {"data": "b.csv"}) for each in RUNS]
    assert [study.axes for study in tuning.studies(RUNS + other)] == [["batch", "lr"]] * 2


def test_an_option_that_only_some_runs_name_is_an_axis():
    usual = [dataclasses.replace(each, chosen={"optimizer": "adam"}) for each in RUNS[:3]]
    added = {"hidden": 2}, {"optimizer": "sgd"}, {"optimizer": "adam"}
    named = [dataclasses.replace(each, options=each.options | more) for each in usual for more in added]
    named = [dataclasses.replace(each, chosen={}) if "optimizer" in each.options else each for each in named]
    (study,) = tuning.studies(usual + named)
    assert list(study.along("hidden")) == ["default", 2] and list(study.along("optimizer")) == ["adam", "sgd"]
    assert [len(each.runs) for each in study.repeats] == [3, 3, 3]


def test_plot_marks_a_point_where_some_seeds_diverged_and_a_target_that_none_reached(tmp_path):
    (tmp_path / "results.jsonl").write_text(as_lines(RUNS[:3] + RUNS[3:5] + [run(8, 1.0, 2, [])]))
    assert cli_in_process("plot", tmp_path, "--target-score", 0.99).returncode == 0
    assert "some seeds diverged" in (tmp_path / "plots/score-against-lr.svg").read_text()
    assert "has accuracy 90.00%" in (tmp_path / "plots/cost-against-lr.svg").read_text()


def test_plot_draws_each_axis_and_names_the_edge(tmp_path):
    (tmp_path / "results.jsonl").write_text(as_lines(each for each in RUNS if each.options["batch"] == 32))
    found = json.loads(cli_in_process("plot", tmp_path, "--json", "--target-score", 0.6).stdout)
    assert len(found["files"]) == 4 and "is the highest" in found["edges"][0]
    assert "edge of its range" in (tmp_path / "plots/score-against-lr.svg").read_text()
    assert "not reached" in (tmp_path / "plots/cost-against-lr.svg").read_text()
    assert cli_in_process("plot", tmp_path, "--target-score", 88).returncode == 2


def test_the_best_run_is_one_of_the_best_options(tmp_path):
    table, _, sentence, _ = findings(RUNS, tmp_path)
    assert table.rows[0][:2] == ["8", "1"] and "(batch 8, lr 1, seed" in sentence.text
    assert (table.header[-1], table.rows[0][-1]) == ("median validation accuracy", "90.00%")
