"""Running a sweep: failures, resuming, folders and machines."""

import csv
import dataclasses
import io
import json
import os
import signal

import psutil
import pytest

import handgrad
from bench.running_sweeps import assert_took_turns, await_records, start
from handgrad.bench.config import Cell
from handgrad.bench.pool import no_progress
from handgrad.bench.sweep import job
from handgrad.bench.sweep.results import as_csv, read_results
from handgrad.bench.sweep.run import Site, run_sweep
from handgrad.bench.timing.sampling import check_and_prepare
from handgrad.bench.timing.timer import Entrant, Timer, workers_of
from handgrad.errors import DoesNotFitError
from handgrad.report import sweep_summary as summary
from handgrad.system.folders import alone_in
from handgrad.system.hardware.contention import Contention
from handgrad.system.hardware.host import allowed_cores
from handgrad.system.storage import as_lines
from project import TESTS
from support import cli

SAMPLES = TESTS / "samples/format-1"


def cell(batch, threads=1):
    return Cell("7", 16, None, batch, "numpy", "cpu", "fp32", threads)


def misbehave(cell, workload):
    """The batch chooses how."""
    if cell.batch == 2 and not os.environ.setdefault("IS_USED", ""):
        return {"reason": "in a fresh worker"}, check_and_prepare(cell, workload)[1]
    os.environ["IS_USED"] = "yes"
    if cell.batch in (2, 3):
        raise DoesNotFitError("no room")
    if cell.batch == 5:
        os.kill(os.getpid(), signal.SIGKILL)
    if cell.batch == 7:
        workload.checked.reference.values["loss"] = workload.checked.reference.values["loss"] * 2
    fields, sample = check_and_prepare(cell, workload)
    return fields | {"reason": f"{os.getpid()} on {allowed_cores()}"}, sample


@pytest.fixture
def timer(monkeypatch):
    """Its references are computed in this process, which has the libraries loaded already."""
    with Timer() as timer:
        monkeypatch.setattr(timer.reference_worker, "call", lambda function, *args: function(*args))
        timer.ceilings = lambda *_: None
        yield timer


@pytest.mark.exhaustive
def test_every_kind_of_failure_is_a_record_and_the_sweep_goes_on(timer, monkeypatch):
    monkeypatch.setattr(job, "check_and_prepare", misbehave)
    records = [job.run_case(timer, [cell(batch)])[0] for batch in (1, 8, 2, 3, 5, 7, 2**31 - 1)]
    assert [r.status for r in records] == ["ok"] * 3 + ["oom"] + ["failed"] * 2 + ["oom"]
    causes = [f" on {allowed_cores()[:1]}"] * 2 + ["fresh", "no room", "signal 9", "off by", "GiB"]
    assert all(cause in record.reason for cause, record in zip(causes, records, strict=True))
    assert records[0].reason == records[1].reason, "the worker is reused"


@pytest.mark.parametrize("backend", ["numpy", "torch"])
def test_no_back_end_is_its_own_reference(backend, timer):
    exact = dataclasses.replace(cell(9), backend=backend, precision="fp64")
    assert 0 < check_and_prepare(exact, timer.workload(exact, exact.reference))[0]["max_error"] < 1e-12


def test_the_cells_of_a_case_take_turns_and_cases_with_the_same_workers_come_together():
    cells = [
        dataclasses.replace(cell(batch, threads), backend=backend, precision=precision)
        for backend, precision in [("numpy", "fp32"), ("numpy", "fp64"), ("torch", "fp32")]
        for batch in (1, 2)
        for threads in (1, 2)
    ]
    assert job.cases_of(cells) == [cells[first::4] for first in (0, 2, 1, 3)]


def test_cases_are_joined_while_there_are_cores_and_memory_for_them(monkeypatch):
    cases = [[cell(batch, threads)] for threads in (4, 8) for batch in (1, 2, 3, 4)]
    assert list(map(len, job.joined(cases))) == [3, 1, 4]
    monkeypatch.setattr(job, "free_memory", lambda: 0)
    assert job.joined(cases) == cases


def compiling_job(cell):
    """Its process's number stands for the time of its first call."""
    import jax

    x, events = jax.numpy.ones(3), []
    jax.monitoring.register_event_listener(lambda name, **_: events.append(name))
    jax.jit(lambda x: cell.batch + x)(x)
    fields = {"was_cached": "/jax/compilation_cache/cache_hits" in events, "first_call_ms": os.getpid()}
    return fields, lambda count: {"process": os.getpid(), "step_ms": [1.0] * count}


def failing_job(cell):
    def sample(count):
        return {"process": os.getpid(), "step_ms": [1 / (cell.batch - 1)] * count}

    return {}, sample


def test_cells_that_lose_their_process_are_timed_together_again(timer):
    entrants = [Entrant(cell(batch), timer.worker_for(cell(batch)), failing_job, tuple) for batch in (2, 1, 3)]
    one, failed, other = timer.time_in_turns(entrants).values()
    assert "ZeroDivisionError" in failed["reason"] and one["process"] == other["process"]


def wide_entrants(timer, backend, batches):
    cells = [dataclasses.replace(cell(batch, threads=4), backend=backend) for batch in batches]
    return timer.with_helpers([Entrant(each, timer.worker_for(each), compiling_job, tuple) for each in cells])


def test_only_a_back_end_that_compiles_gets_helpers(timer, monkeypatch):
    monkeypatch.setattr("handgrad.bench.timing.timer.cpu_count", lambda: 4)
    assert [len(workers_of(*wide_entrants(timer, name, range(1, 6)))) for name in ("jax", "torch")] == [3, 1]


def test_helpers_compile_and_one_process_times_all_the_cells(monkeypatch):
    monkeypatch.setattr("handgrad.bench.timing.timer.cpu_count", lambda: 4)
    with Timer(at_once=4) as timer:
        first, *helped = timer.time_in_turns(wide_entrants(timer, "jax", (1, 2, 3)), side_by_side=True).values()
    assert [(each["process"], each["was_cached"]) for each in helped] == [(first["process"], True)] * 2
    assert not first["was_cached"] and len({each["first_call_ms"] for each in (first, *helped)}) == 3


def test_with_no_room_only_the_latest_workload_is_kept(timer):
    timer._room = 0
    first, again, _, later = (timer.workload(cell(batch), "numpy") for batch in (1, 1, 2, 1))
    assert first is again and first is not later


class Recorded:
    """A site that answers with a stored record."""

    def __init__(self, failing=(), **machine):
        self.record = dataclasses.replace(read_results(SAMPLES / "sweep")[0], **machine)
        self.failing, self.ran, self.notes = failing, [], []

    def run_all(self, cells):
        for each in cells:
            self.ran.append(each.batch)
            status = "failed" if each.batch in self.failing else "ok"
            yield dataclasses.replace(self.record, **vars(each), status=status, reason="кот" * (status != "ok"))

    def sweep(self, folder, batches, retry=False, mix=False, others=()):
        site = Site(False, [vars(each.record) for each in (self, *others)], 1, self.run_all)
        return run_sweep(list(map(cell, batches)), site, folder, retry, mix, self.notes.append, no_progress)


def test_a_file_cut_anywhere_resumes_with_nothing_lost_or_doubled(tmp_path):
    Recorded(failing=[1, 3]).sweep(tmp_path, [1, 2, 3])
    whole = (tmp_path / "results.jsonl").read_bytes()
    last = whole.rindex(b"\n", 0, -1) + 1
    for end in (last, last + 1, last + 30, whole.rindex("кот".encode()) + 1, len(whole) - 2, len(whole) - 1):
        (tmp_path / "results.jsonl").write_bytes(whole[:end])
        assert len(read_results(tmp_path)) == (3 if end == len(whole) - 1 else 2)
        records = (site := Recorded(failing=[3])).sweep(tmp_path, [1, 2, 3])
        assert site.ran == ([] if end == len(whole) - 1 else [3])
        assert (tmp_path / "results.jsonl").read_bytes() == whole and len(summary.failures(records)) == 2


def test_a_changed_cell_is_run_and_a_failure_only_when_asked(tmp_path):
    Recorded(failing=[1, 2]).sweep(tmp_path, [1, 2, 3])
    records = (site := Recorded()).sweep(tmp_path, [2, 3, 4])
    assert site.ran == [4] and not summary.has_passed(records, False) and "1 cell of another grid" in site.notes[1]
    records = (site := Recorded()).sweep(tmp_path, [2, 3, 4], retry=True)
    assert site.ran == [2] and summary.has_passed(records, False)
    assert [(r.batch, r.status) for r in read_results(tmp_path)] == [(1, "failed"), (3, "ok"), (4, "ok"), (2, "ok")]
    assert [(r.batch, r.status) for r in read_results(tmp_path / "retried.jsonl")] == [(2, "failed")]
    assert not list(tmp_path.glob("earlier-*"))
    (tmp_path / "results.csv").write_text("my notes")
    Recorded().sweep(tmp_path, [3])
    assert (tmp_path / "earlier-1/results.csv").read_text() == "my notes"


def test_a_noisy_cell_passes_is_marked_and_runs_again_when_asked(tmp_path):
    noise = {"noisy": True, "disturbed_samples": 10, "contention": Contention(1, 2, programs=1)}
    assert summary.has_passed(Recorded(**noise).sweep(tmp_path, [1]), True)
    Recorded(noisy=False).sweep(tmp_path, [1, 2])
    frame = handgrad.load_results(tmp_path)
    assert handgrad.load_results(tmp_path / "results.csv").equals(frame)
    assert list(frame[~frame.noisy].batch) == [2] and frame["contention.programs"][0] == 1
    (site := Recorded(noisy=False)).sweep(tmp_path, [1, 2], retry=True)
    assert site.ran == [1] and read_results(tmp_path / "retried.jsonl")[0].contention == noise["contention"]


@pytest.mark.parametrize(("field", "key"), [("hardware", "gpu"), ("hardware", "cpu"), ("versions", "torch")])
def test_machines_mix_only_when_asked(field, key, tmp_path):
    first = Recorded()
    first.sweep(tmp_path, [1])
    second = Recorded(**{field: getattr(first.record, field) | {key: "other"}})
    with pytest.raises(handgrad.HandgradError, match=f"another machine.*{key}: .* against other"):
        second.sweep(tmp_path, [1, 2])
    with pytest.raises(handgrad.HandgradError, match="machines differ"):
        first.sweep(tmp_path, [1, 2], others=[second])
    assert second.ran == [] and len(second.sweep(tmp_path, [1, 2], mix=True)) == 2


def test_a_folder_that_is_not_ours_is_left_alone(tmp_path):
    with alone_in(tmp_path, "sweep"), pytest.raises(handgrad.HandgradError, match="another sweep is writing"):
        Recorded().sweep(tmp_path, [1])
    for content, cause in [((SAMPLES / "results.jsonl").read_bytes(), "not from a sweep"), (b"my notes", "line 1")]:
        (tmp_path / "results.jsonl").write_bytes(content)
        with pytest.raises(handgrad.HandgradError, match=cause):
            Recorded().sweep(tmp_path, [1])
        assert (tmp_path / "results.jsonl").read_bytes() == content


def test_a_skipped_cell_is_tried_again(tmp_path):
    (tmp_path / "results.jsonl").write_text(
        as_lines([dataclasses.replace(Recorded().record, **vars(cell(1)), status="skipped")])
    )
    Recorded().sweep(tmp_path, [1])
    assert [record.status for record in read_results(tmp_path)] == ["ok"]


def test_a_rate_above_the_peak_is_flagged():
    record = Recorded().record
    fast = dataclasses.replace(record, step_ms=[300 * record.step_flops / record.ceilings["flops_per_second"]] * 10)
    assert summary.has_passed([record], True) and not summary.has_passed([fast], True)
    assert "not to be trusted" in summary.failures([fast])[0]
    assert not dataclasses.replace(fast, ceilings=fast.ceilings | {"noisy": 1}).has_failed


def test_the_frame(tmp_path):
    frame = handgrad.load_results(str(SAMPLES / "sweep"))
    stored = [json.loads(line) for line in (SAMPLES / "sweep/results.jsonl").read_text().splitlines()]
    assert list(frame.status) == [fields["status"] for fields in stored] and frame.network[0] == "7"
    assert (frame.step_ms[0], frame["hardware.cpu"][0]) == (stored[0]["step_ms"], stored[0]["hardware"]["cpu"])
    assert list(frame.step_median_ms.isna()) == list(frame.status != "ok")
    assert len(handgrad.load_results(SAMPLES)) == 13, "a report's folder"
    with pytest.raises(handgrad.HandgradError, match="cannot read"):
        handgrad.load_results(tmp_path)


def test_text_stays_text_in_a_spreadsheet():
    guarded = ["=1+1", "+x", "-2", "@SUM(A1)", " =cmd", "\tx", "12-10-10", "64-10", "2.4.6", "9.0", "007", "1e5"]
    plain = ["7", "784-256-10", 'кот, "пёс"\nи', "a=b"]
    records = [dataclasses.replace(Recorded().record, reason=text) for text in guarded + plain]
    rows = list(csv.DictReader(io.StringIO(as_csv(records).decode("utf-8-sig"), newline="")))
    assert [row["reason"] for row in rows] == [f"'{text}" for text in guarded] + plain
    assert [float(rows[0][f"step_ms.{k}"]) for k in range(1, 11)] == records[0].step_ms


@pytest.mark.exhaustive
@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT])
def test_the_same_command_resumes(how, tmp_path):
    with start(tmp_path) as first:
        await_records(first, tmp_path / "sweep", 2)
        children = psutil.Process(first.pid).children(recursive=True)
        first.send_signal(how)
        assert "Traceback" not in first.communicate()[1] and first.returncode in (130, -9)
    assert all(child.status() == psutil.STATUS_ZOMBIE for child in psutil.wait_procs(children, timeout=10)[1])
    kept = read_results(tmp_path / "sweep")
    with start(tmp_path, "--json") as second:
        printed, progress = second.communicate()
    records = read_results(tmp_path / "sweep")
    assert second.returncode == 0 and " left; " in progress and records[: len(kept)] == kept
    assert [(record.batch, record.status) for record in records] == [(batch, "ok") for batch in range(1, 7)]
    assert as_lines(records).splitlines() == [json.dumps(fields) for fields in json.loads(printed)["results"]]


@pytest.mark.exhaustive
def test_two_sweeps_take_turns_on_one_machine(tmp_path):
    with start(tmp_path, "--out", "a") as one, start(tmp_path, "--out", "b") as other:
        assert "take turns" in one.communicate()[1] + other.communicate()[1]
    a, b = read_results(tmp_path / "a"), read_results(tmp_path / "b")
    assert_took_turns(a + b)
    assert max(a[0].started, b[0].started) < min(a[-1].started, b[-1].started), "neither waits for all of the other"


@pytest.mark.gpu
def test_a_sweep_on_the_gpu(tmp_path):
    (tmp_path / "a.yaml").write_text("{network: 7, n: 64, batch: [8, 24], backend: [triton, torch], precision: bf16}")
    done = cli("sweep", "a.yaml", cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    records = read_results(tmp_path / "sweep")
    assert [(r.device, r.status, bool(r.card and r.ceilings)) for r in records] == [("gpu", "ok", True)] * 4
