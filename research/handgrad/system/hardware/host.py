"""The CPU and its memory, and how much of them this process may use.

Linux's control groups limit both, as under Docker, Slurm or systemd, and the machine's own figures show neither limit.
A process that passes the limit on memory is killed, and one at its CPU quota is paused.
"""

import contextlib
import functools
import os
import platform
from collections.abc import Iterator
from pathlib import Path

import psutil

from handgrad.errors import DoesNotFitError, HandgradError

_CPU_INFO = Path("/proc/cpuinfo")
_VECTOR_FLAGS = {"sse2": "SSE2", "sse4_2": "SSE4.2", "avx": "AVX", "avx2": "AVX2", "fma": "FMA", "avx512f": "AVX-512"}
_VECTOR_FLAGS |= {"avx512_bf16": "AVX-512 BF16", "amx_tile": "AMX", "asimd": "NEON", "sve": "SVE", "sve2": "SVE2"}
_ALWAYS_FITS = 2**26  # bytes; asking the system would cost more than such a job
# By the version of control groups: the files of the limit and of the use, and the prefix of the keys in memory.stat.
_MEMORY_FILES = {
    1: ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
    2: ("memory.max", "memory.current", ""),
}
_QUOTA_FILES = {1: ("cpu.cfs_quota_us", "cpu.cfs_period_us"), 2: ("cpu.max",)}  # together, the time and its period
_THROTTLED = {1: ("throttled_time", 1e-9), 2: ("throttled_usec", 1e-6)}  # the key in cpu.stat, and its unit in seconds
_UNLIMITED = 2**62  # version 1 writes about 2⁶³


def allowed_cores() -> list[int]:
    """The cores that this process may run on."""
    return sorted(os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1))


def cpu_count() -> int:
    return len(allowed_cores())


def quota_below(cores: int) -> float | None:
    """A container's CPU quota, in cores' worth of time, if it cannot keep that many busy."""
    quota = cpu_quota()
    return quota if quota is not None and quota < cores else None


def usable_cores() -> int:
    """How many threads can stay busy. More would use up a CPU quota early in each period, and then all be paused."""
    return max(1, int(quota_below(cpu_count()) or cpu_count()))


def keep_to_cores(count: int) -> None:
    """Narrows the affinity of this thread and of all that it starts: the one setting that every library follows."""
    if not hasattr(os, "sched_setaffinity"):
        raise HandgradError("--threads sets the CPU affinity, which this system does not have")
    if count > cpu_count():
        raise HandgradError(f"--threads is {count}, and this process may run on only {cpu_count()} cores")
    os.sched_setaffinity(0, allowed_cores()[:count])


def _cpu_fact(*labels: str) -> str | None:
    lines = _CPU_INFO.read_text().splitlines() if _CPU_INFO.exists() else []
    return next((line.partition(":")[2].strip() for line in lines if line.startswith(labels)), None)


def cpu_name() -> str:
    return _cpu_fact("model name") or platform.processor() or platform.machine()


def vector_instructions() -> list[str] | None:
    """The CPU's SIMD extensions, or None if the system does not list them."""
    flags = _cpu_fact("flags", "Features")  # x86's label, and Arm's
    return None if flags is None else [name for flag, name in _VECTOR_FLAGS.items() if flag in flags.split()]


def free_memory() -> int:
    available, in_group = psutil.virtual_memory().available, memory_left()
    return available if in_group is None else min(available, in_group)


def own_memory() -> int:
    """This process's resident bytes, without mapped files, which belong to the page cache."""
    memory = psutil.Process().memory_info()
    return memory.rss - getattr(memory, "shared", 0)


def gibibytes(nbytes: float) -> str:
    return f"{nbytes / 2**30:,.1f} GiB"


def require_memory(nbytes: int, job: str) -> None:
    """Refuses before allocating: with overcommit, the alternative is being killed minutes later with no message."""
    if nbytes > _ALWAYS_FITS and nbytes > (free := free_memory()):
        raise DoesNotFitError(
            f"{job} needs about {gibibytes(nbytes)} of memory, and this machine has {gibibytes(free)} free; "
            "choose a smaller size"
        )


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


def throttled_seconds(root: Path = Path("/")) -> float:
    """How long CPU quotas have paused this group and its parents so far, summed over the cores."""
    seconds = 0.0
    for folder, version in _groups(root, "cpu"):
        key, unit = _THROTTLED[version]
        with contextlib.suppress(OSError, ValueError, KeyError):
            seconds += unit * int(dict(map(str.split, (folder / "cpu.stat").read_text().splitlines()))[key])
    return seconds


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
