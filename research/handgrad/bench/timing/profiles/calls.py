"""Python's profiler, for what the libraries' own do not show."""

import contextlib
import linecache
import re
import sys
import time
from collections.abc import Iterator
from types import FrameType
from typing import Any

import numpy as np

from handgrad.bench.timing.profiles.operations import Matmul, Operation, operation
from handgrad.model.arrays import ArrayOps

_NO_WORK = ("number", "transpose", "row", "reshape", "slice")


def _of_numpy(frame: FrameType, result: Any, ms: float) -> Operation:
    name, args = frame.f_locals["op"], frame.f_locals["args"]
    if name not in ("matmul", "linear"):
        return operation(name, ms, max(map(np.shape, [*args, result]), key=np.prod))
    a, b = args[:2]
    return operation(name, ms, matmul=Matmul(len(a), len(b), b.shape[1], np.isfortran(a), np.isfortran(b)))


@contextlib.contextmanager
def traced_calls() -> Iterator[list[Operation]]:
    """Collects each operation of the `numpy` back end, and each call of a C++ kernel that Inductor has generated."""
    launches: list[Operation] = []
    start = 0.0

    def on_event(frame: FrameType, event: str, argument: Any) -> None:
        nonlocal start
        if event.startswith("c_"):
            if argument.__name__ != "kernel":
                return
        elif frame.f_code is not ArrayOps.apply.__code__ or frame.f_locals["op"] in _NO_WORK:
            return
        ms = 1000 * (time.perf_counter() - start)
        if event == "return" and isinstance(argument, np.ndarray):
            launches.append(_of_numpy(frame, argument, ms))
        elif event == "c_return":
            name = re.search(r"cpp_\w+", linecache.getline(frame.f_code.co_filename, frame.f_lineno))
            launches.append(operation(name[0] if name else "cpp_fused", ms))
        start = time.perf_counter()

    earlier = sys.getprofile()
    sys.setprofile(on_event)
    try:
        yield launches
    finally:
        sys.setprofile(earlier)
