"""`stress` with real workers on the CPU. No test here depends on how fast they are."""

import functools
import json
import os
import signal
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest

from faulty_workers import flipped
from handgrad.bench.stress.checks import MemoryTest, digest
from handgrad.bench.stress.job import fewer_workers
from handgrad.bench.stress.load import Load
from handgrad.bench.stress.log import LOG, Device, read_log
from handgrad.bench.stress.presets import PRESETS
from handgrad.bench.stress.request import OWN, Assignment, Request
from handgrad.errors import WrongResultError
from handgrad.report.stress import summary
from handgrad.training.mesh import DeviceMesh
from project import TESTS
from support import cli, cli_in_process, python

NO_GPU = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
TINY = ("8-8-2", "--batch", 32)
ONLY_A_FORMULA = """
import handgrad
class Linear(handgrad.Network):
    def shapes(self, n): return {"w": (n, 1)}
    def predict(self, f, p, x): return x @ p["w"]
"""
FAULTS = {
    "no-start": "it failed to start: ImportError: no such library",
    "no-steps": "it did no work",
    "empty-steps": "it did no work: the steps of round 1 changed no weight",
    "flip": "wrong numbers: round 2 repeated earlier steps, and got other bits in",
    "nan": "a loss or a gradient is NaN or infinite, in round 2",
    "killed": "its process was killed by signal 9",
    "hung": "it hung: no answer in",
    "bad-memory": "wrong numbers: 1 word changed in the filled memory",
    "always-wrong": "wrong numbers: w1 is off by",
}


@pytest.fixture(autouse=True)
def own_locks(tmp_path_factory, monkeypatch):
    """These runs need no quiet machine, so they wait for no other test's timings."""
    monkeypatch.setenv("HANDGRAD_LOCKS", folder := str(tmp_path_factory.mktemp("locks")))
    monkeypatch.setitem(NO_GPU, "HANDGRAD_LOCKS", folder)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "faults", ["none,no-start,killed", "hung,no-steps,empty-steps,flip,nan,bad-memory,always-wrong"]
)
def test_each_faulty_worker_is_named_and_the_sound_one_goes_on(faults, tmp_path):
    planted = faults.split(",")
    options = ["--workers", len(planted), "--seconds", 1, "--fill", "0.1%", "--out", tmp_path, "--json"]
    done = python(TESTS / "faulty_workers.py", faults, "stress", *TINY, *options)
    assert done.returncode == 1, done.stderr
    report = json.loads(done.stdout)
    assert not report["passed"] and [result["passed"] for result in report["results"]] == [f == "none" for f in planted]
    expected = [(number, FAULTS[fault]) for number, fault in enumerate(planted) if fault != "none"]
    for failure, (number, words) in zip(report["failures"], expected, strict=True):
        assert failure.startswith(f"CPU worker {number} (") and words in failure
        assert words in (tmp_path / "stress.html").read_text()
    assert read_log(tmp_path).failures() == report["failures"]


ON_IDLE_CORES_UNDER_A_QUOTA = """
import os, runpy, psutil
from handgrad.system.hardware import host
host.cpu_quota, psutil.cpu_percent = lambda: 0.001, lambda percpu: [0.0] * os.cpu_count()
runpy.run_module("handgrad", run_name="__main__")
"""


@pytest.mark.exhaustive
def test_two_workers_pass_on_the_users_table_and_an_earlier_run_is_kept(tmp_path):
    rows = np.random.default_rng(0).standard_normal((203, 3))
    lines = [f"{a:.3f};{b:.3f};{'кот' if a + c > 0 else 'пёс'}" for a, b, c in rows]
    (tmp_path / "pets.csv").write_text("\n".join(["a;b;kind", *lines]), "utf-8")
    out = tmp_path / "мой тест"
    out.mkdir()
    (out / LOG).write_text("earlier")
    options = ["--data", tmp_path / "pets.csv", "--target", "kind", "--workers", 2, "--fill", "0.1%", "--json"]
    done = python("-c", ON_IDLE_CORES_UNDER_A_QUOTA, "stress", "mlp", *options, "--seconds", 1, "--out", out)
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert report["passed"] and [stage["workers"] for stage in report["scaling"][OWN]] == [1, 2]
    for result in report["results"]:
        assert result["samples_per_second"] > 0 and result["evidence"] and result["watts"] is None
        assert result["setup"]["network"] == "mlp 2-256-2" and result["setup"]["data"] != "synthetic"
        assert result["checks"]["repeats"] > 0 and result["controls"]["fed_rate"] > 0
        assert result["checks"]["checked_bytes"] > 2 * result["setup"]["filled_bytes"] > 0
    assert report["results"] == json.loads(json.dumps(summary.document(read_log(out))))["results"]
    assert (out / "earlier-1" / LOG).read_text() == "earlier"
    assert (out / "stress-scaling.png").exists() == all(stage["speed_up"] for stage in report["scaling"][OWN])
    log = read_log(out)
    assert log.header.cpu_quota == 0.001 and log.trials[0].median("cores_busy") == 1, "the quota is used up"


@pytest.mark.parametrize(
    "stop", [signal.SIGINT, *(pytest.param(s, marks=pytest.mark.exhaustive) for s in (signal.SIGTERM, signal.SIGKILL))]
)
@pytest.mark.exhaustive
def test_a_stopped_run_leaves_its_log_and_no_worker(stop, tmp_path):
    arguments = map(str, ["stress", *TINY, "--seconds", 600, "--out", tmp_path, "--json"])
    with subprocess.Popen(
        [sys.executable, "-m", "handgrad", *arguments],
        stdout=subprocess.PIPE,
        env=NO_GPU,
        start_new_session=True,
    ) as run:
        try:
            while not ((tmp_path / LOG).exists() and '"kind": "sample"' in (tmp_path / LOG).read_text()):
                assert run.poll() is None
                time.sleep(0.05)
            workers = psutil.Process(run.pid).children(recursive=True)
            (os.killpg if stop == signal.SIGINT else os.kill)(run.pid, stop)  # a terminal signals the whole group
            printed = run.communicate(timeout=300)[0]
        finally:
            run.kill()
    left = psutil.wait_procs(workers, timeout=5)[1]
    assert workers and all(worker.status() == psutil.STATUS_ZOMBIE for worker in left)
    log = read_log(tmp_path)
    assert log.trials[0].rate > 0
    if stop == signal.SIGKILL:
        assert log.failures() == ["The run was killed, or is still going."]
        return
    assert run.returncode == 130 and json.loads(printed)["failures"] == ["The run was interrupted."]
    page = (tmp_path / "stress.html").read_text()
    assert "The run was interrupted." in page and "data:image/png" in page and "Passed" not in page


def load_of(**options):
    return Load(Assignment(Request(1, [OWN], options), OWN, Device("CPU worker 0", "", False), False, 0))


@pytest.mark.parametrize(
    "options",
    [
        {"network": "2", "n": 32, "batch": 64, "samples": 40_000},
        pytest.param(
            {"network": "8-4-2", "batch": 64, "micro_batch": 24, "samples": 900}, marks=pytest.mark.exhaustive
        ),
        pytest.param({"network": "1", "n": 32, "backend": "numpy", "stream": False}, marks=pytest.mark.exhaustive),
        pytest.param({"network": "13", "n": 32, "backend": "cpp", "optimizer": "sgd"}, marks=pytest.mark.exhaustive),
        pytest.param({"network": "8", "n": 64, "precision": "fp16"}, marks=pytest.mark.exhaustive),
    ],
)
@pytest.mark.exhaustive
def test_every_step_is_repeated_however_early_the_load_ends(options, monkeypatch):
    monkeypatch.setattr("handgrad.vram.feeding._MOST_STEPS", 4)  # so that the data is many stretches long
    for calls in (0, 70):
        load = load_of(**options)
        load.warm_up()
        for _ in range(calls):
            assert load.work(0, False)["samples"] > 0
        while load.catch_up(1):
            pass
        assert 2 * load.finish().repeats >= load.rounds.verified > 1
    for control in ("empty_step_seconds", "loader_rate"):
        assert load.prepare_control(control) and min(load.control()) > 0


def test_a_digest_sees_any_one_bit_and_a_swap():
    words = np.random.default_rng(0).standard_normal(7).astype(np.float32).view(np.uint32)
    changed = [words ^ (np.eye(7, dtype=np.uint32)[place] << np.uint32(bit)) for place in (0, 6) for bit in range(32)]
    arrays = [words, *changed, words[::-1], words ^ np.array([2**31] * 2 + [0] * 5, np.uint32)]
    assert len({int(digest(array.view(np.float32))) for array in arrays}) == len(arrays)
    assert len({int(digest(array.copy().view(np.float16))) for array in arrays}) == len(arrays)


def test_the_filled_memory_is_read_back_in_both_polarities(monkeypatch):
    monkeypatch.setattr("handgrad.bench.stress.checks.PIECE_BYTES", 256)
    memory_test = MemoryTest(DeviceMesh("jax", "cpu", 1), 30 * 256 + 100)
    before = np.array(memory_test.pieces)
    for _ in range(15):
        memory_test.check_some()
    assert (np.array(memory_test.pieces) == ~before).all() and len(np.unique(before)) == before.size
    assert (memory_test.nbytes, memory_test.checked_bytes) == (30 * 256, 60 * 256)
    memory_test.pieces[28] = flipped(memory_test.pieces[28])
    with pytest.raises(WrongResultError, match="1 word changed in the filled memory, in piece 29 of 30"):
        memory_test.release()


def test_scaling_takes_every_count_of_a_few_workers():
    assert [fewer_workers(count) for count in (1, 6, 12)] == [[], [5, 4, 3, 2, 1], [8, 4, 2, 1]]


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        ("--seconds 0", 2, "--seconds must be"),
        ("--presets compute,bandwith", 2, "unknown preset 'bandwith'"),
        ("--fill 80", 2, "such as 80% or 0.8"),
        ("--batch 8", 2, "--batch goes with a network of your own"),
        ("mlp --data absent.csv", 2, "absent.csv"),
        ("--cards 0", 1, "no GPU"),
        ("--seconds nan", 2, "--seconds must be"),
        ("--presets ,", 2, "names no preset"),
        ("19", 2, "unknown network '19'"),
        ("7 --ignore a", 2, "--ignore needs --data"),
        ("7 --batch 0", 2, "batch must be at least 1"),
        ("FORMULA", 2, "has no forward and backward"),
        ("--cards a", 2, "nvidia-smi's numbers"),
        ("--cards 0 --workers 2", 2, "must agree"),
        ("--workers 0", 2, "--workers must be at least 1"),
        ("--cores 9999", 2, "--cores must be at most"),
        ("--backend torch", 2, "not known to repeat its bits"),
        ("--backend cpp --precision bf16", 2, "cpp does not run in bf16"),
        ("--backend triton --device cpu", 2, "only interpreted"),
        ("--backend wmma", 1, "no GPU"),
        ("--precision fp64", 2, "does not run in fp64"),
        ("--out /dev/null/run", 2, "cannot write into"),
    ],
)
def test_a_wrong_call_is_named_and_writes_nothing(arguments, status, cause, tmp_path, tmp_path_factory):
    reaches_the_devices = status == 1 or "--out" in arguments
    run = functools.partial(cli, env=NO_GPU) if reaches_the_devices else cli_in_process
    formula = tmp_path_factory.mktemp("own") / "formula.py"
    formula.write_text(ONLY_A_FORMULA)
    done = run("stress", *(formula if word == "FORMULA" else word for word in arguments.split()), cwd=tmp_path)
    assert (done.returncode, done.stdout) == (status, "")
    assert cause in done.stderr and len(done.stderr.splitlines()) <= 2 and not list(tmp_path.iterdir())


@pytest.mark.exhaustive
def test_with_no_gpu_every_preset_loads_the_cpu(tmp_path):
    done = cli("stress", "--seconds", 2, "--cores", 1, cwd=tmp_path, env=NO_GPU)
    assert done.returncode == 0, done.stdout + done.stderr
    log = read_log(tmp_path / "stress")
    assert [(t.workload, t.device.name) for t in log.trials if t.checks] == [(p, "CPU worker 0") for p in PRESETS]
    assert log.header.cores == 1 and "Passed: " in done.stdout and "bottleneck" in done.stdout


@pytest.mark.gpu
@pytest.mark.exhaustive
def test_every_preset_passes_on_a_gpu_with_its_memory_filled(tmp_path):
    done = cli("stress", "--seconds", 4, "--fill", "60%", "--out", tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    assert all(trial.device.is_card and trial.setup.filled_bytes for trial in read_log(tmp_path).trials)
