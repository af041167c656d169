"""Keeps page faults out of the timings on a CPU.

glibc's malloc gives large freed blocks back to the system, by a threshold that depends on all that the process has done
before. A framework that allocates its results then faults their pages in again at every step, or at none, by chance.
`cpp` allocates nothing, so that chance would only ever slow its rivals.
"""

import ctypes
import platform

# mallopt's parameters. The padding is as large as a thread's heap, which would otherwise be unmapped when it is empty.
_TRIM_THRESHOLD, _TOP_PAD, _MMAP_MAX = -1, -2, -4
_KEEPING = {_TRIM_THRESHOLD: -1, _TOP_PAD: 2**26, _MMAP_MAX: 0}
_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def keep_freed_memory() -> None:
    """From now on, this process reuses what it frees, as it would under jemalloc or tcmalloc."""
    if _GLIBC:
        for parameter, value in _KEEPING.items():
            _GLIBC.mallopt(parameter, value)


def return_freed_memory() -> None:
    if _GLIBC:
        _GLIBC.malloc_trim(ctypes.c_size_t(0))
