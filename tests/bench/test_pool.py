"""The job runner, on real processes."""

import os
import signal
import time
from concurrent.futures import CancelledError

import psutil
import pytest

from handgrad.bench.pool import Pool, outcome
from handgrad.errors import BackendUnavailableError, DoesNotFitError


def fail_with(error):
    raise error


@pytest.mark.parametrize(
    ("call", "status", "cause"),
    [
        ((fail_with, BackendUnavailableError("no GPU")), "skipped", "no GPU"),
        ((fail_with, DoesNotFitError("no room")), "oom", "no room"),
        ((int, "seven"), "failed", "ValueError"),
        ((signal.raise_signal, signal.SIGKILL), "failed", "signal 9"),
    ],
)
def test_a_failure_becomes_a_status_and_the_next_job_runs(call, status, cause):
    with Pool(timeout=300) as pool:
        fields = outcome(pool.worker().call, *call)
        assert fields["status"] == status and cause in fields["reason"]
        assert outcome(pool.worker().call, dict, {"error": 0.5}) == {"status": "ok", "error": 0.5}


def test_a_hang_ends_at_the_pools_timeout():
    with Pool(timeout=0.5) as pool:
        assert outcome(pool.worker().call, time.sleep, 1000) == {"status": "timeout", "reason": "no answer in 0.5 s"}


def test_workers_are_reused_and_the_least_recently_used_end_first():
    with Pool(timeout=300) as pool:
        first, second, again = (pool.worker({"KIND": kind}).call(os.getpid) for kind in "aba")
        pool.keep(1)
        assert first == again != second and psutil.pid_exists(first) and not psutil.pid_exists(second)
        assert pool.submit(pool.worker, {"KIND": "a"}).result() is not pool.worker({"KIND": "a"})
    assert not psutil.pid_exists(first)


def test_leaving_the_pool_does_not_wait_for_a_job_or_start_another():
    with Pool(timeout=1000) as pool:
        worker = pool.worker()
        process = worker.call(os.getpid)
        hung = pool.submit(worker.call, time.sleep, 1000)
        while not hung.running():
            time.sleep(0.01)
    assert isinstance(hung.exception(), CancelledError) and not psutil.pid_exists(process)
    with pytest.raises(CancelledError):
        worker.call(os.getpid)
    assert not worker.is_running
