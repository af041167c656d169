import os
import subprocess
import sys

import psutil
import pytest

from handgrad.workers import Worker, WorkerError


def test_printing_does_not_disturb_a_reply():
    with Worker() as worker:
        assert worker.call(os.write, 1, b"noise") == 5


def test_a_worker_is_reused_until_it_fails():
    with Worker() as worker:
        first = worker.call(os.getpid)
        assert worker.call(os.getpid) == first != os.getpid()
        with pytest.raises(WorkerError, match="ValueError: invalid literal"):
            worker.call(int, "seven")
        assert worker.call(os.getpid) != first
        assert not psutil.pid_exists(first)


def test_no_child_outlives_a_killed_parent():
    program = """
import os, subprocess
from handgrad.workers import Worker
worker = Worker()
print(worker.call(os.getpid), flush=True)
worker.call(subprocess.run, ["sleep", "1000"])
"""
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE) as parent:
        worker = psutil.Process(int(parent.stdout.readline()))
        while not (grandchildren := worker.children()):
            assert parent.poll() is None
        parent.kill()
    _, left = psutil.wait_procs([worker, *grandchildren], timeout=10)
    assert [process for process in left if process.status() != psutil.STATUS_ZOMBIE] == []
