import ctypes
import os
import signal
import subprocess
import sys

import psutil
import pytest

from handgrad.system.workers import Worker, WorkerError, WorkerTimeoutError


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


def hang_in_a_library():
    os.write(2, b"earlier noise")
    library = ctypes.PyDLL(None)  # its calls keep Python's lock
    while True:
        library.sleep(1000)


def take_the_signals_that_llvm_takes():
    for number in (signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)


def test_a_hang_says_where_it_was():
    with Worker() as worker:
        worker.call(take_the_signals_that_llvm_takes)
        with pytest.raises(WorkerTimeoutError, match=r"no answer in 1 s") as caught:
            worker.call(hang_in_a_library, timeout=1)
    (stacks,) = caught.value.__notes__
    assert "in hang_in_a_library" in stacks and "in follow_parent" in stacks and "noise" not in stacks


def test_a_stopped_process_times_out_with_no_stacks():
    with Worker() as worker:
        os.kill(worker.call(os.getpid), signal.SIGSTOP)
        with pytest.raises(WorkerTimeoutError) as caught:
            worker.call(os.getpid, timeout=0.1)
    assert not hasattr(caught.value, "__notes__")


def test_a_request_that_a_stopped_process_cannot_take_times_out_too():
    with Worker() as worker:
        os.kill(worker.call(os.getpid), signal.SIGSTOP)
        with pytest.raises(WorkerTimeoutError):
            worker.call(len, bytes(2**24), timeout=0.1)  # more than a pipe holds
        assert worker.call(len, bytes(2**24)) == 2**24


def test_no_child_outlives_a_killed_parent():
    program = """
import os, subprocess
from handgrad.system.workers import Worker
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
