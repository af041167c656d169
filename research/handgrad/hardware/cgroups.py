"""The memory that Linux's control groups leave to this process, as under Docker, Kubernetes, Slurm or systemd.

The machine's own figures do not show their limits, and a process that passes one is killed.
"""

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple


class _Version(NamedTuple):
    mount: str
    limit: str
    usage: str
    page_cache: tuple[str, str]  # keys of memory.stat


_BY_CONTROLLER = {  # version 2 names none
    "": _Version("sys/fs/cgroup", "memory.max", "memory.current", ("active_file", "inactive_file")),
    "memory": _Version(
        "sys/fs/cgroup/memory",
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        ("total_active_file", "total_inactive_file"),
    ),
}
_UNLIMITED = 2**62  # version 1 writes about 2⁶³


def memory_left(root: Path = Path("/")) -> int | None:
    """Under the tightest of its group and those above it. None where there is no limit to read."""
    return min((max(0, limit - _held(folder, version)) for limit, folder, version in _limits(root)), default=None)


@functools.cache
def _limits(root: Path) -> list[tuple[int, Path, _Version]]:
    """Read once, since a large step asks for the free memory at every call."""
    found = []
    for folder, version in _groups(root):
        with contextlib.suppress(OSError, ValueError):  # no such group here, or a limit of "max"
            if (limit := int((folder / version.limit).read_text())) < _UNLIMITED:
                found.append((limit, folder, version))
    return found


def _groups(root: Path) -> Iterator[tuple[Path, _Version]]:
    """A container may be told the host's path to its group, and have that group at the top of the mount."""
    with contextlib.suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text(errors="surrogateescape").splitlines():
            controllers, _, path = line.partition(":")[2].partition(":")
            for version in filter(None, map(_BY_CONTROLLER.get, controllers.split(","))):
                own = Path(path.lstrip("/"))
                yield from ((root / version.mount / group, version) for group in (own, *own.parents))


def _held(folder: Path, version: _Version) -> int:
    """Without the page cache, which gives way. A sandbox may show a limit and nothing else."""
    try:
        counts = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
        return int((folder / version.usage).read_text()) - sum(int(counts[key]) for key in version.page_cache)
    except (OSError, ValueError, KeyError):
        return 0
