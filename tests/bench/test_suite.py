"""The benchmark command. Its figures are not asserted, only that they are of the right things."""

import dataclasses
import functools
import json
import os

import pytest

from handgrad.bench.suite import entries
from handgrad.bench.suite.run import SuiteRecord
from handgrad.report import suite_summary as summary
from handgrad.system.storage import read_records
from support import cli, cli_in_process


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.exhaustive), pytest.param("gpu", marks=pytest.mark.gpu)]
)
def test_ours_and_every_baseline_are_checked_and_timed(device, tmp_path):
    done = cli("suite", 7, "--shapes", "24x64", "--device", device, "--out", tmp_path, "--json")
    assert done.returncode == 0, done.stdout + done.stderr
    records = read_records(tmp_path / "suite.jsonl", SuiteRecord)
    assert len(json.loads(done.stdout)["results"]) == len(records)
    assert (
        list(map(summary.label, records))
        == {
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
    )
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
    cases, means, *_ = summary.tables(records)
    assert ([row[5] for row in cases.rows], means.rows[0][4]) == (["2.50× (2.50–2.50)", cell], mean)
    assert (cases.rows[1][0] == "8, noisy") == ("noisy" in fault)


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
        ("--device gpu", 1, "no GPU"),
        ("--backends triton", 1, "interpreter"),
    ],
)
def test_bad_input(arguments, status, cause):
    without_gpu = functools.partial(cli, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})
    done = (cli_in_process if status == 2 else without_gpu)("suite", *arguments.split())
    assert done.returncode == status and cause in done.stderr
