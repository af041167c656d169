"""The memory and CPU time that Linux's control groups leave to this process, as under Docker, Slurm or systemd.

The machine's own figures show neither limit. A process that passes the first is killed, and one at the second paused.
"""

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path

# By the version of control groups: the files of the limit and of the use, and the prefix of the keys in memory.stat.
_MEMORY_FILES = {
    1: ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
    2: ("memory.max", "memory.current", ""),
}
_QUOTA_FILES = {1: ("cpu.cfs_quota_us", "cpu.cfs_period_us"), 2: ("cpu.max",)}  # together, the time and its period
_UNLIMITED = 2**62  # version 1 writes about 2⁶³


def memory_left(root: Path = Path("/")) -> int | None:
    """The bytes left under the tightest limit of this group and its parents, or None if there is no limit."""
    return min((max(0, limit - _held(*where)) for limit, where in _limits(root)), default=None)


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
def _limits(root: Path) -> list[tuple[int, tuple[Path, str]]]:
    """The limits are read once, since a large step asks for the free memory at every call."""
    found = []
    for folder, version in _groups(root, "memory"):
        limit_file, usage_file, prefix = _MEMORY_FILES[version]
        with contextlib.suppress(OSError, ValueError):  # no such group here, or a limit of "max"
            if (limit := int((folder / limit_file).read_text())) < _UNLIMITED:
                found.append((limit, (folder / usage_file, prefix)))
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


def _held(usage: Path, prefix: str) -> int:
    """The bytes in use, without the page cache, which can be reclaimed. A sandbox may show only the limit."""
    try:
        counts = dict(line.split() for line in usage.with_name("memory.stat").read_text().splitlines())
        return int(usage.read_text()) - sum(int(counts[f"{prefix}{state}_file"]) for state in ("active", "inactive"))
    except (OSError, ValueError, KeyError):
        return 0
