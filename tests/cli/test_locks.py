"""Every command that times or writes takes the same locks."""

import threading

import pytest

from handgrad.bench.timing import locks
from handgrad.system.folders import alone_in
from handgrad.system.hardware.host import allowed_cores
from project import TESTS
from support import cli_in_process

SWEEP = TESTS / "samples/format-1/sweep"
TIMING = ["report 2-2", "suite 2-2 --shapes 2x2 --device cpu", "sweep grid.yaml"]


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HANDGRAD_LOCKS", str(tmp_path / "locks"))
    (tmp_path / "grid.yaml").write_text("{network: 2-2, batch: 2, backend: numpy}")
    (tmp_path / "results.jsonl").write_bytes((SWEEP / "results.jsonl").read_bytes())


@pytest.mark.parametrize("command", [*TIMING, "plot .", "explain ."])
def test_a_running_sweeps_folder_is_left_alone(command, tmp_path):
    with alone_in(tmp_path, "sweep"):
        before = sorted(tmp_path.iterdir())
        done = cli_in_process(*command.split(), "--out", tmp_path)
        assert sorted(tmp_path.iterdir()) == before
    assert done.returncode == 2 and "another sweep is writing into" in done.stderr


@pytest.mark.parametrize("command", [*(f"{each} --out new" for each in TIMING), "bench 2-2 --backends numpy"])
def test_a_command_waits_for_the_cores(command, monkeypatch):
    """The user gives up with Ctrl-C once it waits."""
    acquire = locks.FileLock.acquire

    def interrupted(lock, timeout=None):
        if timeout != 0:
            raise KeyboardInterrupt
        return acquire(lock, timeout)

    with locks.alone_on(allowed_cores()[-1:], [], print):
        monkeypatch.setattr(locks.FileLock, "acquire", interrupted)
        done = cli_in_process(*command.split())
    assert done.returncode == 130 and "the two take turns" in done.stderr


def test_only_a_job_that_needs_the_same_part_waits():
    events, is_waiting = [], threading.Event()

    def second():
        with locks.alone_on([1], ["0"], lambda _: is_waiting.set()):
            events.append("second")

    thread = threading.Thread(target=second, daemon=True)
    with locks.alone_on([0], ["0"], events.append):
        with locks.alone_on([1], ["1"], events.append):
            events.append("beside")
        thread.start()
        assert is_waiting.wait(60)
        events.append("first")
    thread.join(60)
    assert events == ["beside", "first", "second"]
