"""A run's folder: saving, resuming and predicting, and runs on several devices."""

import csv
import io
import itertools
import json
import os
import random
import resource
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import handgrad
from handgrad.system import folders
from handgrad.vram import feeding
from project import TESTS
from support import cli, cli_in_process

SAMPLE = TESTS / "samples" / "format-1" / "run"
PLANTS = SAMPLE.with_name("plants.csv")
SMALL = {"n": 16, "samples": 130, "batch": 16, "epochs": 2, "quiet": True}
SMALL_FLAGS = ["train", "2", "--n", "16", "--samples", "130", "--batch", "16"]


class KilledError(BaseException):
    pass


def assert_same_weights(folder, other):
    assert (folder / "weights.safetensors").read_bytes() == (other / "weights.safetensors").read_bytes()


def visible(folder):
    return {file.name: file.read_bytes() for file in folder.glob("[!.]*") if file.is_file()}


def started(*arguments, **options):
    command = [sys.executable, "-m", "handgrad", *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options)


def wait_for(path, process):
    while not path.exists():
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.005)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return handgrad.train(2, out=tmp_path_factory.mktemp("unbroken"), **SMALL)


@pytest.mark.parametrize("renames", [3, 8, *(pytest.param(k, marks=pytest.mark.exhaustive) for k in (1, 4, 5, 12))])
def test_a_run_stopped_between_any_two_files_resumes_to_the_same_bits(renames, unbroken, tmp_path, monkeypatch):
    """With variant 2, whose masks must go on as they would have."""
    counter, flush = itertools.count(1), folders._flush

    def flush_or_die(path, mode):
        if path.is_dir() and next(counter) == renames:
            shutil.copytree(tmp_path / "run", tmp_path / "as it was left")
            raise KilledError
        flush(path, mode)

    with monkeypatch.context() as patch, pytest.raises(KilledError):
        patch.setattr(feeding, "_CALL_BYTES", 2**13)
        patch.setattr(folders, "_flush", flush_or_die)
        handgrad.train(2, out=tmp_path / "run", save_every=0, **SMALL)
    resumed = handgrad.train(2, out=tmp_path / "as it was left", resume=True)
    assert_same_weights(Path(resumed.folder), Path(unbroken.folder))
    assert visible(Path(resumed.folder)).keys() == visible(Path(unbroken.folder)).keys()
    for ours, theirs in zip(resumed.history, unbroken.history, strict=True):
        assert (ours["loss"], ours["training_loss"]) == (theirs["loss"], theirs["training_loss"])


@pytest.mark.parametrize(
    "way",
    [
        pytest.param("--backend cpp --patience 300 --max-epochs 300", marks=pytest.mark.exhaustive),
        pytest.param("--backend jax --device gpu --stream --patience 300 --max-epochs 300", marks=pytest.mark.gpu),
        pytest.param("--backend triton --precision bf16 --epochs 300", marks=pytest.mark.gpu),
    ],
)
def test_kill_9_and_ctrl_c_lose_nothing(way, tmp_path):
    command = [*SMALL_FLAGS, *way.split(), "--out"]
    whole, broken, chance = started(*command, tmp_path / "whole"), tmp_path / "broken", random.Random(0)
    for sign in (signal.SIGKILL, signal.SIGKILL, signal.SIGINT):
        (broken / "curve.csv").unlink(missing_ok=True)
        process = started(*command, broken, "--save-every", 0, *["--resume"] * broken.exists())
        wait_for(broken / "curve.csv", process)
        time.sleep(chance.uniform(0, 0.1))
        process.send_signal(sign)
        assert "Traceback" not in process.communicate()[1] and process.returncode in (-9, 130)
    assert "Resuming after" in cli(*command, broken, "--resume", "--save-every", 100).stderr and whole.wait() == 0
    assert_same_weights(broken, tmp_path / "whole")
    assert len(list(broken.glob("optimizer*"))) == 1 and not list(broken.glob(".*safetensors*"))


def test_more_epochs_can_be_added_to_a_finished_run(unbroken, tmp_path):
    handgrad.train(2, out=tmp_path, **SMALL | {"epochs": 1})
    assert handgrad.train(2, out=tmp_path, resume=True, epochs=2).loss == unbroken.loss
    assert handgrad.train(2, out=tmp_path, resume=True).loss == unbroken.loss
    assert_same_weights(tmp_path, Path(unbroken.folder))
    table = list(csv.DictReader(io.StringIO((tmp_path / "curve.csv").read_text())))
    assert [float(row["loss"]) for row in table] == [epoch["loss"] for epoch in unbroken.history]
    assert (tmp_path / "curve.png").read_bytes().startswith(b"\x89PNG")
    assert len({file.stat().st_mode for file in tmp_path.glob("[!.]*")}) == 1


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({}, "already has weights.safetensors; continue it with --resume"),
        ({"resume": True, "batch": 8}, "has --batch 16, not 8"),
        ({"resume": True, "seed": 1}, "has --seed 0, not 1"),
        ({"resume": True, "epochs": 1}, "already past --epochs 1"),
        ({"resume": True, "overwrite": True}, "give only one"),
        ({"overwrite": True, "target": "y"}, "--target needs --data"),
    ],
)
def test_another_run_is_left_as_it_is(options, cause, unbroken):
    before = visible(Path(unbroken.folder))
    with pytest.raises(handgrad.HandgradError, match=cause):
        handgrad.train(2, out=unbroken.folder, **SMALL | options)
    assert visible(Path(unbroken.folder)) == before


def test_overwrite_moves_the_run_aside_and_two_runs_cannot_share_a_folder(unbroken, tmp_path):
    folder = shutil.copytree(unbroken.folder, tmp_path / "run")
    with folders.alone_in(folder, "run"), pytest.raises(handgrad.HandgradError, match="another run is writing"):
        handgrad.train(2, out=folder, resume=True)
    handgrad.train("4-2", out=folder, overwrite=True, samples=40, epochs=1)
    assert visible(folder / "earlier-1") == visible(Path(unbroken.folder))


def test_a_disk_that_fills_leaves_the_last_checkpoint_whole(unbroken, tmp_path):
    folder, limits = shutil.copytree(unbroken.folder, tmp_path / "run"), resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(OSError, match=r"cannot save the run in .*too large.*will use its last checkpoint"):
        try:
            resource.setrlimit(resource.RLIMIT_FSIZE, (1500, limits[1]))
            handgrad.train(2, out=folder, resume=True, epochs=3, quiet=True)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert_same_weights(folder, Path(unbroken.folder))
    assert len(handgrad.train(2, out=folder, resume=True, epochs=3).history) == 3


def test_a_run_of_format_1_predicts_and_resumes(tmp_path):
    expected = list(csv.DictReader(io.StringIO(SAMPLE.with_name("predictions.csv").read_text())))
    table = handgrad.predict(SAMPLE, PLANTS)
    assert list(table["prediction"]) == [row["prediction"] for row in expected]
    np.testing.assert_allclose(table["probability"], [float(row["probability"]) for row in expected], rtol=1e-5)
    result = handgrad.train("mlp", PLANTS, out=shutil.copytree(SAMPLE, tmp_path / "run"), resume=True, epochs=4)
    assert [epoch["loss"] for epoch in result.history] == pytest.approx(
        [1.290807, 0.945693, 0.6943, 0.525599], rel=1e-4
    )


def test_resuming_on_changed_data_is_refused(tmp_path):
    (tmp_path / "plants.csv").write_text(PLANTS.read_text().replace("1", "2", 1))
    with pytest.raises(handgrad.HandgradError, match="not what the saved run learnt from"):
        handgrad.train("mlp", tmp_path / "plants.csv", out=shutil.copytree(SAMPLE, tmp_path / "run"), resume=True)


def test_prediction_takes_the_scaling_the_columns_and_the_classes_from_the_run(tmp_path):
    """Two rows of one class, in another order of columns and with no target, would scale otherwise by themselves."""
    names, *rows = csv.reader(io.StringIO(PLANTS.read_text()))
    lines = [";".join(row[-2::-1]).replace(".", ",") for row in ([name.upper() for name in names], rows[0], rows[3])]
    (tmp_path / "new.csv").write_text("\r\n".join(lines), "utf-8-sig")
    done = cli_in_process("predict", SAMPLE, tmp_path / "new.csv")
    got, (header, *expected) = done.stdout.split(), SAMPLE.with_name("predictions.csv").read_text().split()
    assert [line[:-3][:12] for line in got] == [line[:-3][:12] for line in (header, expected[0], expected[3])]


def test_prediction_names_the_reading_options_that_it_takes_from_the_run(tmp_path, capsys):
    run = shutil.copytree(SAMPLE, tmp_path / "run")
    edit_description(encoding="cp1251", header=True, decimal=",")(run)
    assert handgrad.predict(run, PLANTS, decimal=".").equals(handgrad.predict(SAMPLE, PLANTS, quiet=True))
    assert "as the training data was read: --header --encoding 'cp1251'. " in capsys.readouterr().err


def test_the_commands_print_json_and_keep_names_as_text(tmp_path):
    lines = [f"{k % 3 + k / 100},{['=1+1', '-1', 'кот'][k % 3]}" for k in range(30)]
    (tmp_path / "data.csv").write_text("\n".join(["size,kind", *lines]), "utf-8")
    command = ["train", "1-32-3", "--data", "data.csv", "--epochs", "100", "--lr", "0.03", "--json"]
    done = cli_in_process(*command, cwd=tmp_path)
    result = json.loads(done.stdout)
    assert (result["rows"], result["features"], result["accuracy"]) == (30, 1, 1) and result["loss"] < 0.1
    assert "samples/s" in done.stderr and "data wait" in done.stderr and "RAM" in done.stderr
    assert cli_in_process("predict", "run", "data.csv", "--out", "kinds.csv", cwd=tmp_path).returncode == 0
    written = (tmp_path / "kinds.csv").read_text("utf-8")
    assert [row[0] for row in csv.reader(io.StringIO(written))][:4] == ["\ufeffprediction", "'=1+1", "-1", "кот"]
    rows = json.loads(cli_in_process("predict", "run", "data.csv", "--json", cwd=tmp_path).stdout)["predictions"]
    assert [row["prediction"] for row in rows] == ["=1+1", "-1", "кот"] * 10
    assert cli_in_process("predict", "run", "data.csv", "--out", "data.csv", cwd=tmp_path).returncode == 2


def edit_description(**changes):
    return lambda run: (run / "run.json").write_text(json.dumps(json.loads((run / "run.json").read_text()) | changes))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda run: (run / "run.json").unlink(), "cannot read .*run.json.*name the --out folder"),
        (edit_description(format_version=2), "its format version is 2"),
        (edit_description(n="many"), "n must be a whole number, not 'many'"),
        (edit_description(schema={}), "schema is malformed"),
        (edit_description(network="5-8-3"), r"lacks w1 as F32 \[5, 8\]"),
        (lambda run: os.truncate(run / "weights.safetensors", 999), "cannot read .*weights.safetensors"),
        (lambda run: save_file({"x": np.ones(1)}, run / "preprocessing.safetensors"), "lacks x_fill"),
    ],
)
def test_a_damaged_run_is_named(damage, cause, tmp_path):
    damage(run := shutil.copytree(SAMPLE, tmp_path / "run"))
    with pytest.raises(handgrad.HandgradError, match=cause):
        handgrad.predict(run, PLANTS)


def assert_matches_one_device(folder, output, unbroken):
    for name, values in load_file(folder / "weights.safetensors").items():
        np.testing.assert_allclose(values, unbroken.params[name], atol=1e-6)
    assert json.loads(output)["loss"] == pytest.approx(unbroken.loss, rel=1e-5)


@pytest.mark.parametrize(
    "way",
    [
        "--devices 4 --batch 16",
        *(
            pytest.param(way, marks=pytest.mark.exhaustive)
            for way in ("--devices 16 --no-stream", "--devices 2 --backend cpp", "--devices 2 --backend jax-autodiff")
        ),
    ],
)
@pytest.mark.exhaustive
def test_several_devices_match_one(way, unbroken, tmp_path):
    """The last batch has 8 rows, which 16 devices cannot share, and the 26 scored rows need padding."""
    done = cli(*SMALL_FLAGS, "--epochs", 2, "--device", "cpu", *way.split(), "--out", tmp_path, "--json")
    assert_matches_one_device(tmp_path, done.stdout, unbroken)


def two_processes(*flags, second=()):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        meeting = ["--coordinator", f"127.0.0.1:{probe.getsockname()[1]}", "--processes", 2, "--device", "cpu"]
    both = [started(*SMALL_FLAGS, *meeting, *flags, "--rank", rank, *(second if rank else ())) for rank in (0, 1)]
    try:
        return [(*process.communicate(timeout=300), process.returncode) for process in both]
    finally:
        for process in both:
            process.kill()


@pytest.mark.exhaustive
def test_two_processes_match_one_device_and_resume(unbroken, tmp_path):
    flags = ["--devices", 16, "--out", tmp_path, "--json"]
    assert [status for *_, status in two_processes(*flags, "--max-epochs", 1)] == [0, 0]
    for output, _, status in two_processes(*flags, "--resume", "--max-epochs", 2):
        assert status == 0
        assert_matches_one_device(tmp_path, output, unbroken)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("second", "cause"), [(("--seed", 1), "rank 1 has other options"), (("--lr", -1), "rank 1 has stopped")]
)
def test_processes_that_disagree_both_stop(second, cause, tmp_path):
    (_, errors, status), (*_, other_status) = two_processes("--out", tmp_path, second=second)
    assert cause in errors and status == other_status == 2
