"""`check --program` and `report --program`, on a real program with planted mistakes."""

import json
import re
import shlex
import subprocess
import sys
import tempfile

import numpy as np
import psutil
import pytest

import handgrad
from handgrad.bench.check.case_files import file_stems, write_case
from handgrad.bench.check.cases import draw_case
from handgrad.bench.check.gradcheck.diagnosis import pattern
from handgrad.bench.check.own_program import OwnProgram, check_program
from handgrad.bench.check.schedule import Subject
from handgrad.bench.sweep.results import timed_results
from handgrad.bench.timing.own_program import time_program
from handgrad.bench.timing.timer import Timer
from handgrad.model import PRECISIONS
from handgrad.report import check_summary
from handgrad.report.export.programs import programs
from handgrad.report.timing_summary import missing_rows
from project import TESTS
from support import cli_in_process

NET = handgrad.network(4, n=96)


@pytest.fixture(autouse=True)
def kept_cases_go_to(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))


def command(mistakes):
    return shlex.join([sys.executable, str(TESTS / "student_program.py"), mistakes])


def checked(mistakes, batches=(16,), **options):
    program = OwnProgram(command(mistakes), **options)
    return check_program(program, [Subject("4", str(batch), NET, batch) for batch in batches])


def diagnosis(records, language="en"):
    return check_summary.diagnoses(records, language)[1].items


@pytest.mark.exhaustive
def test_a_right_program_passes_at_every_size():
    done = cli_in_process("check", 4, "--program", command("none"), "--json")
    results = json.loads(done.stdout)["results"]
    assert done.returncode == 0 and [(r["batch"], r["probe"]) for r in results][2:] == [
        (1, None),
        (4100, None),
        (4100, "last"),
    ]
    assert all(0 < result["error"] < 1e-5 for result in results)


@pytest.mark.parametrize("precision", ["", "+fp16+says so"])
def test_each_mistake_is_named_as_in_a_derivation(precision):
    assert diagnosis(checked(f"patterns{precision}")) == [
        "The loss is right, so the mistake is in the backward pass.",
        "The gradient dw1 is the transpose of the right one.",
        "The gradient db1 has the wrong sign.",
        "The gradient dw2 is zero in rows 11:12, and right elsewhere.",
        "The gradient db2 is B times the right one.",
    ]


def test_a_wrong_loss_fails_and_its_case_can_be_run_again():
    done = cli_in_process("check", 4, "--n", 96, "--batch", 8, "--program", command("half the loss"))
    assert done.returncode == 1 and "The loss is 0.5 times the right one" in done.stdout
    folder = re.search(r"half the loss' --case (\S+)", done.stdout)[1]
    assert np.fromfile(f"{folder}/x.bin", "<f4").size == 8 * 96
    assert np.fromfile(f"{folder}/expected/dw2.bin", "<f4").size == 12 * 3


def test_a_mistake_at_one_size_is_found_there():
    records = checked("whole tiles", (32, 37))
    assert [record.status for record in records] == ["ok", "failed"] and "at other sizes" in diagnosis(records)[-1]


def test_another_definition_of_the_loss_and_a_division_of_integers_are_each_told_once():
    (line,) = diagnosis(checked("summed"))
    assert line.startswith("The loss and every gradient are B times the right ones.")
    _, every, hint = diagnosis(checked("whole division", (16, 1)))
    assert every == "Every gradient is zero." and "divides by their number" in hint


def test_a_program_is_judged_in_fp16_only_if_it_or_its_user_says_so():
    assert "If the program computes in fp16" in diagnosis(checked("fp16"))[-1]
    (said,), (told,) = checked("fp16+says so"), checked("fp16", precision="fp16")
    assert (said.status, said.precision, said.device, told.status) == ("ok", "fp16", "gpu", "ok")


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        ("nan", "dw2.bin holds NaN in 1 of 36 places, first at [1, 0]"),
        ("short", "db1.bin has 44 bytes, and must have 48, for 12 float32 values"),
        ("double", "for 96 × 12 float32 values; it may be in float64"),
        ("text", "must have 4, for 1 float32 value; it holds text"),
        ("header", "numpy.save adds a header"),
        ("missing", "it did not write loss.bin, db2.bin"),
        ("crash", "it crashed with signal 9 (Killed); its last line was: bad index"),
        ("exit", "it exited with status 3"),
        ("bad times", "line 1 of times.txt is 'forward fast'"),
    ],
)
def test_a_program_that_gives_no_result_is_told_why_once(mistake, words):
    records = checked(mistake, (16, 17) if mistake in ("short", "nan") else (16,))
    (english,), (russian,) = (check_summary.failures(records, language) for language in ("en", "ru"))
    assert words in english and not re.search(r"\b(it|its|is|has|holds|of)\b", russian)


def test_a_program_that_hangs_is_stopped_and_not_run_again():
    before = set(psutil.Process().children(recursive=True))
    (record,) = checked("hang", (16, 17), timeout=1)
    assert "it hung" in record.reason and set(psutil.Process().children(recursive=True)) <= before


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["4", "--program", "./no-such-program"], "not a command that can be run"),
        (["4", "--program", str(TESTS / "student_program.py")], "write --program 'python"),
        (["4", "--program", "python 'a"], "cannot be split"),
        (["4", "--program", " "], "takes a command"),
        (["4", "7", "--program", "true"], "the one network"),
        (["swiglu", "--program", "true"], "is a layer"),
        (["mlp", "--program", "true"], "layer sizes"),
    ],
)
def test_a_wrong_call_is_refused(arguments, words):
    done = cli_in_process("check", *arguments)
    assert done.returncode == 2 and words in done.stderr


def test_a_case_holds_the_masks_that_give_the_reference(tmp_path):
    net = handgrad.network(2, n=16)
    write_case(tmp_path, net, case := draw_case(net, 9, PRECISIONS["fp32"]))
    x, y, mask0, mask1 = (
        np.fromfile(tmp_path / f"{k}.bin", "<f4").reshape(9, -1) for k in ("x", "y", "mask0", "mask1")
    )
    p = case.params
    out = np.tanh(np.tanh(((x * mask0 / 0.9) @ p["w1"] + p["b1"]) * mask1 / 0.9) @ p["w2"] + p["b2"])
    loss, _ = handgrad.value_and_grad(net, "numpy")(p, case.x, case.y, case.seed)
    assert np.sum((out - y) ** 2) / 9 == pytest.approx(loss, rel=1e-5) and set(mask0.flat) == {0, 1}
    assert (tmp_path / "sizes.txt").read_text() == "batch 9\nn 16\n"


def test_no_name_of_a_parameter_leaves_the_folder_or_takes_anothers_file():
    stems = list(file_stems(handgrad.network(TESTS / "own_networks/odd_names.py", n=8)).values())
    assert all(map(str.isidentifier, stems)) and len({*stems, *(f"d{stem}" for stem in stems)}) == 2 * len(stems)


def test_ten_times_are_gathered_from_a_program_that_is_right(monkeypatch):
    monkeypatch.setattr("handgrad.bench.timing.turns._PATIENCE_SECONDS", 0)
    with Timer() as timer:
        timed, silent, wrong = (
            time_program(timer, OwnProgram(command(m)), NET, 8) for m in ("times", "none", "times+patterns")
        )
    assert timed.forward_ms == [0.22, 0.23, 0.24, 0.25, 0.2, 0.21, 0.22, 0.23, 0.24, 0.25]
    assert timed.step_ms[0] == pytest.approx(0.54) and (silent.status, wrong.status) == ("skipped", "failed")
    assert "it wrote no times" in silent.reason and "погрешность db2" in missing_rows([wrong], "ru")[0]


@pytest.mark.exhaustive
def test_the_report_gives_it_a_row(tmp_path):
    options = ["--n", 64, "--batch", 8, "--backends", "numpy", "--no-explain", "--out", tmp_path / "report"]
    done = cli_in_process("report", 4, *options, "--program", command("times"))
    page = (tmp_path / "report/report.md").read_text()
    assert done.returncode == 0 and re.search(r"\| program ….*times, CPU fp32[^|]*(\| 0\.2\d0 ){10}", page)
    assert "Not asked for by --backends: (b), (c), (d), (e)." in page
    assert [record.backend for record in timed_results(tmp_path / "report")] == ["numpy"]


HUBER = """
import sys, numpy as np
folder, sign = sys.argv[-1], float(sys.argv[1])
w, x, y = (np.fromfile(f"{folder}/{name}.bin", "<f4") for name in "wxy")
error = (x := x.reshape(len(y), -1)) @ w - y
np.where(abs(error) > 50, 50 * abs(error) - 1250, error**2 / 2).mean().tofile(f"{folder}/loss.bin")
(x.T @ np.where(abs(error) > 50, sign * 50 * np.sign(error), error) / len(y)).tofile(f"{folder}/dw.bin")
"""


class Huber(handgrad.Network):
    def shapes(self, n):
        return {"w": (n, 1)}

    def predict(self, f, p, x):
        return x @ p["w"]

    def loss(self, f, p, x, y):
        error = abs(self.predict(f, p, x) - y)
        return f.mean_sum(f.if_positive(error - 50, 50 * error - 1250, error**2 / 2))


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_program_is_tried_on_a_side_that_usual_inputs_miss(precision):
    subject = Subject("huber", "small", handgrad.network(Huber, n=24), 16)
    right, wrong = (
        check_program(OwnProgram(shlex.join([sys.executable, "-c", HUBER, sign]), precision=precision), [subject])
        for sign in ("1", "-1")
    )
    assert [(record.size, record.status) for record in right] == [("small", "ok"), ("all branches", "ok")]
    assert [record.status for record in wrong] == ["ok", "failed"]
    assert "the other side of the branch on line" in diagnosis(wrong)[-1] and "ветвь" in diagnosis(wrong, "ru")[-1]


def test_a_side_that_no_case_takes_is_named():
    class Far(Huber):
        def loss(self, f, p, x, y):
            return super().loss(f, p, x, y) + 0 * f.mean_sum(f.relu(x - 100))

    program = OwnProgram(shlex.join([sys.executable, "-c", HUBER, "1"]))
    (sentence,) = check_summary.not_run(
        check_program(program, [Subject("far", "small", handgrad.network(Far, n=24), 16)])
    )
    assert "on one side of the branch on line" in sentence


@pytest.mark.parametrize(("factor", "shown"), [(1.02, 1.02), (1.05, 1.05), (2.001, 2), (-1.001, -1)])
def test_a_factor_has_the_digits_that_the_precision_gives(factor, shown):
    right = np.random.default_rng(0).normal(size=(1, 8, 4))
    assert pattern("w", factor * right, {"w": right}, [16], abs(factor - 1), 5e-3).factor == shown


@pytest.mark.exhaustive
@pytest.mark.parametrize("file", ["nn.py", "nn.cpp"])
def test_an_export_refuses_a_size_that_its_code_has_fixed(tmp_path, file):
    net, other = (handgrad.network(2, n=16, dropout=rate) for rate in (0.1, 0.3))
    (source := tmp_path / file).write_text(programs(net, 8)[file], encoding="utf-8")
    if file == "nn.cpp":
        subprocess.run(["g++", "-std=c++17", "-pthread", source, "-o", tmp_path / "nn"], check=True)
    program = OwnProgram(shlex.join(map(str, [tmp_path / "nn"] if file == "nn.cpp" else [sys.executable, source])))
    right, refused = (check_program(program, [Subject("2", "given", each, 8)])[0] for each in (net, other))
    assert right.status == "ok" and "this program is only for dropout = 0.1" in refused.reason
