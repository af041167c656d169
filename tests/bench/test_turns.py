"""Turns and retakes: on a simulated machine, whose load and clock the test sets, and beside real busy programs."""

import dataclasses
import functools
import itertools
import os
import re
import signal
import sys
import threading
import types

import pytest

import handgrad
from busy import other_programs
from handgrad.bench.check.schedule import Runner
from handgrad.bench.config import Cell
from handgrad.bench.timing import timer as timer_module
from handgrad.bench.timing import turns
from handgrad.bench.timing.bench import run_bench
from handgrad.bench.timing.timer import Entrant, Timer
from handgrad.bench.timing.turns import Job, TurnTaker
from handgrad.errors import DoesNotFitError, WrongResultError
from handgrad.report.assignment.job import write_report
from handgrad.system.hardware.contention import Contention
from handgrad.system.hardware.host import allowed_cores
from support import build, python


class Machine:
    """A turn takes 0.1 s. While `load(now)` other programs run, a sample is ten times too long."""

    def __init__(self, monkeypatch, load=lambda now: 0, throttled=0):
        self.now, self.load, self.throttled, self.order = 0.0, load, throttled, []
        monkeypatch.setattr(turns, "time", types.SimpleNamespace(monotonic=lambda: self.now, sleep=self.sleep))
        self.taker = TurnTaker(self, [0, 1])

    def sleep(self, seconds):
        self.now += seconds

    def lap(self, cores):
        return Contention(0.1, len(cores), self.load(self.now), throttled=self.throttled)

    def await_rest(self):
        pass

    def job(self, name, times):
        def sample(count):
            self.order.append(name)
            self.sleep(0.1)
            if (ms := next(times)) is None:
                raise DoesNotFitError("no room")
            calls = {"step": len(self.order)}
            return {"step_ms": [ms * (10 if self.load(self.now) else 1)] * count, "calls_per_sample": calls}

        return Job("cpu", 2, sample)

    def time(self, **times):
        return self.taker.take_turns({name: self.job(name, itertools.cycle(ms)) for name, ms in times.items()})


def noise_of(fields):
    return fields["noisy"], fields["disturbed_samples"], fields["retaken_samples"]


def test_on_a_quiet_machine_nothing_is_retaken_and_a_late_failure_drops_the_samples(monkeypatch):
    taken = (machine := Machine(monkeypatch)).time(a=[20, 21, 22, 23, 24], b=[1, None])
    assert "".join(machine.order) == "ababaaa" and machine.now == pytest.approx(0.7)
    assert taken["a"]["step_ms"] == [20, 20, 21, 21, 22, 22, 23, 23, 24, 24]
    assert taken["a"]["calls_per_sample"] == {"step": 1} and noise_of(taken["a"]) == (False, 0, 0)
    assert taken["b"] == {"status": "oom", "reason": "no room"}


@pytest.mark.parametrize("outlier", [9, 0.1])
def test_an_unsteady_turn_is_retaken_in_its_place_whether_slow_or_fast(outlier, monkeypatch):
    taken = (machine := Machine(monkeypatch)).time(a=[1, outlier, 1, 1, 1, 1.1], b=[2])
    assert "".join(machine.order) == "ab" * 5 + "a" and noise_of(taken["a"]) == (False, 0, 2)
    assert taken["a"]["step_ms"] == [1, 1, 1.1, 1.1, *[1] * 6]


def test_samples_that_never_settle_are_noisy_after_a_few_retakes(monkeypatch):
    assert noise_of(Machine(monkeypatch).time(a=[1, 2, 4, 8])["a"]) == (True, 0, 6)


def test_a_burst_over_all_the_turns_is_waited_out(monkeypatch):
    taken = Machine(monkeypatch, lambda now: 2 * (0 < now < 3)).time(a=[1], b=[2])
    assert [(each["step_ms"], *noise_of(each)) for each in taken.values()] == [
        ([ms] * 10, False, 0, 10) for ms in (1, 2)
    ]
    assert taken["a"]["contention"].programs == 0


def test_a_load_that_stays_is_waited_for_only_once(monkeypatch):
    machine = Machine(monkeypatch, lambda now: 1)
    for _ in range(20):
        assert noise_of(machine.time(a=[1])["a"]) == (True, 10, 0)
    assert machine.now < 20 * 0.5 + 5


def test_retakes_add_at_most_half_to_a_run_and_five_seconds(monkeypatch):
    machine = Machine(monkeypatch, lambda now: now % 3 > 0.25)
    for _ in range(40):
        machine.time(a=[1], b=[1])
    assert 40 + 10 < machine.now < 1.5 * 40 + 5.5


def test_a_quota_that_pauses_every_turn_is_not_waited_for(monkeypatch):
    machine = Machine(monkeypatch, throttled=1)
    assert noise_of(machine.time(a=[1])["a"]) == (True, 10, 0) and machine.now == pytest.approx(0.5)


@pytest.mark.parametrize(("end", "ms", "is_disturbed"), [(2, 1, False), (99, 10, True)])
def test_a_measurement_without_turns_is_repeated_once(end, ms, is_disturbed, monkeypatch):
    machine = Machine(monkeypatch, lambda now: 0 < now < end)
    fields, found = machine.taker.take_once(machine.job("a", itertools.repeat(1)))
    assert (fields["step_ms"], found) == ([ms], is_disturbed)


def logged(cell, log, fault):
    """Writes its batch for each turn. A fault strikes the first time only."""
    if fault and not (mark := log.with_name("struck")).exists():
        mark.touch()
        if fault == "killed":
            os.kill(os.getpid(), signal.SIGKILL)
        raise fault("at first")

    def sample(count):
        with log.open("a") as file:
            file.write(str(cell.batch))
        return {"step_ms": [1.0] * count}

    return {}, sample


@pytest.mark.parametrize(
    ("room", "fault", "order"),
    [
        ([1, 1, 1], None, "123" * 5),
        ([1, 1, 0, 1], None, "12" * 5 + "33333"),
        ([1, 1, 1], DoesNotFitError, "13" * 5 + "22222"),
        pytest.param([1, 1, 1, 1], "killed", "33333" + "22222" + "11111", marks=pytest.mark.exhaustive),
        ([1, 1, 1], WrongResultError, "13" * 5),
    ],
)
@pytest.mark.exhaustive
def test_contenders_that_do_not_fit_together_are_timed_apart(room, fault, order, tmp_path, monkeypatch):
    """All share one worker. A wrong result gets no second chance."""
    monkeypatch.setattr(timer_module, "free_memory", lambda: 2**40 * next(free))
    monkeypatch.setattr(Contention, "disturbs", lambda *_: False)
    free, cell = iter([1, *room]), Cell("7", 16, None, 1, "numpy", "cpu", "fp32", 1)
    with Timer() as timer:
        entrants = []
        for batch in (1, 2, 3):
            arguments = functools.partial(tuple, [tmp_path / "log", fault if batch == 2 else None])
            entrants.append(Entrant(dataclasses.replace(cell, batch=batch), timer.worker_for(cell), logged, arguments))
        timed = timer.time_in_turns(entrants)
    assert (tmp_path / "log").read_text() == order
    assert [timed[each]["status"] == "ok" for each in entrants] == [batch in order for batch in "123"]


@pytest.mark.parametrize(("free", "started"), [(2**40, 1), (3 * 2**29, 0)])
def test_a_contender_starts_during_other_work_only_if_half_the_memory_holds_it(free, started, monkeypatch):
    """It is not prepared then, since its first call is timed."""
    monkeypatch.setattr(timer_module, "free_memory", lambda: free)
    cell, starts = Cell("7", 16, None, 1, "numpy", "cpu", "fp32", 1), threading.Semaphore(0)
    with Timer() as timer:
        entrant = Entrant(cell, timer.worker_for(cell), logged, starts.release)
        with timer.starting([entrant]):
            assert all(starts.acquire(timeout=60) for _ in range(started))
        assert not starts.acquire(blocking=False) and not entrant.worker.is_running


ON_A_GPU = """
import dataclasses, pathlib, sys
from bench.test_turns import Cell, Entrant, Timer, logged, turns
turns._PATIENCE_SECONDS = 0
log, small = pathlib.Path(sys.argv[1]), Cell("7", 16, None, 1, "torch", "gpu", "fp32", 1)
with Timer() as timer:
    entrant = Entrant(small, timer.worker_for(small), logged, lambda: (log, None))
    fields = timer.time_in_turns([entrant])[entrant]
    print(fields["noisy"], fields["contention"].gpu, timer._has_room(entrant))
    sys.modules[Timer.__module__].free_memory = lambda: 2**50
    print(timer._has_room(dataclasses.replace(entrant, cell=dataclasses.replace(small, batch=2**26))))
"""


@pytest.mark.exhaustive
def test_the_gpus_other_users_and_its_memory_count(described, tmp_path):
    """The GPU of tests/described_driver has 8 GiB, and the large batch takes 4 GiB for each copy."""
    (users := tmp_path / "users").write_text(f"{2**23} 40")
    settings = described("T4:75") | {"DESCRIBED_USERS": str(users), "PYTHONPATH": os.pathsep.join(sys.path)}
    done = python("-c", ON_A_GPU, tmp_path / "log", env=os.environ | settings)
    noisy, share, *fits = done.stdout.split() or [done.stderr] * 2
    assert (noisy, fits) == ("True", ["True", "False"]) and float(share) == pytest.approx(0.4)


@pytest.mark.exhaustive
def test_a_report_beside_busy_programs_names_them_and_gives_no_ratio(tmp_path):
    with other_programs(allowed_cores()[::2]):
        records = run_bench(build("7"), 8, [Runner(name, "cpu", "fp32") for name in ("numpy", "torch")], 600)
    if records[0].contention.programs is None:
        pytest.skip("this system does not count the cores' time")
    assert all(record.noisy and record.is_disturbed and len(record.step_ms) == 10 for record in records)
    write_report(build("7"), [], records, tmp_path)
    page = (tmp_path / "report.md").read_text()
    assert "no step is called the fastest" in page and re.search(r"other programs took \d+% of the cores", page)
    assert re.search(r"\| numpy \| CPU fp32, noisy (\| [\d.,]+ ){3}\| noisy \|", page) and "times as fast" not in page
    assert handgrad.load_results(tmp_path).noisy.all()
