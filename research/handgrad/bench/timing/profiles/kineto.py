"""PyTorch's profiler, read from the Chrome trace that it writes."""

import itertools
import json
import math
import re
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from handgrad.bench.timing.profiles.operations import Matmul, Operation, operation

Event = dict[str, Any]
_MATMULS = {"aten::mm": 0, "aten::addmm": 1}  # the place of the left operand
_ON_GPU = ("kernel", "gpu_memcpy", "gpu_memset")
_NO_WORK = re.compile(
    r"aten::(t|numpy_T|transpose|permute|_?(unsafe_)?view|reshape|_reshape_alias|expand|as_strided_?|detach|alias|slice|"
    r"select|narrow|(un)?squeeze|(new_)?empty\w*|resolve_\w+|resize_|to|contiguous|lift_fresh|result_type|item)"
)


def record(run: Callable[[], object], device: str) -> list[Event]:
    """torch.profiler is a front for this class, and would first spend seconds on importing Inductor."""
    from torch.autograd.profiler import profile

    on = "cuda" if device == "gpu" else None
    with profile(use_kineto=True, use_device=on, record_shapes=True, profile_memory=True) as profiler:
        run()
    with tempfile.TemporaryDirectory(prefix="handgrad-") as folder:
        profiler.export_chrome_trace(str(path := Path(folder, "trace.json")))
        return json.loads(path.read_text(encoding="utf-8", errors="replace"), strict=False)["traceEvents"]


def _of_kind(events: Sequence[Event], *categories: str) -> list[Event]:
    found = (event for event in events if event.get("cat") in categories)
    return sorted(found, key=lambda event: (event["ts"], -event.get("dur", 0)))


def _nests(events: Sequence[Event]) -> Iterator[list[Event]]:
    """Yields each outermost ATen operation, followed by those that it called."""
    nests: dict[int, list[list[Event]]] = {}
    for event in (event for event in _of_kind(events, "cpu_op") if event["name"].startswith("aten::")):
        own = nests.setdefault(event["tid"], [])
        if own and event["ts"] < own[-1][0]["ts"] + own[-1][0]["dur"]:
            own[-1].append(event)
        else:
            own.append([event])
    return itertools.chain(*nests.values())


def _described(nest: Sequence[Event]) -> tuple[str, Sequence[int], Matmul | None]:
    for event in nest:
        if (place := _MATMULS.get(event["name"])) is not None:
            (rows, size_k), (_, columns) = event["args"]["Input Dims"][place : place + 2]
            strides = event["args"].get("Input Strides", [[1]] * 3)[place : place + 2]
            return event["name"], (), Matmul(rows, size_k, columns, *(each[0] == 1 < each[-1] for each in strides))
    shapes = [dims for dims in nest[0]["args"].get("Input Dims", []) if all(type(size) is int for size in dims)]
    return nest[0]["name"], max(shapes, key=math.prod, default=()), None


def _on_cpu(nest: Sequence[Event]) -> Iterator[Operation]:
    """A matmul first copies an operand whose strides BLAS cannot take. That is told apart."""
    name, shape, matmul = _described(nest)
    clones = [event for event in nest if event["name"] == "aten::clone"] if matmul else []
    yield operation(name, (nest[0]["dur"] - sum(event["dur"] for event in clones)) / 1000, shape, matmul)
    for event in clones:
        yield operation(event["name"], event["dur"] / 1000, _described([event])[1])


def launches(events: Sequence[Event], device: str, precision: str) -> list[Operation]:
    """On a GPU they are kernels, and a kernel's "External id" is that of the operation which launched it."""
    if device == "cpu":
        nests = (nest for nest in _nests(events) if not all(_NO_WORK.fullmatch(each["name"]) for each in nest))
        return [each for nest in nests for each in _on_cpu(nest)]
    owners = {event["args"].get("External id"): nest for nest in _nests(events) for event in nest}
    found, ended = [], -math.inf
    for event in _of_kind(events, *_ON_GPU):
        nest = owners.get(event["args"].get("External id") or -1)
        name, shape, matmul = _described(nest) if nest else (event["name"], (), None)
        # With programmatic dependent launch a kernel starts early, and only waits until the last one has ended.
        start, ended = max(event["ts"], ended), max(event["ts"] + event["dur"], ended)
        found.append(operation(name, (ended - start) / 1000, shape, matmul, event["name"], precision))
    return found


def peak_bytes(events: Sequence[Event], device: str) -> int:
    """The most that PyTorch's allocator held at once, beyond what it held at the start."""
    changes = [event["args"] for event in _of_kind(events, "cpu_instant_event") if event["name"] == "[memory]"]
    own = (change["Bytes"] for change in changes if change["Device Type"] == int(device == "gpu"))
    return max(itertools.accumulate(own, initial=0))
