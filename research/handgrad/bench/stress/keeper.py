"""Runs a user's command, and ends every process that it leaves. It is a program: keeper.py SOCKET CORES COMMAND…

On Linux it adopts the command's orphans, so not even a daemon escapes it. It writes a line of JSON to the socket when
the command has started, and another when all its processes have ended. A byte from the socket is a signal that stops
the command. So is the socket's closing, which also tells that handgrad was killed.
"""

import contextlib
import ctypes
import json
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterable

import psutil

GRACE_SECONDS = 10  # between a request to stop and SIGKILL, in which a job can save a checkpoint
_SHELLS = ("sh", "bash", "dash", "zsh", "ksh", "busybox")
_PR_SET_CHILD_SUBREAPER = 36


def send(processes: Iterable[psutil.Process], number: int) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.send_signal(number)


def _signal_all(number: int) -> None:
    send(psutil.Process().children(recursive=True), number)


def _signal_from_the_top(number: int) -> None:
    """A process gets the signal once its parent has ended, so that a job still has its workers while it saves.

    A shell is not waited for, since one that traps the signal waits for its child. What the job starts in order to
    save gets no signal.
    """
    known, told = set(psutil.Process().children(recursive=True)), set[psutil.Process]()
    until = time.monotonic() + GRACE_SECONDS
    while time.monotonic() < until:
        for process in known - told:
            with contextlib.suppress(psutil.Error):
                if (parent := process.parent()) not in known or os.path.basename(parent.exe()) in _SHELLS:
                    told.add(process)
                    process.send_signal(number)
        time.sleep(0.05)


def _stop_when_asked(channel: socket.socket, is_asked: threading.Event) -> None:
    try:
        asked = channel.recv(1)
    except OSError:
        asked = b""
    is_asked.set()
    _signal_all(signal.SIGCONT)  # after Ctrl-Z
    if (number := asked[0] if asked else signal.SIGTERM) == signal.SIGTERM:
        _signal_from_the_top(number)
    else:  # as a terminal sends it
        _signal_all(number)
        time.sleep(GRACE_SECONDS)
    _signal_all(signal.SIGKILL)


def _end_the_rest(is_asked: bool) -> int:
    """Returns how many processes were still running. Under a shell that was stopped, the job may still be saving."""
    began, left = time.monotonic(), None
    while (waited := time.monotonic() - began) < 2 * GRACE_SECONDS:
        try:
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
        except ChildProcessError:
            break
        if left is None and waited > 0.5:  # helpers, such as a loader's, end by themselves just after their parent
            left = len(psutil.Process().children(recursive=True))
            if not is_asked:
                _signal_all(signal.SIGTERM)
        elif waited > GRACE_SECONDS / (1 if is_asked else 4):
            _signal_all(signal.SIGKILL)
        time.sleep(0.01)
    return left or 0


def keep(channel: socket.socket, cores: list[int], command: list[str]) -> None:
    import resource  # Windows has none, and imports this file for its constants

    def tell(**fields: object) -> None:
        with contextlib.suppress(OSError):
            channel.sendall(f"{json.dumps(fields)}\n".encode())

    channel.set_inheritable(False)
    signal.signal(signal.SIGTERM, lambda *_: channel.shutdown(socket.SHUT_RD))
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        os.sched_setaffinity(0, cores)
    began, defaults = time.monotonic(), (signal.SIGINT, signal.SIGPIPE, signal.SIGXFSZ)
    try:
        job = os.posix_spawnp(command[0], command, os.environ, setpgroup=0, setsigdef=defaults)
    except OSError as error:
        return tell(error=error.strerror)
    tell()
    threading.Thread(target=_stop_when_asked, args=[channel, is_asked := threading.Event()], daemon=True).start()
    ended, largest, inherited = 0, 0, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # a child starts with our peak
    while ended != job:
        ended, status, usage = os.wait4(-1, 0)
        if usage.ru_maxrss > inherited:
            largest = max(largest, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024))
    seconds, status = time.monotonic() - began, os.waitstatus_to_exitcode(status)
    tell(status=status, seconds=seconds, largest_bytes=largest, left_running=_end_the_rest(is_asked.is_set()))
    channel.settimeout(GRACE_SECONDS)
    with contextlib.suppress(OSError):  # handgrad reads the counters of this process before it closes the socket
        while channel.recv(1):
            pass
    return None


if __name__ == "__main__":
    keep(socket.socket(fileno=int(sys.argv[1])), json.loads(sys.argv[2]), sys.argv[3:])
