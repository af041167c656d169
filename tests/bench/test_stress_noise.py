"""No verdict, scaling ratio or price of `stress` rests on what other programs took, or on too few timings."""

import contextlib
import json
from types import SimpleNamespace

import pytest

from busy import other_programs
from described_runs import BUSY, disturbed, load, write_run
from handgrad.bench.stress import job
from handgrad.bench.stress.devices import choose_places
from handgrad.bench.stress.log import LOG, Checks, Controls, LogWriter, Setup, read_log
from handgrad.bench.stress.request import OWN, Request
from handgrad.bench.stress.watch import disturbs
from handgrad.bench.timing import locks
from handgrad.report.stress import page, summary
from handgrad.system.hardware.contention import Contention
from handgrad.system.hardware.host import allowed_cores
from support import cli_in_process


def document_of(log):
    return json.loads(json.dumps(summary.document(log), allow_nan=False))


@pytest.mark.exhaustive
def test_real_busy_programs_are_named_and_nothing_rests_on_their_run(tmp_path, monkeypatch):
    class Disturbed(LogWriter):
        def add(self, record):
            super().add(record)
            if isinstance(record, Setup) and all(trial.setup for trial in self.trials):
                programs.enter_context(other_programs(places[0].cores * 6))
                self.loaded_from = self.now
            elif isinstance(record, Checks):
                programs.close()

    monkeypatch.setattr(job, "CONTROLS", ())  # they take seconds, and no verdict will need them
    request, places = Request(1, [OWN], {"network": "8-2", "batch": 32}), choose_places(None, None, 2, 1, None)
    with contextlib.ExitStack() as programs:
        written = Disturbed(tmp_path / LOG, job.header_of(request, places))
        job.stress(request, places, written, lambda *_: None)
    log = read_log(tmp_path)
    report = document_of(log)
    assert report["passed"] and max(t.full_load[-1].time for t in log.trials) - written.loaded_from > 1.4, "it retook"
    for result in report["results"]:
        assert (result["bottleneck"], result["noisy"], result["interval"]) == ("unknown", True, None)
        assert result["contention"]["programs"] > 0.3 and "other programs took" in result["evidence"][0]
    assert [(stage["speed_up"], stage["kept"]) for stage in report["scaling"][OWN]] == [(None, None)] * 2
    done = cli_in_process("compare", tmp_path, "--rent", f"{tmp_path}=1", "--json", cwd=tmp_path)
    compared = json.loads(done.stdout)
    assert compared["costs"] == [] and any("no price, because other programs" in told for told in compared["warnings"])


def test_disturbed_stretches_are_left_out_once_enough_have_been_retaken(tmp_path):
    runs = {"enough": [load(disturbed(2e5, 9) + [7e5] * 5)], "too few": [load(disturbed(2e5, 9) + [7e5] * 4)]}
    enough, too_few = document_of(write_run(tmp_path, runs))["results"]
    assert (enough["bottleneck"], enough["samples_per_second"], enough["noisy"]) == ("arithmetic", 7e5, False)
    assert "In 9 of the 14 timings, other programs took 60% of the GPU, so those are left out." in enough["evidence"]
    assert (too_few["bottleneck"], too_few["noisy"], too_few["joules_per_sample"]) == ("unknown", True, None)


def test_one_sample_gives_no_spread_and_no_verdict(tmp_path):
    log = write_run(tmp_path, {"a": [load([1508])]})
    assert summary.verdict_table(log).rows[0][2:5] == ["no verdict", "1,508", "unknown"]
    (result,) = document_of(log)["results"]
    assert result["spread"] is None and "more --seconds" in result["evidence"][0]


def test_one_gpu_does_not_come_out_faster_than_two_that_were_disturbed(tmp_path):
    log = write_run(tmp_path, {"a": [load(disturbed(1e5))] * 2, "b": [load(7e5)] * 2}, fewer={1: 7.6e5})
    table, _, causes = summary.scaling(log)[:3]
    assert [row[3] for row in table.rows] == ["1", "noisy", "1", "1.84× (1.77–1.92)"]
    assert causes.items[0].startswith("a with 2 workers has no rate, because other programs took 60% of the GPU")
    assert [capacity is None for capacity in document_of(log)["host_can_feed"].values()] == [True, False]
    assert "stress-scaling.png" in page.files(log)


@pytest.mark.parametrize(
    ("controls", "words"),
    [
        ({"samples": {"flops_per_second": [75e13] * 5}, "disturbed": {"flops_per_second": BUSY}}, "60% of the GPU"),
        ({"samples": {"flops_per_second": [3e14, 75e13, 75e13, 75e13, 9e14]}}, "its timings did not settle"),
        ({"samples": {"empty_step_seconds": [1.2e-3] * 3 + [1.4e-3] * 2}}, "cannot be told apart"),
    ],
)
def test_no_verdict_rests_on_a_noisy_control(controls, words, tmp_path):
    (result,) = document_of(write_run(tmp_path, {"a": [load(7e5, None, controls)]}))["results"]
    assert result["bottleneck"] == "unknown" and words in " ".join(result["evidence"])


def test_a_control_keeps_only_its_quiet_tries():
    member = SimpleNamespace(controls=Controls("a", "card 0"))
    tries = [([1] * 5, BUSY), ([5, 9, 9, 9, 9], None), ([1] * 5, BUSY), ([9] * 5, None)]
    assert [job._Member.add_control(member, "fed_rate", *each) for each in tries] == [False, False, False, True]
    assert (member.controls.fed_rate, member.controls.disturbed) == (9, {})
    assert sorted(member.controls.samples["fed_rate"]) == [5] + [9] * 9


def test_a_stage_goes_on_only_while_it_must_and_within_its_limit(monkeypatch):
    def seconds_under_load(seconds, settles_at):
        clock.monotonic = lambda: now
        now = 0
        stage = job._Stage(seconds)
        while not stage.is_over:
            now += 1
            stage.extend(now < settles_at)
        return now

    monkeypatch.setattr(job, "time", clock := SimpleNamespace())
    assert [seconds_under_load(*case) for case in ((10, 5), (10, 14), (10, 99), (600, 9999))] == [10, 14, 20, 630]


@pytest.mark.parametrize(
    ("taken", "is_card", "cores_busy", "expected"),
    [
        (Contention(1, 16, 4, gpu=0), True, 0.4, False),
        (Contention(1, 16, 4, gpu=0), True, 1.0, True),  # the loader has none to spare
        (Contention(1, 16, 0, gpu=0.3), True, 0.1, True),
        (Contention(1, 2, 1), False, 1.0, True),
        (Contention(1, 2, 0, throttled=1), False, 0.5, False),
    ],
)
def test_what_counts_as_a_disturbance(taken, is_card, cores_busy, expected):
    assert disturbs(taken, is_card, cores_busy) == expected


@pytest.mark.parametrize("command", ["stress --workers 1", "doctor --backends numpy"])
def test_a_command_that_loads_the_machine_waits_for_one_that_times(command, tmp_path, monkeypatch):
    def give_up(text):
        raise OSError(text)

    monkeypatch.setenv("HANDGRAD_LOCKS", str(tmp_path))
    for module in ("stress_compare", "doctor_memory"):
        monkeypatch.setattr(f"handgrad.cli.{module}.note", give_up)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    with locks.alone_on(allowed_cores()[:1], [], print):
        done = cli_in_process(*command.split(), cwd=tmp_path)
    assert "Another job is timing" in done.stderr and not (tmp_path / "stress" / LOG).exists()
