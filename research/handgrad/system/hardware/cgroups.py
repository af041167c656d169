"""The memory and CPU time that Linux's control groups leave to this process, as under Docker, Slurm or systemd.

The machine's own figures show neither limit. A process that passes the first is killed, and one at the second paused.
"""

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple


class _MemoryFiles(NamedTuple):
    limit: str
    usage: str
    page_cache: tuple[str, str]  # keys of memory.stat


_MEMORY_FILES = {  # by the version of control groups
    1: _MemoryFiles("memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")),
    2: _MemoryFiles("memory.max", "memory.current", ("active_file", "inactive_file")),
}
_QUOTA_FILES = {1: ("cpu.cfs_quota_us", "cpu.cfs_period_us"), 2: ("cpu.max",)}  # together, the time and its period
_UNLIMITED = 2**62  # version 1 writes about 2⁶³


def memory_left(root: Path = Path("/")) -> int | None:
    """The bytes left under the tightest limit of this group and its parents, or None if there is no limit."""
    return min((max(0, limit - _held(folder, files)) for limit, folder, files in _limits(root)), default=None)


def cpu_quota(root: Path = Path("/")) -> float | None:
    """The tightest CPU quota of this group and its parents, in cores, or None if there is no quota."""
    quotas = []
    for folder, version in _groups(root, "cpu"):
        with contextlib.suppress(OSError, ValueError):  # no such group here, or a quota of "max"
            time, period = map(int, " ".join((folder / name).read_text() for name in _QUOTA_FILES[version]).split())
            if time > 0 and period > 0:  # version 1 writes −1 for none
                quotas.append(time / period)
    return min(quotas, default=None)


@functools.cache
def _limits(root: Path) -> list[tuple[int, Path, _MemoryFiles]]:
    """The limits are read once, since a large step asks for the free memory at every call."""
    found = []
    for folder, version in _groups(root, "memory"):
        files = _MEMORY_FILES[version]
        with contextlib.suppress(OSError, ValueError):  # no such group here, or a limit of "max"
            if (limit := int((folder / files.limit).read_text())) < _UNLIMITED:
                found.append((limit, folder, files))
    return found


def _groups(root: Path, controller: str) -> Iterator[tuple[Path, int]]:
    """A container may be told the host's path to its group, and have that group at the top of the mount."""
    with contextlib.suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text(errors="surrogateescape").splitlines():
            controllers, _, path = line.partition(":")[2].partition(":")
            if not controllers or controller in controllers.split(","):  # version 2 names none, and has one mount
                mount, version = (controller, 1) if controllers else ("", 2)
                own = Path(path.lstrip("/"))
                yield from ((root / "sys/fs/cgroup" / mount / group, version) for group in (own, *own.parents))


def _held(folder: Path, files: _MemoryFiles) -> int:
    """The bytes in use, without the page cache, which can be reclaimed. A sandbox may show only the limit."""
    try:
        counts = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
        return int((folder / files.usage).read_text()) - sum(int(counts[key]) for key in files.page_cache)
    except (OSError, ValueError, KeyError):
        return 0
