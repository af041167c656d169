"""Gives each process of a training run on one host GPUs of its own."""

import contextlib
import hashlib
import os
import socket

from filelock import BaseFileLock, FileLock, Timeout

from handgrad.errors import HandgradError
from handgrad.system.hardware.gpu import has_looked_for_gpu
from handgrad.system.hardware.inventory import ask_nvml
from handgrad.system.words import count
from handgrad_native.cache import cache_folder

_VISIBLE = "CUDA_VISIBLE_DEVICES"
_held: list[BaseFileLock] = []  # for as long as the process lives, since CUDA cannot change its GPUs


def claim_gpus(wanted: int) -> None:
    """Narrows CUDA_VISIBLE_DEVICES to GPUs that no other process has claimed, unless the user has narrowed it."""
    if (setting := os.environ.get(_VISIBLE)) is None:
        offered = [gpu.uuid for gpu in ask_nvml().cards if gpu.uuid]
    elif len(offered := [entry.strip() for entry in setting.split(",")]) <= wanted:
        return
    if len(offered) < wanted:  # the run uses the CPU, or its mesh will say what is missing
        return
    if has_looked_for_gpu() and len(offered) > wanted:
        raise HandgradError(
            f"CUDA has started with several GPUs; set {_VISIBLE} to each process's own before it starts"
        )
    locks: dict[str, BaseFileLock] = {}
    for gpu in offered:
        name = hashlib.sha256(f"{socket.gethostname()} {gpu}".encode()).hexdigest()[:16]
        with contextlib.suppress(Timeout):
            if len(locks) < wanted:
                locks[gpu] = FileLock(cache_folder() / f"claim-{name}.lock", thread_local=False).acquire(timeout=0).lock
    if len(locks) < wanted:
        raise HandgradError(
            f"this host has {count(len(offered), 'GPU')}, and too few are left by its other processes; start fewer "
            "here, or add --device cpu"
        )
    _held.extend(locks.values())
    os.environ[_VISIBLE] = ",".join(locks)
