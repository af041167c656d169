import json
import os
import re

import pytest

from support import cli, cli_in_process

NO_CARD = os.environ | {"CUDA_VISIBLE_DEVICES": ""}


def test_list_names_every_network():
    rows = json.loads(cli("list", "--json").stdout)["networks"]
    assert [row["network"] for row in rows] == [*map(str, range(1, 19)), "mlp"]
    assert "FC2([σ(FC1 x), FC1(σ x)])" in cli("list").stdout


def test_show_gives_the_formula_the_shapes_the_derivation_and_our_reading():
    text = " ".join(cli_in_process("show", 12, "--n", 64).stdout.split())
    for piece in ("FC2(σ z) + mean(z)", "w1 [64, 4]", "dw1 = xᵀ dz", "before the sigmoid", "def backward"):
        assert piece in text


def test_a_console_without_greek_letters():
    done = cli("show", 7, env=os.environ | {"PYTHONIOENCODING": "cp1251"})
    assert done.returncode == 0 and "FC2" in done.stdout


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        ("show 19", 2, "unknown network '19'"),
        ("show 784-0-10", 2, "layer size must be at least 1"),
        ("show 784-10 --n 5", 2, "contradicts"),
        ("check 8 --n 100", 2, "(n = 100, m = 32): m must divide n"),
        ("check 7 --backends cpp --precision bf16", 2, "cpp does not run in bf16"),
        ("check 7 --device gpu --precision fp8", 2, "unknown precision"),
        ("bench 7 --backends trition", 2, "did you mean 'triton'"),
        ("bench 7 --backends ,", 2, "names no back end"),
        ("bench 7 --batch 0", 2, "batch must be at least 1"),
        ("bench 7 --batch many", 2, "Invalid value for '--batch'"),
        ("bench 7 --bach 5", 2, "--bach"),
        ("report 7 --precision fp64", 2, "tensor-core precision"),
        ("report 7 --out /dev/null/report", 2, "cannot write into"),
        ("report 2 --n 1000000 --batch 1000000", 1, "GiB of memory"),
        ("bench 7 --batch 2000000000", 1, "GiB of memory"),
        ("check 7 --n 4000000", 1, "GiB of memory"),
    ],
)
def test_bad_input_is_named_in_a_line_or_two(arguments, status, cause, tmp_path):
    done = cli_in_process(*arguments.split(), cwd=tmp_path)
    assert (done.returncode, done.stdout) == (status, "")
    assert cause in done.stderr and len(done.stderr.splitlines()) <= 2
    assert not list(tmp_path.iterdir())


def test_a_process_of_its_own_ends_with_the_same_status_and_message(tmp_path):
    done = cli("show", 19, cwd=tmp_path)
    assert (done.returncode, done.stdout, done.stderr) == (2, "", cli_in_process("show", 19).stderr)


@pytest.mark.exhaustive
def test_check_prints_errors_beside_bounds_and_says_what_it_could_not_run():
    done = cli("check", 8, "--n", 64, "--precision", "fp16", env=NO_CARD | {"CXX": "no-such-compiler"})
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.index("NumPy against autodiff") < done.stdout.index("The CPU against NumPy")
    for piece in ("jax.grad", "torch autograd", " / 1.0e-10", "wmma cannot run: no GPU", "no-such-compiler"):
        assert piece in done.stdout
    assert "all branches" in done.stdout and re.search(r"fp16 +NumPy +\d\.\de-\d / \d\.\de-3", done.stdout)


@pytest.mark.exhaustive
def test_a_missing_back_end_fails_only_when_it_is_named():
    checked = cli("check", 8, "--n", 64, "--backends", "wmma", "--json", env=NO_CARD)
    assert checked.returncode == 1 and not json.loads(checked.stdout)["passed"]
    timed = cli("bench", 8, "--backends", "wmma", "--json", env=NO_CARD)
    (record,) = json.loads(timed.stdout)["results"]
    assert timed.returncode == 1 and record["status"] == "skipped" and "no GPU" in record["reason"]


@pytest.mark.exhaustive
def test_bench_gives_whole_records():
    done = cli("bench", "20-8-3", "--batch", 5, "--backends", "cpp,numpy", "--json")
    assert done.returncode == 0 and "Timing" in done.stderr
    for record, backend in zip(json.loads(done.stdout)["results"], ("cpp", "numpy"), strict=True):
        names = ("network", "n", "batch", "backend", "device", "precision", "status", "format_version")
        assert [record[name] for name in names] == ["20-8-3", 20, 5, backend, "cpu", "fp32", "ok", 1]
        assert all(len(record[f"{phase}_ms"]) == 10 for phase in ("forward", "backward", "step"))
        assert record["kernels"] > 0 and (backend == "cpp" or record["peak_bytes"] > 0)  # cpp may touch no new page
        assert record["first_call_ms"] > 0 and 0 < record["max_error"] < 1e-4
        assert record["hardware"]["cpu"] and record["versions"]["numpy"] and record["handgrad_version"]
