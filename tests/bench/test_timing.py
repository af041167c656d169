import dataclasses
import itertools
import os
import platform
import resource
import signal
import time

import numpy as np
import pytest

from handgrad.backends import open_backend
from handgrad.bench.check.agreement import Reference
from handgrad.bench.check.bounds import draw_trial
from handgrad.bench.check.cases import draw_case
from handgrad.bench.check.schedule import Runner
from handgrad.bench.config import Cell
from handgrad.bench.timing import bench, clock, measure, sampling
from handgrad.errors import WrongResultError
from handgrad.system.hardware.host import own_memory
from handgrad.system.workers import Worker, job_environment
from support import build, default_runners, trial_for


class QueuedDevice:
    """Each call returns at once, and its work ends 20 ms after that of the last. The clock is simulated."""

    now = busy_until = 0.0

    def launch(self):
        self.now += 1e-5
        self.busy_until = max(self.busy_until, self.now) + 0.020
        return self.busy_until

    def wait(self, end):
        self.now = end


def test_the_work_is_timed_and_not_its_launch(monkeypatch):
    device = QueuedDevice()
    monkeypatch.setattr(clock.time, "perf_counter", lambda: device.now)
    samples, _ = clock.take_samples(device.launch, device.wait)
    assert samples == pytest.approx([20] * 10, rel=0.01)


def test_a_short_step_is_repeated_within_a_sample():
    samples, calls = clock.take_samples(lambda: None, lambda _: None)
    assert len(samples) == 10 and calls > 100


def test_an_interruption_while_the_calls_are_counted_does_not_shorten_later_samples(monkeypatch):
    now, lengths = [0.0], itertools.chain([0.05], itertools.repeat(0.001))
    monkeypatch.setattr(clock.time, "perf_counter", lambda: now[-1])
    repeated = clock.RepeatedCall(lambda: now.append(now[-1] + next(lengths)), lambda _: None)
    assert [repeated.take_samples(2)[1] for _ in range(2)] == pytest.approx([1, 20], abs=1)


def assert_phases_agree(name, runner):
    net = build(name)
    backend = open_backend(runner.backend, net, runner.precision, runner.device)
    assert measure.check_phases(backend, trial_for(net, 37, runner))["max_error"] < 1e-5


@pytest.mark.parametrize("name", ["2", "7"])
@pytest.mark.parametrize("runner", default_runners("numpy", "jax", "jax-autodiff", "torch"))
def test_what_is_timed_gives_the_right_gradients(name, runner):
    assert_phases_agree(name, runner)


@pytest.mark.exhaustive
@pytest.mark.parametrize("runner", default_runners("torch-compile"))
def test_what_torch_compile_times_gives_the_right_gradients(runner):
    """Variant 2 has dropout. The suite's test compiles a network that has none."""
    assert_phases_agree("2", runner)


def test_a_back_end_that_disagrees_is_not_timed():
    net = build("7")
    backend = open_backend("numpy", net)
    trial, other = draw_trial(net, 37, backend.precision), draw_case(net, 37, backend.precision, seed=99)
    with pytest.raises(WrongResultError, match="is off by"):
        measure.check_phases(backend, dataclasses.replace(trial, case=other))


def misbehave(cell, workload):
    if cell.precision == "fp64":
        os.kill(os.getpid(), signal.SIGKILL)
    fields, sample = sampling.check_and_prepare(cell, workload)
    return fields | {"reason": str(os.getpid())}, sample


@pytest.mark.exhaustive
def test_each_back_end_has_a_fresh_process_and_a_crash_costs_its_own_row(monkeypatch):
    monkeypatch.setattr(bench, "check_and_prepare", misbehave)
    runners = [Runner("numpy", "cpu", "fp64"), Runner("triton", "cpu", "fp32"), *[Runner("numpy", "cpu", "fp32")] * 2]
    crashed, skipped, timed, again = records = bench.run_bench(build("7"), 5, runners, timeout=300)
    assert [record.status for record in records] == ["failed", "skipped", "ok", "ok"]
    assert "signal 9" in crashed.reason and "interpreter" in skipped.reason and timed.reason != again.reason
    assert crashed.step_ms is None and len(timed.step_ms) == 10


def allocating(cell):
    """Its samples are the page faults of a step that allocates 64 MiB, which malloc would map anew each time."""

    def faults():
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        for _ in range(3):
            b"x" * (2**26 * cell.batch)
        return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

    return {}, lambda count: [faults() for _ in range(count)]


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it is about glibc's malloc")
def test_a_timed_step_reuses_its_memory_and_the_worker_returns_it_afterwards():
    with Worker() as worker:
        worker.call(sampling.hold, 0, allocating, Cell("7", 16, None, 1, "numpy", "cpu", "fp32", 1))
        first, *_, last = worker.call(sampling.sample_held, 0, 3)
        held = worker.call(own_memory)
        worker.call(sampling.release)
        assert last <= first / 10 and worker.call(own_memory) < held - 2**25


def processor_seconds_after_a_comparison():
    values = np.random.default_rng(0).random((1024, 256))
    time.sleep(0.3)  # BLAS's threads also spin when they start
    Reference({"loss": values}, {"loss": 1.0}).worst(values + 1, {})
    before = time.process_time()
    time.sleep(0.08)
    return time.process_time() - before


def test_the_check_leaves_no_thread_spinning_into_the_timing():
    with Worker(job_environment(threads=2, device="cpu")) as worker:
        assert worker.call(processor_seconds_after_a_comparison) < 0.02
