"""The benchmark's training loops, scans and calls: each does the real work, and its check notices when it does not."""

import dataclasses
import json

import pytest

import handgrad
from handgrad.bench.check.bounds import draw_trial
from handgrad.bench.check.schedule import Runner, Subject
from handgrad.bench.config import cell_of
from handgrad.bench.suite import calls, loops, scan
from handgrad.bench.suite.entries import Contender
from handgrad.bench.suite.task import Task
from handgrad.bench.suite.training import against_curve, run_training
from handgrad.errors import HandgradError, WrongResultError
from handgrad.model import PRECISIONS
from support import cli
from training_runs import train_with

MLP = handgrad.mlp([12, 16, 3])


def cell(backend, net=MLP, precision="fp32"):
    return cell_of(net, 16, Runner(backend, "cpu", precision))


@pytest.mark.exhaustive
def test_train_is_checked_against_the_jax_loop_and_timed_in_turns():
    contenders = [Contender(Runner(name, "cpu", "fp32"), way="train") for name in ("jax", "jax-autodiff")]
    ours, theirs = run_training([Subject("mlp", "16x12", MLP, 16)], contenders, 600)
    for record in (ours, theirs):
        assert (record.status, record.way, len(record.step_ms), record.steps_per_call) == ("ok", "train", 10, 256)
        assert record.losses[2] < record.losses[0] / 2
    assert 0 < ours.max_error < ours.error_bound


@pytest.mark.gpu
def test_training_and_scans_on_a_gpu():
    done = cli("suite", "64-64-10", "--shapes", "32x64", "--ways", "train,scan", "--json")
    assert done.returncode == 0, done.stdout + done.stderr
    assert [(record["way"], record["backend"]) for record in json.loads(done.stdout)["results"]] == [
        *(("train", name) for name in ("triton", "jax", "torch-compile", "jax-autodiff")),
        *(("scan", name) for name in ("triton", "jax-autodiff")),
    ]


def test_the_two_baseline_loops_learn_alike(tmp_path):
    (task := Task(MLP, 16, 64, tmp_path / "task")).save()
    in_torch, in_jax = (loops.check(cell(name, MLP, "bf16"), task)["losses"] for name in ("torch", "jax-autodiff"))
    assert in_torch == pytest.approx(in_jax, rel=0.03) and in_jax[2] < 0.8 * in_jax[0]


def test_a_loop_that_does_not_learn_as_the_jax_loop_does_is_not_timed(tmp_path):
    class Uphill(Task):
        rate = -1e-3

    (task := Uphill(MLP, 16, 64, tmp_path / "task")).save()
    with pytest.raises(WrongResultError, match="does not learn"):
        loops.check(cell("jax-autodiff"), task)
    reference, slow = ({"status": "ok", "losses": losses} for losses in ([2, 1, 0.5], [2, 1.9, 1.8]))
    assert against_curve(slow, reference)["status"] == "failed"


def test_an_error_in_train_reaches_the_benchmark(tmp_path):
    (task := Task(MLP, 16, 8, tmp_path / "task")).save()
    with pytest.raises(HandgradError, match="fp64"):
        loops.check(cell("jax", precision="fp64"), task)


def test_on_epoch_gets_each_row_of_the_history_once_also_after_a_resume(tmp_path):
    rows = []
    train_with(MLP, out=tmp_path, on_epoch=rows.append)
    assert train_with(MLP, out=tmp_path, resume=True, epochs=3, on_epoch=rows.append).history == rows
    with pytest.raises(HandgradError, match="on_epoch must be a function"):
        train_with(MLP, out=tmp_path, on_epoch=3)


@pytest.mark.parametrize(
    ("way", "backend", "precision"),
    [
        ("scan", "jax", "fp32"),
        ("scan", "jax-autodiff", "bf16"),
        ("call", "numpy", "fp32"),
        ("call-fp32", "jax", "bf16"),
    ],
)
@pytest.mark.exhaustive
def test_the_check_sees_the_gradients_of_what_is_timed(way, backend, precision):
    own = cell(backend, net := handgrad.network(2, 16), precision)  # it has dropout
    trial = draw_trial(net, 16, PRECISIONS[precision], (backend != "jax-autodiff",))
    module, arguments = (scan, (own,)) if way == "scan" else (calls, (own, way))
    fields = module.check(*arguments, trial)
    assert 0 < fields["max_error"] <= fields["error_bound"]
    assert len(module.prepare(*arguments, trial.case)[1](2)["step_ms"]) == 2
    with pytest.raises(WrongResultError):
        module.check(*arguments, dataclasses.replace(trial, case=dataclasses.replace(trial.case, x=-trial.case.x)))
