"""What a tree of processes takes of the cores, the memory and the disk, from one look to the next."""

import contextlib
import os
import time
from pathlib import Path
from typing import NamedTuple

import psutil

from handgrad.bench.stress.log import Usage
from handgrad.system.hardware.contention import processor_seconds

_COUNTS_QUEUES = Path("/proc/self/schedstat").exists()


class _Thread(NamedTuple):
    running: float  # seconds on a core
    queued: float  # seconds in which it could have run, and had no core; 0 if the kernel does not count them
    waits_for_disk: bool


class Lap(NamedTuple):
    seconds: float
    cpu_seconds: float
    read_bytes: int | None
    usage: Usage  # with no GPU memory


def _threads(process: psutil.Process) -> dict[str, _Thread]:
    """Only Linux tells this."""
    found = {}
    with contextlib.suppress(OSError):
        for task in Path(f"/proc/{process.pid}/task").iterdir():
            with contextlib.suppress(OSError, ValueError, IndexError):
                state, *fields = (task / "stat").read_bytes().rpartition(b")")[2].split()
                running, queued = (int(fields[10]) + int(fields[11])) / os.sysconf("SC_CLK_TCK"), 0.0
                with contextlib.suppress(OSError):
                    running, queued = (int(word) / 1e9 for word in (task / "schedstat").read_bytes().split()[:2])
                found[task.name] = _Thread(running, queued, state == b"D")
    return found


def _memory(process: psutil.Process) -> tuple[int, int]:
    """Resident and swapped bytes. A page that n processes share counts 1/n for each, where the system tells that."""
    with contextlib.suppress(psutil.Error):
        with contextlib.suppress(psutil.AccessDenied, AttributeError):
            full = process.memory_full_info()
            return full.pss, full.swap
        return process.memory_info().rss, 0
    return 0, 0


class TreeMeter:
    """Watches all that one process has started. The counters of those that have ended are in their parents."""

    def __init__(self, root: int) -> None:
        self._root = psutil.Process(root)
        self.processes: list[psutil.Process] = []
        self._time, self._cpu_seconds, self._disk = time.monotonic(), 0.0, self._disk_bytes()
        self._threads: dict[str, _Thread] = {}

    def _disk_bytes(self) -> tuple[int, int] | None:
        counters = []
        for process in (self._root, *self.processes):
            with contextlib.suppress(psutil.Error, AttributeError, OSError, RuntimeError):
                counters.append(process.io_counters())
        return (sum(c.read_bytes for c in counters), sum(c.write_bytes for c in counters)) if counters else None

    def lap(self) -> Lap:
        cpu_seconds = self._cpu_seconds
        with contextlib.suppress(psutil.Error):
            self.processes, ended = self._root.children(recursive=True), self._root.cpu_times()
            running = sum(map(processor_seconds, self.processes))
            cpu_seconds = max(cpu_seconds, ended.children_user + ended.children_system + running)
        now, disk = time.monotonic(), self._disk_bytes()
        threads = {name: thread for process in self.processes for name, thread in _threads(process).items()}
        seconds, used = max(now - self._time, 1e-6), cpu_seconds - self._cpu_seconds
        pairs = [(new, self._threads.get(name, _Thread(0, 0, False))) for name, new in threads.items()]
        busy = [new.running + new.queued - old.running - old.queued for new, old in pairs]
        read, written = (
            (max(0, a - b) for a, b in zip(disk, self._disk, strict=True)) if disk and self._disk else [None] * 2
        )
        memory = list(map(_memory, self.processes))
        self._time, self._cpu_seconds, self._disk, self._threads = now, cpu_seconds, disk, threads
        usage = Usage(
            resident_bytes=sum(resident for resident, _ in memory),
            swapped_bytes=sum(swapped for _, swapped in memory),
            written_bytes=written,
            queued_seconds=sum(max(0, new.queued - old.queued) for new, old in pairs) if _COUNTS_QUEUES else None,
            busiest_thread=min(1, max(0, *busy) / seconds) if busy else None,
            waits_for_disk=any(thread.waits_for_disk for thread in threads.values()),
        )
        return Lap(seconds, used, read, usage)
