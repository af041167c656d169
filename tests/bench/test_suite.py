"""The benchmark command. Its figures are not asserted, only that they are of the right things."""

import dataclasses
import functools
import json
import os

import pytest

import handgrad
from handgrad.bench.check.schedule import Runner
from handgrad.bench.suite import drawn, entries
from handgrad.bench.suite.job import plan_suite
from handgrad.bench.suite.record import SuiteRecord
from handgrad.report import suite_summary as summary
from handgrad.report.suite_plot import figures
from handgrad.system.storage import read_records
from support import assert_agrees, cli, cli_in_process


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.exhaustive), pytest.param("gpu", marks=pytest.mark.gpu)]
)
def test_ours_and_every_baseline_are_checked_and_timed(device, tmp_path):
    done = cli("suite", 7, "--shapes", "24x64", "--device", device, "--out", tmp_path, "--json")
    assert done.returncode == 0, done.stdout + done.stderr
    records = read_records(tmp_path / "suite.jsonl", SuiteRecord)
    assert len(json.loads(done.stdout)["results"]) == len(records)
    ours = {record.way: record for record in records if record.backend in ("cpp", "triton")}
    assert list(ours) == {"cpu": ["call", "step"], "gpu": ["graph", "call", "call-fp32", "step"]}[device]
    assert ours["step"].call_ms == ours["call"].step_ms and bool(ours["call"].host_ms) == (device == "gpu")
    assert [summary.label(record) for record in records if record.way == "step"] == {
        "cpu": ["cpp", "torch", "torch-compile", "jax-autodiff"],
        "gpu": [
            "triton",
            "torch",
            "torch in a CUDA graph",
            "torch-compile",
            "torch-compile in a CUDA graph",
            "jax-autodiff",
        ],
    }[device]
    for record in records:
        assert (record.batch, record.n, len(record.step_ms)) == (24, 64, 10)
        assert 0 < record.max_error <= record.error_bound and record.floor_ms > 0
    assert (tmp_path / "speed-ups.png").read_bytes().startswith(b"\x89PNG")


def timed(backend, milliseconds):
    job = ("7", 64, None, 24, backend, "cpu", "fp32", 1, {}, {}, "0")
    return SuiteRecord(*job, status="ok", step_ms=[milliseconds] * 10, shape="small")


def test_the_ratio_is_to_the_fastest_baseline_and_needs_them_all():
    records = [timed("cpp", 2), timed("jax", 1), timed("torch", 9), timed("torch-compile", 5), timed("jax-autodiff", 6)]
    assert [match.speed_up.value for (match,) in summary.matches(records).values()] == [2.5, 5]
    assert summary.matches(records[:-1]) == {}
    records[-1] = dataclasses.replace(records[-1], status="failed")
    assert summary.matches(records) == {}


@pytest.mark.parametrize(
    ("fault", "cell", "mean"),
    [
        ({}, "2.50× (2.50–2.50)", "2.50× (2.50–2.50)"),
        ({"step_ms": [1.8, 1.9, *[2.1] * 6, 2.2, 3]}, "≈ 1 (0.950–1.10)", "1.62× (1.54–1.66)"),
        ({"step_ms": [3, 3, *[4] * 6, 20, 20]}, "2.00× (1.50–2.50)", "2.24× (1.94–2.50)"),
        ({"step_ms": [1, 1, *[9] * 8]}, "noisy", "noisy"),
        ({"noisy": True, "disturbed_samples": 6}, "noisy", "noisy"),
    ],
)
def test_a_noisy_baseline_reaches_its_ratio_and_the_mean(fault, cell, mean):
    rates = {"bytes_per_second": 1, "flops_per_second": 1}
    times = {"cpp": 2, "torch-compile": 5, "jax-autodiff": 6, "torch": 9}
    records = [
        dataclasses.replace(timed(backend, ms), network=network, max_error=0, error_bound=1e-4, ceilings=rates)
        for network in "78"
        for backend, ms in times.items()
    ]
    records[-1] = dataclasses.replace(records[-1], **fault)
    cases, _, means, *_ = summary.tables(records)
    assert ([row[4] for row in cases.rows], means.rows[0][6]) == (["2.50× (2.50–2.50)", cell], mean)
    assert (cases.rows[1][0] == "8, noisy") == ("noisy" in fault)


def test_each_way_meets_its_own_baselines_and_what_users_can_call_comes_first():
    gradient = {"torch": 9, "torch-compile": 6, "jax-autodiff": 7}
    times = {
        "step": {"cpp": 1, **gradient},
        "call": {"cpp": 2},
        "scan": {"cpp": 5, "jax-autodiff": 20},
        "train": {"cpp": 8, "torch": 40, "torch-compile": 50, "jax-autodiff": 60},
    }
    machine = {"hardware": {"cpu": "CPU"}, "max_error": 0, "error_bound": 1}
    records = [dataclasses.replace(timed(*each), way=way, **machine) for way in times for each in times[way].items()]
    found = [(line.way, round(line.speed_up.value, 9)) for line in summary.lines(records)]
    assert found == [("train", 5), ("scan", 4), ("call", 3), ("step", 6)]
    public, private = summary.tables(records)[4:6]
    assert [[row[0] for row in table.rows] for table in (public, private)] == [["train", "scan", "call"], ["step"]]
    assert list(figures(records)) == ["speed-ups.png", "speed-ups-scan.png", "speed-ups-call.png", "speed-ups-step.png"]


def test_the_whole_benchmark_has_every_way_and_a_named_network_only_the_gradient_step():
    whole, named = plan_suite([], device="cpu"), plan_suite(["7"], device="cpu")
    assert [(each.way, each.runner.backend) for each in whole.contenders[:5]] == [
        *[("train", "cpp"), ("train", "jax")],
        *[("scan", "cpp"), ("call", "cpp"), ("step", "cpp")],
    ]
    assert len(whole.contenders) == 5 + 3 + 1 + 3  # `call` and `step` share their baselines
    assert whole.trained[0].label == "784-256-10" and len(whole.subjects) == 3 * 18 + 16
    assert {each.way for each in named.contenders} == {"call", "step"} and not named.trained
    assert [subject.size for subject in named.subjects] == ["small", "tall", "wide"]


def test_a_seed_fixes_the_random_shapes():
    first, again, other = (entries.cases([], ["random"], "gpu", seed=seed)[0] for seed in (5, 5, 6))
    assert first == again and not set(first) & set(other)
    assert {subject.net.family for subject in first} == {"variant", "mlp", "own"}
    assert entries.cases([first[0].label], ["random"], "gpu", seed=5)[0] == first[:1]


@pytest.mark.parametrize("path", drawn.FILES, ids=lambda path: path.stem)
def test_the_networks_in_a_users_spelling_are_derived_rightly(path):
    assert_agrees(handgrad.network(path, 24), 9, Runner("numpy", "cpu", "fp64"), "torch")


def test_variants_that_do_not_allow_a_size_are_named():
    subjects, left_out = entries.cases([], ["8191x8193"], "gpu")
    assert {str(number) for number in range(1, 19)} - {s.label for s in subjects} == {"6", "8", "10", "14", "17"}
    assert len(left_out) == 5


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        ("--shapes tal", 2, "did you mean 'tall'"),
        ("--shapes 0x5", 2, "batch must be at least 1"),
        ("8 --shapes 5x100", 2, "m must divide n"),
        ("--backends torch", 2, "is a baseline"),
        ("--ways trian", 2, "did you mean 'train'"),
        ("--ways graph --device cpu", 2, "cpp in fp32 has no way graph"),
        ("7 --seed 3 --device cpu", 2, "--seed has no effect"),
        ("--shapes random --seed -1 --device cpu", 2, "seed must be"),
        ("7 --shapes random --size hidden=3 --device cpu", 2, "has no size 'hidden'"),
        ("--device gpu", 1, "no GPU"),
        ("--backends triton", 1, "interpreter"),
    ],
)
def test_bad_input(arguments, status, cause):
    without_gpu = functools.partial(cli, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})
    done = (cli_in_process if status == 2 else without_gpu)("suite", *arguments.split())
    assert done.returncode == status and cause in done.stderr
