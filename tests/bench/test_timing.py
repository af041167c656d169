import os
import signal
import time

import numpy as np
import pytest

from handgrad.backends import open_backend
from handgrad.bench.check.agreement import Reference, compute_reference
from handgrad.bench.check.cases import draw_case
from handgrad.bench.check.schedule import Runner
from handgrad.bench.timing import clock, measure
from handgrad.bench.timing.bench import bench
from handgrad.system.workers import Worker, job_environment
from support import bound_of, build, default_runners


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


@pytest.mark.parametrize("name", ["2", "7"])
@pytest.mark.parametrize("runner", default_runners("numpy", "jax", "jax-autodiff", "torch", "torch-compile"))
def test_what_is_timed_gives_the_right_gradients(name, runner):
    net = build(name)
    backend = open_backend(runner.backend, net, runner.precision, runner.device)
    case = draw_case(net, 37, backend.precision)
    assert measure.check_phases(backend, case, compute_reference(net, case), bound_of(runner))["max_error"] < 1e-5


def test_a_back_end_that_disagrees_is_not_timed():
    net = build("7")
    backend = open_backend("numpy", net)
    case, other = (draw_case(net, 37, backend.precision, seed=seed) for seed in (0, 1))
    with pytest.raises(measure.DisagreementError, match="is off by"):
        measure.check_phases(backend, case, compute_reference(net, other), 1e-4)


def misbehave(net, runner, workload):
    if runner.backend == "cpp":
        os.kill(os.getpid(), signal.SIGKILL)
    if runner.backend == "jax":
        time.sleep(1000)
    return measure.measure(net, runner, workload)


def test_a_crash_or_a_hang_costs_its_own_row():
    runners = [Runner(name, "cpu", "fp32") for name in ("cpp", "jax", "triton", "numpy")]
    crashed, hung, skipped, timed = bench(build("7"), 5, runners, timeout=20, measure=misbehave)
    assert (crashed.status, hung.status, skipped.status, timed.status) == ("failed", "timeout", "skipped", "ok")
    assert "signal 9" in crashed.reason and "20 s" in hung.reason and "interpreter" in skipped.reason
    assert crashed.step_ms is None and len(timed.step_ms) == 10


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
