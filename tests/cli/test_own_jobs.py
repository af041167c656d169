"""A user's network in the commands, and the walk-through."""

import json
import re
import shlex
import shutil

import numpy as np
import pytest

import handgrad
from handgrad.bench.check import run, schedule
from handgrad.bench.sweep.config import read_grid
from handgrad.bench.sweep.results import read_results, runnable_results, timed_results
from handgrad.model.primitives import FUNCTIONS
from handgrad.report.assignment import job
from handgrad.report.paradoxes.controls import smallest
from handgrad.system.storage import read_records
from own_support import EXAMPLE, FILES, edited, own
from pages import Page, in_browser
from project import TESTS
from support import cli, cli_in_process
from training_runs import PLANS, assert_same_run, train_with

GUIDE = (EXAMPLE.parent.parent / "docs" / "own-network.md").read_text(encoding="utf-8")
SAMPLE = TESTS / "samples" / "format-1" / "own-run"
DOUBLED = ('"wa": x.T @ dza', '"wa": x.T @ dza * 2')
exhaustive = pytest.mark.exhaustive


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", GUIDE, re.DOTALL)


def run_line(line, folder):
    program, *arguments = shlex.split(line)
    assert program == "handgrad"
    return cli_in_process(*arguments, cwd=folder)


@exhaustive
def test_the_walk_through_finds_its_mistakes(tmp_path):
    assert blocks("python")[0] == EXAMPLE.read_text(encoding="utf-8")
    changes = [line[1:] for line in blocks("diff")[0].splitlines()]
    edited(tmp_path / "wrong.py", *zip(changes[::2], changes[1::2], strict=True))
    done = run_line(blocks("sh")[0], tmp_path)
    assert done.returncode == 1 and blocks("text")[0] in done.stdout


@exhaustive
@pytest.mark.parametrize("line", blocks("sh")[1].splitlines(), ids=lambda line: line.split()[1])
def test_the_walk_throughs_commands(line, tmp_path):
    shutil.copytree(EXAMPLE.parent, tmp_path / "examples")
    done = run_line(line, tmp_path)
    assert done.returncode == 0 and "gated" in done.stdout, done.stderr


@exhaustive
def test_the_walk_throughs_formula_is_timed_at_its_own_size(tmp_path):
    (tmp_path / "halves.py").write_text(blocks("python")[1], encoding="utf-8")
    done = run_line(blocks("sh")[2] + " --json", tmp_path)
    (record,) = json.loads(done.stdout)["results"]
    assert (record["status"], record["sizes"]) == ("ok", {"hidden": 256, "dropout": 0.1})


def test_the_reference_lists_every_function():
    public = {*FUNCTIONS, *(name for name in dir(handgrad.Ops) if name[0] != "_")}
    assert public <= set(re.findall(r"`(\w+)", GUIDE.partition("## Reference")[2]))


def test_a_run_outlives_its_file_and_refuses_a_changed_one(tmp_path):
    path, out = edited(tmp_path / "мои сети" / "сеть 1.py", name="softplus_classes"), tmp_path / "run"
    x = np.random.default_rng(0).standard_normal((200, 6))
    result = handgrad.train(path, x, x[:, :5].argmax(1), out=out, epochs=20, lr=0.02, quiet=True)
    assert result.accuracy > 0.8 and (result.network, result.features) == ("сеть 1.py", 6)
    path.unlink()
    assert (handgrad.predict(out, x, quiet=True)["prediction"].astype(int) == x[:, :5].argmax(1)).mean() > 0.8

    def resumed(*changes):
        moved = edited(tmp_path / "moved.py", *changes, name="softplus_classes")
        return handgrad.train(moved, x, x[:, :5].argmax(1), out=out, epochs=21, resume=True, quiet=True)

    with pytest.raises(handgrad.HandgradError, match="does not compute what the saved run's network did"):
        resumed(("* dloss", "* dloss * 2"))
    assert len(resumed(("Softplus into", "Into")).history) == 21


def test_a_stored_run_still_predicts_and_knows_its_network():
    assert json.loads((SAMPLE / "run.json").read_text(encoding="utf-8"))["network_digest"] == own("odd_names", 6).digest
    x = np.load(SAMPLE / "x.npy")
    np.testing.assert_allclose(handgrad.predict(SAMPLE, x, quiet=True), np.load(SAMPLE / "expected.npy"), atol=1e-5)


@pytest.mark.parametrize(
    "steps",
    [
        [["__class__", [], None]],
        [["exp", [0], None]],
        [["input", [], "x"], ["parameter", [], "none"], ["+", [0, 1], None]],
        [["input", [], "x"], ["matmul", [0, 0], None]],
        [["input", [], "x"]],
        [["number", [], "text"]],
        [],
        None,
    ],
)
def test_a_run_folder_runs_no_code(steps, tmp_path):
    folder = shutil.copytree(SAMPLE, tmp_path / "run")
    (trap := folder / "trap.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    fields = json.loads((folder / "run.json").read_text(encoding="utf-8"))
    fields |= {"network": str(trap), "formula": None if steps is None else fields["formula"] | {"steps": steps}}
    (folder / "run.json").write_text(json.dumps(fields))
    with pytest.raises(handgrad.HandgradError, match=r"the formula in|unknown network"):
        handgrad.predict(folder, np.load(SAMPLE / "x.npy"), quiet=True)
    assert not (tmp_path / "ran").exists()


@exhaustive
@pytest.mark.parametrize("name", ["softplus_classes", "tied_autoencoder", "odd_names"])
def test_training_in_blocks_takes_the_same_steps(name, tmp_path):
    net = own(name, 16)
    split = train_with(net, PLANS["all"], out=tmp_path / "split", lr=0.005)
    assert_same_run(net, split, train_with(net, out=tmp_path / "whole", lr=0.005), 1e-4)


@pytest.mark.parametrize("backend", ["torch", "jax-autodiff", "triton"])
@pytest.mark.parametrize("name", ["layer_norm", "leaky_layers"])
def test_memory_counts_at_least_the_state_and_the_batch(name, backend):
    found = handgrad.memory(FILES[name], batch=4096, backend=backend, precision="bf16")
    assert 12 * found.parameters + 2 * 4096 * 1024 <= found.tensor_bytes < 2**29


def test_a_sweep_finds_files_beside_its_own(tmp_path):
    edited(tmp_path / "Nets" / "Gate 1.py")
    edited(tmp_path / "Nets" / "fixed.py", ("    def shapes", "    n = 30\n\n    def shapes"))
    text = "network: [Gate 1.py, fixed.py]\nn: [8, 16]\nbackend: numpy\nexclude: {n: 8}"
    (tmp_path / "Nets" / "sweep.yaml").write_text(text)
    cells, _ = read_grid(tmp_path / "Nets" / "sweep.yaml").cells(False, 1)
    assert [(cell.network, cell.net.n) for cell in cells] == [("Gate 1.py", 16), ("fixed.py", 30)]


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    folder = tmp_path_factory.mktemp("swept")
    edited(folder / "моя сеть.py")
    (folder / "sweep.yaml").write_text("network: моя сеть.py\nn: 16\nbatch: 4\nbackend: numpy", encoding="utf-8")
    assert cli("sweep", "sweep.yaml", cwd=folder).returncode == 0
    return folder


@exhaustive
def test_a_sweep_resumes_only_the_same_network(swept, tmp_path):
    folder = shutil.copytree(swept, tmp_path / "moved")
    assert "already holds 1 of" in cli("sweep", "sweep.yaml", cwd=folder).stderr
    edited(folder / "моя сеть.py", DOUBLED)
    done = cli("sweep", "sweep.yaml", "n=32", cwd=folder)
    assert done.returncode == 2 and "has changed since it was timed at n = 16" in done.stderr


@exhaustive
def test_records_are_timed_again_only_with_the_file_named(swept, tmp_path):
    (record,) = timed_results(swept / "sweep")
    assert (record.network, record.network_digest) == ("моя сеть.py", own("gated", 16).digest)
    assert "add --network" in cli("explain", "sweep", cwd=swept).stderr
    with pytest.raises(handgrad.HandgradError, match="has changed"):
        runnable_results(swept / "sweep", [str(edited(tmp_path / "моя сеть.py", DOUBLED))])
    (named,) = runnable_results(swept / "sweep", [str(swept / "моя сеть.py")])
    assert named.cell.net.digest == record.network_digest and smallest(named.cell).net.n == 2


@exhaustive
def test_a_report_holds_the_diagnosis_and_keeps_the_file_as_text(swept, tmp_path):
    net = handgrad.network(edited(tmp_path / "net.py", ('"dt1": both', '"dt1": -both'), name="odd_names"), n=16)
    comparisons, _ = schedule.schedule([schedule.Subject("net.py", "small", net, 5)], job.report_runners(), False)
    checks = run.run_comparisons(comparisons, 600)
    assert {record.status for record in checks[3:]} == {"skipped"}
    job.write_report(net, checks, read_results(swept / "sweep"), tmp_path)
    assert read_records(tmp_path / "checks.jsonl", run.CheckRecord) == checks
    page = Page((tmp_path / "report.html").read_text(encoding="utf-8"))
    assert "The gradient of dt1 has the wrong sign." in page.texts and "script" not in dict(page.tags)
    assert "<script>alert(1)</script>" in "".join(in_browser(tmp_path / "report.html", tmp_path).texts)
