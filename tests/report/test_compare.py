"""`compare`, and the reader of the logs of `stress`. The sample is a file that a release wrote: never edit it."""

import json
import shutil
from dataclasses import asdict
from pathlib import Path

import pytest

from described_runs import disturbed, load, write_run
from handgrad.bench.stress.log import LOG, Failure, read_log
from handgrad.errors import HandgradError
from handgrad.report.compare.machines import read_machines
from handgrad.report.compare.page import MachineComparison
from handgrad.report.compare.prices import Prices
from handgrad.report.stress import page, summary
from pages import HOSTILE, in_browser
from project import TESTS
from support import cli

SAMPLE = TESTS / "samples" / "format-1" / "stress"
LINES = (SAMPLE / LOG).read_text().splitlines()


def compared(*folders, buy=(), rent=(), electricity=0.0, hours=10_000):
    machines = read_machines(folders)
    return MachineComparison(machines, Prices(machines, buy, rent, electricity, hours))


@pytest.fixture
def two(tmp_path):
    """Two GPUs of 250 W and 100,000 samples/s each, and one of 800,000."""
    write_run(tmp_path / "rig", {"compute": [load(1e5, {"watts": 250})] * 2})
    write_run(tmp_path / "cloud", {"compute": [load(8e5)]})
    return tmp_path / "rig", tmp_path / "cloud"


def test_format_1_opens_whole():
    log = read_log(SAMPLE)
    kept = [log.header, log.end]
    for trial in log.trials:
        kept += [trial.setup, trial.checks, trial.controls, *(s for stage in trial.stages.values() for s in stage)]
    assert len(kept) == len(LINES) and not log.failures()
    for stored in map(json.loads, LINES):
        fields = {name: value for name, value in stored.items() if name not in ("format_version", "kind")}
        assert any(fields.items() <= asdict(record).items() for record in kept)
    assert summary.outcome(log).startswith("Passed: 136 steps on 2 CPU workers")


@pytest.mark.parametrize("encoding", ["utf-8-sig"])
def test_a_log_that_windows_has_saved(encoding, tmp_path):
    (tmp_path / "copy.txt").write_text("\n".join(LINES) + "\n\n", encoding, newline="\r\n")
    assert summary.document(read_log(tmp_path / "copy.txt")) == summary.document(read_log(SAMPLE))


def test_a_log_that_is_cut_anywhere_opens_and_does_not_pass(tmp_path):
    for count in range(1, len(LINES)):
        (tmp_path / LOG).write_text("\n".join([*LINES[:count], LINES[count][:-9]]))
        found = compared(tmp_path, SAMPLE)
        assert not found.passed and "did not pass: The run was killed, or is still going." in found.warnings[0]
        assert not summary.document(found.machines[0].log)["passed"]


@pytest.mark.parametrize(("kind", "fault"), [("checks", "its results were not checked"), ("sample", "it did no work")])
def test_a_log_passes_only_with_work_and_checks_in_it(kind, fault, tmp_path):
    (tmp_path / LOG).write_text("\n".join(line for line in LINES if f'"kind": "{kind}"' not in line))
    failures = read_log(tmp_path).failures()
    assert len(failures) == 4 and all(failure.endswith(fault) for failure in failures)


def edited(number, **changes):
    return [*LINES[:number], json.dumps(json.loads(LINES[number]) | changes), *LINES[number + 1 :]]


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        ([], "holds no record"),
        (LINES[1:], "line 1, cannot be read: a log starts with its header"),
        (LINES * 2, "starts a second run"),
        ([LINES[0], *LINES[3:]], "line 2, cannot be read: the setup of its workload is missing"),
        (edited(0, format_version=2), "its format version is 2"),
        (edited(0, devices=[]), "no workload and device, or has one twice"),
        (edited(0, workloads=["a", "a"]), "no workload and device, or has one twice"),
        (edited(1, batch=0), "batch must be at least 1, not 0"),
        (edited(3, kind=["sample"]), "line 4, cannot be read"),
        (edited(3, seconds=0), "seconds must be at least 1e-09"),
        (edited(3, samples=10**400), "samples must be at most 1e.30"),
        (edited(3, reading={"watts": -1}), "reading.watts must be at least 0, not -1"),
        (edited(3, contention={"seconds": 0, "cores": 2}), "line 4, cannot be read: its contention has no time"),
        (edited(3, device="card 9"), "no workload 'compute' on 'card 9'"),
        ((SAMPLE.parent / "results.jsonl").read_text().splitlines(), "its kind is None"),
    ],
)
def test_a_damaged_log_is_named_with_its_line(lines, cause, tmp_path):
    (tmp_path / LOG).write_text("\n".join(lines))
    with pytest.raises(HandgradError, match=cause):
        read_log(tmp_path)


def test_rates_costs_and_the_hours_after_which_buying_pays(two):
    found = compared(*two, buy=["rig=2000"], rent=["cloud=2.88", f"{two[0]}=0.3"], electricity=0.2)
    rig, cloud = found.workloads[0].entries
    assert (rig.samples_per_second, rig.spread, rig.watts, cloud.samples_per_second) == (
        2e5,
        (1.96e5, 2.04e5),
        500,
        8e5,
    )
    assert [row[4] for row in found.rate_tables()[0].rows] == ["0.250× (0.240–0.260)", "best"] and not found.warnings
    # The rig does 720 million samples an hour, for 0.2 of its price and 0.1 of electricity.
    costs = {(cost.machine, cost.way): cost.per_million_samples for cost in found.costs}
    assert costs == pytest.approx(
        {("rig", "bought"): 0.3 / 720, ("rig", "rented"): 0.3 / 720, ("cloud", "rented"): 1e-3}
    )
    assert {b.rented: b.hours for b in found.break_evens} == pytest.approx(
        {"rig": 10_000, "cloud": 2000 / (0.72 - 0.1)}
    )
    dear = compared(*two, buy=["rig=2000"], rent=["cloud=2.88"], electricity=2)
    assert dear.break_evens[0].hours is None and dear.cost_tables()[1].rows[0][-1] == "never"


def test_a_difference_within_the_noise_names_no_best(two, tmp_path):
    write_run(tmp_path / "twin", {"compute": [load(7.9e5)]})
    assert [row[4] for row in compared(two[1], tmp_path / "twin").rate_tables()[0].rows] == ["1", "≈ 1 (0.949–1.03)"]


def test_every_price_has_its_interval(two):
    found = compared(*two, buy=["rig=2000"], rent=["cloud=2.88"])
    assert found.costs[1].interval == pytest.approx((1e-3 / 1.02, 1e-3 / 0.98))
    assert found.break_evens[0].interval == pytest.approx((2000 / 0.72 * 0.98 / 1.02, 2000 / 0.72 * 1.02 / 0.98))
    assert found.cost_tables()[0].rows[1][-1] == "0.00100 (0.000980–0.00102)"
    # An hour's electricity now costs as much as renting its work, within the noise.
    close = compared(*two, buy=["rig=2000"], rent=["cloud=2.88"], electricity=1.43)
    assert not close.break_evens and "too uncertain to say when buying rig beats renting cloud" in close.warnings[0]


@pytest.mark.parametrize(
    ("rates", "cause"),
    [
        (disturbed(9e5), "other programs took 60% of the GPU"),
        ([9e5], "it was timed only 1 time"),
        ([2e5, 16e5] * 5, "its rate did not settle"),
    ],
)
def test_no_ratio_and_no_price_rests_on_a_noisy_rate(rates, cause, two, tmp_path):
    write_run(tmp_path / "laptop", {"compute": [load(rates)]})
    found = compared(*two, tmp_path / "laptop", buy=["laptop=900"], rent=["cloud=2", "laptop=1"])
    assert [row[4] for row in found.rate_tables()[0].rows] == ["0.250× (0.240–0.260)", "1", "noisy"]
    assert [cost.machine for cost in found.costs] == ["cloud"] and not found.break_evens
    (warning,) = found.warnings
    assert warning.startswith(f"In compute: laptop gets no ratio and no price, because {cause}")
    assert json.loads(json.dumps(found.document(), allow_nan=False))["workloads"][0]["entries"][2]["noisy"]


def test_unlike_runs_are_warned_of_and_unlike_networks_kept_apart(tmp_path):
    write_run(tmp_path / "a/run", {name: [load(1e5)] for name in ("compute", "memory", "launch")})
    others = {
        "compute": [load(1e5, {"watts": None}, precision="fp32")],
        "memory": [load(1e5, precision="fp32", network="mlp 4-2")],
    }
    write_run(tmp_path / "b/run", others, versions={"jax": "0.10.2"}, seconds=400, cores=1, fill=0.9, cpu_quota=0.5)
    a, b = (str(tmp_path / name / "run") for name in "ab")
    found = compared(Path(a), Path(b) / LOG, buy=[f"{a}=1", f"{b}/{LOG}=1"], electricity=1)
    assert [warning.replace(f"{b}/{LOG}", "B").replace(a, "A") for warning in found.warnings] == [
        "The version of jax differs: 0.11.2 on A; 0.10.2 on B.",
        "The time of a workload differs: 13.3333 s on A; 200 s on B.",
        "The filled share of memory differs: 0% on A; 90% on B.",
        "B was kept to 1 of its 16 cores.",
        "B ran under a CPU quota of 0.5 cores.",
        "In compute, memory: the precision differs: bf16 on A; fp32 on B.",
        "In memory: the network differs: mlp 8-2 on A; mlp 4-2 on B.",
        "In launch: B has no result.",
        "The power of B is unknown, so its cost leaves electricity out.",
    ]
    assert [len(workload.entries) for workload in found.workloads] == [2, 1, 1, 1]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"buy": ["1500"]}, "such as rig=1499.50"),
        ({"buy": ["rig=1,500"]}, "no currency or comma"),
        ({"rent": ["rig=nan"]}, "a price above 0"),
        ({"rent": ["rig=0"]}, "a price above 0"),
        ({"rent": ["rgi=1"]}, "the machines are rig, cloud"),
        ({"buy": ["rig=1", "rig=2"]}, "two prices for rig"),
        ({"electricity": float("nan")}, "--electricity must be"),
        ({"hours": 0}, "--hours must be"),
    ],
)
def test_a_wrong_price_is_named(options, cause, two):
    with pytest.raises(HandgradError, match=cause):
        compared(*two, **options)


@pytest.mark.exhaustive
def test_the_command_keeps_an_earlier_page_and_gives_a_failed_machine_no_price(two, tmp_path):
    arguments = "compare", "rig", "cloud/", "--buy", "rig=2000", "--rent", "cloud/=2"
    done = cli(*arguments, cwd=tmp_path)
    assert done.returncode == 0 and "When buying becomes cheaper" in done.stdout, done.stderr
    first = (tmp_path / "comparison/compare.html").read_text()
    with (two[0] / LOG).open("a") as log:
        print(
            json.dumps({"format_version": 1, "kind": "failure", **asdict(Failure("compute", "card 1", "NaN"))}),
            file=log,
        )
    done = cli(*arguments, "--json", cwd=tmp_path)
    report = json.loads(done.stdout)
    assert (done.returncode, report["passed"], report["break_even"]) == (1, False, [])
    assert [cost["machine"] for cost in report["costs"]] == ["cloud"] and "card 1" in report["warnings"][0]
    assert (tmp_path / "comparison/earlier-1/compare.html").read_text() == first
    for wrong, cause in (("absent", "name the --out folder of handgrad stress"), ("./rig/stress.jsonl", "named twice")):
        done = cli("compare", "rig", wrong, cwd=tmp_path)
        assert (done.returncode, done.stdout) == (2, "") and cause in done.stderr


@pytest.mark.parametrize("name", ["compare", pytest.param("stress", marks=pytest.mark.exhaustive)])
def test_a_browser_shows_the_page_alone_and_names_stay_text(name, tmp_path):
    workload, folder = f"$\\x$ {HOSTILE}", tmp_path / "<img src=x onerror=alert(1)> $\\frac$ =кот"
    log = write_run(folder, {workload: [load(7e5, network=HOSTILE)] * 2}, fewer={1: 7e5}, versions={HOSTILE: HOSTILE})
    shutil.copytree(SAMPLE, tmp_path / "sample")
    files = (
        page.files(log) if name == "stress" else compared(folder, tmp_path / "sample", buy=[f"{folder.name}=9"]).files()
    )
    (tmp_path / "page.html").write_bytes(files[f"{name}.html"])
    shown = in_browser(tmp_path / "page.html", tmp_path)
    widths = next(attrs["id"] for tag, attrs in shown.tags if tag == "body").split(",")
    assert len(widths) == sum(file.endswith(".png") for file in files) and all(int(width) > 500 for width in widths)
    assert all(attrs.get("src", "data:").startswith("data:") for _, attrs in shown.tags)
    assert workload in shown.texts and "taken" not in shown.texts and (name == "stress" or folder.name in shown.texts)
