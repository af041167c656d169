"""Ends child processes, and never waits for one without a limit."""

import contextlib
import subprocess
from typing import Any

_EXIT_SECONDS = 30  # a process that is stuck inside a driver may never end, even when it is killed


def kill_children(pid: int) -> None:
    import psutil  # not at the top, since the set-up script imports this module

    with contextlib.suppress(psutil.Error):
        for child in psutil.Process(pid).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                child.kill()


def exit_status(process: subprocess.Popen[Any]) -> int | None:
    """Waits for the process to end, and returns None if it does not."""
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(timeout=_EXIT_SECONDS)
    return process.returncode


def end_process(process: subprocess.Popen[Any]) -> None:
    """Kills it, with all that it has started."""
    if process.poll() is None:
        kill_children(process.pid)
        process.kill()
        exit_status(process)
