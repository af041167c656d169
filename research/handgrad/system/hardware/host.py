"""The CPU and its memory."""

import os
import platform
from pathlib import Path

import psutil

from handgrad.errors import DoesNotFitError, HandgradError
from handgrad.system.hardware.cgroups import cpu_quota, memory_left

_CPU_INFO = Path("/proc/cpuinfo")
_VECTOR_FLAGS = {"sse2": "SSE2", "sse4_2": "SSE4.2", "avx": "AVX", "avx2": "AVX2", "fma": "FMA", "avx512f": "AVX-512"}
_VECTOR_FLAGS |= {"avx512_bf16": "AVX-512 BF16", "amx_tile": "AMX", "asimd": "NEON", "sve": "SVE", "sve2": "SVE2"}
_ALWAYS_FITS = 2**26  # bytes; asking the system would cost more than such a job


def allowed_cores() -> list[int]:
    """The cores that this process may run on."""
    return sorted(os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1))


def cpu_count() -> int:
    return len(allowed_cores())


def quota_below(cores: int) -> float | None:
    """A container's CPU quota, in cores' worth of time, if it cannot keep that many busy."""
    quota = cpu_quota()
    return quota if quota is not None and quota < cores else None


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
