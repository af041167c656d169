"""`explain` and its probes, on the real back ends."""

import dataclasses
import json
import os
import time

import pytest

from handgrad.bench.check.schedule import Runner
from handgrad.bench.config import Cell
from handgrad.bench.pool import no_progress
from handgrad.bench.sweep.results import read_results
from handgrad.bench.timing.bench import time_runners
from handgrad.bench.timing.measure import make_workload
from handgrad.bench.timing.profiles.operations import Matmul
from handgrad.bench.timing.record import machine_fields
from handgrad.errors import WrongResultError
from handgrad.report.paradoxes import controls, job, methods, page, probes
from handgrad.report.paradoxes.finding import ParadoxFinding
from handgrad.system.hardware.contention import Contention
from handgrad.system.hardware.host import cpu_count
from handgrad.system.storage import as_lines, read_records
from project import TESTS
from support import NAMES, as_param, build, cli_in_process, exhaustive

SAMPLES = TESTS / "samples/format-1"
ANY_BACKEND = [
    (probes.as_recorded, "backward"),
    (methods.first_on_new_inputs, True),
    (methods.single_calls, False),
    (methods.feeding, True, True),
    (methods.on_many_copies, 3),
    (methods.passes_in_turn,),
]
MATMULS = (Matmul(5, 6, 7), Matmul(5, 6, 7, True, False), Matmul(5, 6, 7, False, True))
BY_BACKEND = {
    "numpy": [(methods.matmul_by, way, 5, 33) for way in ("ijk", "ikj")] + [(methods.matmuls_alone, MATMULS)],
    "cpp": [(methods.matmuls_alone, MATMULS)],
    "torch": [(methods.backward_to_x,), (methods.matmuls_alone, MATMULS), (methods.large_sum,)],
    "jax": [(methods.matmuls_alone, MATMULS, as_asked) for as_asked in (False, True)],
}
RUNNERS = [Runner(name, "cpu", "fp32") for name in ("numpy", "torch", "jax")]
RUNNERS += [Runner(name, "gpu", "fp16") for name in ("torch", "jax", "triton", "wmma")]


def fixture_of(runner):
    cell = Cell("2", 64, None, 8, **vars(runner), threads=1)
    return probes.Fixture(cell, make_workload(cell.net, cell.batch, cell.precision, "torch"))


@pytest.mark.parametrize("runner", [*map(as_param, RUNNERS), exhaustive(Runner("cpp", "cpu", "fp32"))])
def test_every_method_gives_samples(runner):
    fixture = fixture_of(runner)
    replays = [(methods.replayed, "step"), (methods.replayed, "backward")] * (runner == Runner("torch", "gpu", "fp16"))
    for method, *options in [*ANY_BACKEND, *replays, *BY_BACKEND.get(runner.backend, [])]:
        samples = method(fixture, *options)(2)
        assert len(samples) == 2 and min(samples) > 0, method.__name__


def test_a_probe_of_a_wrong_back_end_is_refused():
    fixture = fixture_of(RUNNERS[0])
    fixture.workload.checked.reference.values["w1"] *= 2
    for method, *options in ANY_BACKEND:
        with pytest.raises(WrongResultError):
            method(fixture, *options)


def test_one_call_is_timed_with_or_without_its_work(monkeypatch):
    fixture, clock = fixture_of(RUNNERS[0]), [0]
    fixture.phases = dataclasses.replace(fixture.phases, wait=lambda _: clock.append(clock[-1] + 20))
    monkeypatch.setattr(time, "perf_counter", lambda: clock[-1] / 1000)
    times = [fixture.one_call(lambda: clock.append(clock[-1] + 1), waits) for waits in (True, False)]
    assert times == pytest.approx([21, 1])


@pytest.mark.parametrize("name", NAMES)
def test_the_smallest_network_is_legal_and_has_the_same_parameters(name):
    net = build(name)
    cell = controls.smallest(Cell(net.name, net.n, net.sizes.get("m"), 9, "numpy", "cpu", "fp32", 1))
    assert list(cell.net.shapes) == list(net.shapes) and cell.net.parameter_count < 1000


def test_records_of_another_machine_are_refused(tmp_path):
    record = read_results(SAMPLES / "sweep")[0]
    (tmp_path / "results.jsonl").write_text(as_lines([dataclasses.replace(record, hardware={"cpu": "Z80"})]))
    done = cli_in_process("explain", tmp_path)
    assert done.returncode == 2 and "another machine" in done.stderr and "Z80" in done.stderr


def test_no_verdict_rests_on_disturbed_timings(monkeypatch):
    def time_in_turns(_, entrants, side_by_side):
        return {each: {"status": "ok", "ms": [1.0] * 10, "disturbed_samples": disturbed} for each in entrants}

    monkeypatch.setattr(job.Timer, "time_in_turns", time_in_turns)
    monkeypatch.setattr(job, "DEMONSTRATIONS", {})
    record, records = dataclasses.replace(read_results(SAMPLES / "sweep")[0], **machine_fields()), []
    for threads in (1, 2):
        times = {f"{phase}_ms": [threads * k] * 10 for k, phase in enumerate(("forward", "backward", "step"), start=1)}
        records.append(dataclasses.replace(record, threads=threads, **times))
    for disturbed, verdict in [(2, "not repeated"), (10, "noisy")]:  # noqa: B007
        (finding,) = job.investigate_here(records, 60, print, no_progress)
        assert finding.verdict == verdict
    assert "not judged, since other programs" in page.overview([finding], "en")[0].text
    disturbed, records = 0, [dataclasses.replace(record, disturbed_samples=10) for record in records]
    (finding,) = job.investigate_here(records, 60, print, no_progress)
    assert (finding.paradox, finding.verdict) == ("more-threads", "noisy")
    assert "×" not in str(page.as_one_section([finding], "en")[1])


def test_stored_findings_still_make_a_page():
    files = page.files(read_records(SAMPLES / "findings.jsonl", ParadoxFinding), "ru")
    assert '<html lang="ru">' in files["explain.html"].decode() and files["paradox-first-call.png"].startswith(
        b"\x89PNG"
    )


@pytest.mark.parametrize("runner", [exhaustive(Runner("jax", "cpu", "fp32")), as_param(Runner("jax", "gpu", "bf16"))])
def test_a_sweep_is_explained(runner, tmp_path, monkeypatch):
    """Which causes hold depends on the machine. That each surprise is profiled, tested and drawn does not."""
    monkeypatch.setattr(Contention, "disturbs", lambda *_: False)
    monkeypatch.setattr("handgrad.bench.timing.turns._MOST_RETAKES", 0)
    monkeypatch.setattr(job, "DEMONSTRATIONS", {"first-call": job.DEMONSTRATIONS["first-call"]})
    threads = cpu_count() if runner.device == "gpu" else 1  # with many, the controls compile in several workers
    stored = dataclasses.replace(read_results(SAMPLES / "sweep")[0], **machine_fields(), **vars(runner), n=64)

    def record(network, ms, first_call_ms):
        times = {"forward_ms": [ms] * 10, "backward_ms": [2 * ms] * 10, "step_ms": [3 * ms] * 10}
        return dataclasses.replace(stored, network=network, threads=threads, first_call_ms=first_call_ms, **times)

    (tmp_path / "results.jsonl").write_text(as_lines([record("64-63-16", 0.3, 1), record("64-64-16", 0.1, 200)]))
    done = cli_in_process("explain", tmp_path, "--json")
    odd, first = found = json.loads(done.stdout)["findings"]
    assert (done.returncode, odd["paradox"], first["cause"]) == (0, "odd-width", "set-up"), done.stdout
    assert any("63" in each["shape"] for each in odd["location"]["slow"])
    for finding in found:
        assert [trial["name"] for trial in finding["trials"][:2]] == ["seen", "again"]
        assert (tmp_path / f"explain/paradox-{finding['paradox']}.png").exists()


@pytest.mark.gpu
def test_a_paradox_is_tested_in_the_workers_that_took_the_records(monkeypatch):
    monkeypatch.setattr("handgrad.bench.timing.turns._PATIENCE_SECONDS", 0)
    monkeypatch.setattr(job, "DEMONSTRATIONS", {})
    runners = [Runner("torch", "gpu", precision) for precision in ("fp32", "fp64")]
    with job.Timer(at_once=2) as timer:
        records = time_runners(timer, build("7"), 8, runners)
        assert [record.status for record in records] == ["ok", "ok"], [record.reason for record in records]
        process = timer.worker_for(records[0].cell).call(os.getpid)
        times = {"forward_ms": [1.0] * 10, "backward_ms": [9.0] * 10, "step_ms": [10.0] * 10}
        odd = dataclasses.replace(records[0], disturbed_samples=0, **times)  # other tests share the GPU
        (finding,) = job.investigate_with(timer, [odd], print, no_progress)
        assert [trial["name"] for trial in finding.trials[:2]] == ["seen", "again"], finding.reason
        assert timer.worker_for(records[0].cell).call(os.getpid) == process
