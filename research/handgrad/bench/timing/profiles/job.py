"""Profiles one phase of a back end, in its worker."""

import copy
import functools
import itertools
import statistics
import time
import tracemalloc
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import psutil

from handgrad.backends import Backend, arrays
from handgrad.backends.base import Inputs, Phases
from handgrad.backends.compiled import CompiledBackend
from handgrad.bench.config import Cell
from handgrad.bench.pool import Fields
from handgrad.bench.timing.allocator import return_freed_memory
from handgrad.bench.timing.clock import time_calls
from handgrad.bench.timing.measure import Workload, kept_open, open_cell
from handgrad.bench.timing.profiles import kineto, xla
from handgrad.bench.timing.profiles.calls import traced_calls
from handgrad.bench.timing.profiles.operations import Matmul, Operation, Profile, per_call
from handgrad.compiler.gpu.plan import Stage
from handgrad.model import Layer

_MOST_CALLS, _SECONDS = 9, 0.1  # of one profile


def footprint(cell: Cell, workload: Workload) -> Fields:
    """The fields of a timing record that come from a profile of its step."""
    profile = profile_of(cell, workload, "step", most_calls=1)
    return {"kernels": profile.launches or None, "peak_bytes": profile.peak_bytes}


def profile_of(cell: Cell, workload: Workload, phase: str, most_calls: int = _MOST_CALLS) -> Profile:
    original = kept_open(cell, workload)  # it must outlive its copy, whose caches refer to it weakly
    backend, case = copy.copy(original), workload.timed
    inputs = backend.place(case.params, case.x, case.y)
    if cell.backend == "cpp" and not isinstance(cell.net, Layer):
        return _of_cpp(cell, inputs, phase)
    if cell.backend.startswith("jax"):
        return _of_xla(cell, backend, inputs, phase, most_calls)
    backend.replays_graphs = False  # a replay hides which operation launched each kernel
    phases = backend.phases(inputs, None)
    with phases.settings():
        run = _Calls(_ready(phases, phase), phases.wait, most_calls)
        if cell.backend == "numpy":
            with traced_calls() as launches:
                run()
            return run.profile(launches, _numpy_peak(getattr(phases, phase)))
        if arrays.kind_of(inputs.x) == "jax":  # our kernels, where PyTorch does not see the GPU
            launches, peak = xla.launches(xla.record(run), xla.Module(""), cell.device, cell.precision, run.count), None
        else:
            generated: list[Operation] = []

            def run_with_inductor() -> None:
                with traced_calls() as found:
                    run()
                generated.extend(found)

            is_generated = (cell.backend, cell.device) == ("torch-compile", "cpu")
            events = kineto.record(run_with_inductor if is_generated else run, cell.device)
            launches = kineto.launches(events, cell.device, cell.precision) + generated
            peak = kineto.peak_bytes(events, cell.device)
    if isinstance(backend, CompiledBackend):  # its memory was bound before the call
        plan = backend.plan(cell.batch, phase != "step")
        launches = _with_shapes(launches, backend.in_launch_order(plan.phases[phase]), run.count)
        peak = plan.arena_bytes + plan.results_bytes
    if cell.backend == "cpp":  # a layer, whose C++ neither the profiler nor PyTorch's allocator sees
        return Profile([], None)
    return run.profile(launches, peak)


def _ready(phases: Phases, phase: str) -> Callable[[], Any]:
    for name in dict.fromkeys([*["forward"] * (phase == "backward"), phase]):
        phases.wait(getattr(phases, name)())
    return getattr(phases, phase)


class _Calls:
    """As many calls as are to be profiled. They are first timed with no profiler."""

    def __init__(self, call: Callable[[], Any], wait: Callable[[Any], object], most: int) -> None:
        self._call, self._wait = call, wait
        self.count = max(1, min(most, int(_SECONDS / time_calls(call, wait, 1))))
        # One interruption would double a mean of short calls, and would then show as idle time.
        series = [time_calls(call, wait, self.count) for _ in range(min(3, self.count))]
        self.ms = 1000 * statistics.median_low(series) / self.count

    def __call__(self) -> None:
        for _ in range(self.count):
            self._wait(self._call())

    def profile(self, launches: Sequence[Operation], peak_bytes: int | None) -> Profile:
        return Profile(per_call(launches, self.count), peak_bytes, self.ms)


def _numpy_peak(call: Callable[[], Any]) -> int:
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def _resident_bytes() -> int:
    return_freed_memory()
    memory = psutil.Process().memory_info()
    return memory.rss - getattr(memory, "shared", 0)


def _of_cpp(cell: Cell, inputs: Inputs, phase: str) -> Profile:
    """It is one function. A new instance shows its memory, since it keeps every page that its first call touches."""
    before, phases = _resident_bytes(), open_cell(cell).phases(inputs, None)
    call = _ready(phases, phase)
    peak, start = _resident_bytes() - before, time.perf_counter()
    call()
    return Profile([Operation("C++", "whole", "", 1000 * (time.perf_counter() - start))], peak if peak > 0 else None)


def _of_xla(cell: Cell, backend: Backend, inputs: Inputs, phase: str, most_calls: int) -> Profile:
    """`backend` is a copy. Its jitted function is wrapped to learn the arguments, with which its HLO can be had."""
    import jax

    function, seen = getattr(backend, f"_{phase}"), list[Any]()

    def watched(*arguments: Any) -> Any:
        seen[:] = arguments
        return function(*arguments)

    setattr(backend, f"_{phase}", watched)
    with jax.enable_x64(cell.precision == "fp64"):
        _ready(backend.phases(inputs, None), phase)
        compiled: Any = (function if hasattr(function, "lower") else jax.jit(function)).lower(*seen).compile()
        run = _Calls(functools.partial(compiled, *seen), jax.block_until_ready, most_calls)
        launches = xla.launches(xla.record(run), xla.Module(compiled.as_text()), cell.device, cell.precision, run.count)
    memory = compiled.memory_analysis()
    return run.profile(launches, memory.temp_size_in_bytes + memory.output_size_in_bytes)


def _with_shapes(launches: Sequence[Operation], groups: Sequence[Sequence[Stage[Any]]], calls: int) -> list[Operation]:
    """Gives our matmul kernels the shapes of their stages. A launch of several matmuls lists them all."""
    groups = [found for group in groups if (found := [stage for stage in group if "matmul" in stage.kind])]
    if sum(launch.kind == "matmul" for launch in launches) != calls * len(groups):
        return list(launches)  # cuBLAS may take several kernels for one matmul
    left = itertools.cycle(groups)

    def shaped(launch: Operation) -> Operation:
        stages = (stage for stage in next(left) if stage.kind != "matmul_chain")  # a chain has no one shape
        shapes = [Matmul(stage.shape[0], stage.size_k, stage.shape[1]) for stage in stages]
        return replace(launch, matmul=shapes[0] if len(shapes) == 1 else None, shape="; ".join(map(str, shapes)))

    return [shaped(launch) if launch.kind == "matmul" else launch for launch in launches]
