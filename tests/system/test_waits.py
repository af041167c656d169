"""Nothing waits for another process without a limit."""

import ast
import contextlib
import re

import filelock
import psutil
import pytest

from handgrad.bench.timing import locks
from handgrad.training.data import cache as data_cache
from handgrad_native import cache
from project import ROOT
from support import cli_in_process, python

WAIT = re.compile(r"subprocess\.(run|call|check_\w+)|ray\.wait|.*(\.communicate|\.acquire|process\.wait)")


def waits_without_limit(source):
    nodes = list(ast.walk(ast.parse(source))) if re.search("process|ray\\.wait|FileLock|acquire", source) else []
    entered = [node.context_expr for node in nodes if isinstance(node, ast.withitem)]
    calls = {node: ast.unparse(node.func) for node in nodes if isinstance(node, ast.Call)}
    waits = [call for call, name in calls.items() if WAIT.fullmatch(name) or (name == "FileLock" and call in entered)]
    return [ast.unparse(call) for call in waits if "timeout" not in (keyword.arg for keyword in call.keywords)]


def test_every_wait_for_a_process_or_a_lock_names_its_limit():
    planted = "with FileLock(a): subprocess.run(b); process.wait(); lock.acquire(timeout=1)"
    assert len(waits_without_limit(planted)) == 3
    folders = ("research", "kernels", "native_cpp", "scripts", "experiments/scripts")
    files = [path for folder in folders for path in (ROOT / folder).rglob("*.py")]
    assert {path.name: found for path in files if (found := waits_without_limit(path.read_text()))} == {}


def test_a_compiler_that_hangs_is_stopped_with_its_children(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "TOOL_SECONDS", 1)
    with pytest.raises(cache.BuildError, match="sh has not finished in 1 s"):
        cache.run_tool(["sh", "-c", f"sleep 1000 & echo $! > {tmp_path}/child; wait"])
    child = int((tmp_path / "child").read_text())
    left = psutil.wait_procs([process for process in psutil.process_iter() if process.pid == child], timeout=1)[1]
    assert all(process.status() == psutil.STATUS_ZOMBIE for process in left)


def test_a_lock_that_is_never_released_is_given_up(tmp_path, monkeypatch):
    def build():
        return cache.build(["sh", "-c", 'touch "$4"'], "", "", (".txt", ".out"))

    def convert():
        return data_cache.cached([tmp_path / "rows"], "rows", None, lambda entry: None, lambda note: None)

    monkeypatch.setenv("HANDGRAD_CACHE", str(tmp_path))
    (tmp_path / "rows").touch()
    with filelock.FileLock((built := build()).with_suffix(".lock")):
        built.unlink()
        monkeypatch.setattr(cache, "TOOL_SECONDS", 0.01)
        with pytest.raises(cache.BuildError, match="another process has held"):
            build()
    convert()
    monkeypatch.setattr(data_cache, "_LOCK_SECONDS", 0.01)
    (home,) = tmp_path.glob("data/*/")
    with filelock.FileLock(home.with_suffix(".lock")), pytest.raises(OSError, match="still converting rows"):
        convert()
    monkeypatch.setenv("HANDGRAD_LOCKS", str(tmp_path))
    monkeypatch.setattr(locks, "LOCK_SECONDS", 0.01)
    with locks.alone_on([0], [], print), pytest.raises(OSError, match="has held this machine"):
        locks.alone_on([0], [], print).__enter__()


SLOW_THEN_HUNG = """
import time
from handgrad.system.watchdog import watchdog
with watchdog(0.01, "too early"):
    pass
def hang():
    time.sleep(1000)
with watchdog(1, "it hung") as progress:
    for _ in range(150):
        time.sleep(0.01)
        progress()
    hang()
"""


def test_a_watchdog_ends_only_a_process_that_makes_no_progress_and_says_where_it_was():
    done = python("-c", SLOW_THEN_HUNG)
    assert done.returncode == 1 and "in hang" in done.stderr and done.stderr.endswith("it hung\n")


def test_train_is_watched_at_every_call(tmp_path, monkeypatch):
    @contextlib.contextmanager
    def counting(seconds, last_words):
        yield lambda: limits.append(seconds)

    limits = []
    monkeypatch.setattr("handgrad.training.job.watchdog", counting)
    assert cli_in_process("train", "4-2", "--samples", 40, "--epochs", 3, cwd=tmp_path).returncode == 0
    assert len(limits) >= 3 and set(limits) == {3600}
