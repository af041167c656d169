"""The locks on this host's cores and GPUs, which every command takes before it times or loads them."""

import contextlib
import functools
import os
import socket
from collections.abc import Iterable, Iterator
from pathlib import Path

from filelock import AcquireReturnProxy, FileLock, Timeout

from handgrad.system.folders import require_writable
from handgrad.system.words import Note
from handgrad_native.cache import cache_folder

LOCK_SECONDS = 3600  # for which a job waits for another
_WAITING = "Another job is timing on this machine, so the two take turns."


def first_gpu() -> str:
    """The GPU that runs use, as CUDA_VISIBLE_DEVICES names it."""
    return os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0].strip()


@contextlib.contextmanager
def alone_on(cores: Iterable[int], gpus: Iterable[str], note: Note) -> Iterator[None]:
    """Makes other jobs wait for these cores, and for these GPUs, named as in CUDA_VISIBLE_DEVICES. It must not nest.

    A job that waits holds the turnstile, so the one that it waits for cannot pass it to take them again.
    """
    folder, say_waiting = Path(os.environ.get("HANDGRAD_LOCKS") or cache_folder()), functools.cache(note)
    require_writable(folder)
    with contextlib.ExitStack() as held:
        with _locked(folder, "turnstile", say_waiting):
            for part in [*(f"core-{core}" for core in set(cores)), *(f"card-{gpu}" for gpu in set(gpus))]:
                held.enter_context(_locked(folder, part, say_waiting))
        yield


def _locked(folder: Path, part: str, note: Note) -> AcquireReturnProxy:
    lock = FileLock(folder / f"{socket.gethostname()}-{part}.lock".replace("/", "-"), mode=0o666)  # for any user
    try:
        return lock.acquire(timeout=0)
    except Timeout:
        note(_WAITING)
    try:
        return lock.acquire(timeout=LOCK_SECONDS)
    except Timeout:
        raise OSError(f"another job has held this machine for {LOCK_SECONDS:g} s; wait for it, or end it") from None
