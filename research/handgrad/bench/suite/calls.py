"""`value_and_grad` as a user's loop calls it: on arrays that are on the device, or replayed from the user's graph."""

import functools
import math
import time
from collections.abc import Callable
from typing import Any

from handgrad.backends import arrays
from handgrad.backends.base import Result
from handgrad.backends.step import Step, value_and_grad
from handgrad.bench.check.bounds import Trial
from handgrad.bench.check.cases import Case
from handgrad.bench.config import Cell
from handgrad.bench.pool import Fields
from handgrad.bench.timing.clock import RepeatedCall
from handgrad.bench.timing.sampling import Prepared, copies_of, in_turn
from handgrad.model import PRECISIONS

_MOST_QUEUED = 64  # calls whose host time is taken together. Many more would fill the GPU's queue, and wait for it


@functools.cache
def _step(cell: Cell) -> Step:
    return value_and_grad(cell.net, cell.backend, cell.precision, cell.device)


def _library(cell: Cell) -> tuple[Callable[[Any, str], Any], Callable[[Any], object]]:
    """How this back end's users put an array on the device in a given type, and how they wait for a result."""
    if cell.backend == "jax":
        import jax

        return lambda array, dtype: arrays.to_jax(array, jax.devices(cell.device)[0], dtype), jax.block_until_ready
    if cell.device == "cpu":
        return arrays.to_numpy, lambda _: None
    import torch

    return lambda array, dtype: arrays.to_torch(array, "cuda:0", dtype), lambda _: torch.cuda.synchronize()


def _call(cell: Cell, way: str, case: Case) -> Callable[[], Result]:
    """The weights and the targets are in the run's precision, or in float32. A graph has the baselines' own types."""
    precision, (place, _) = PRECISIONS[cell.precision], _library(cell)
    weights = precision.sums if way == "call-fp32" else precision.operand
    targets = "labels" if cell.net.target == "labels" else precision.operand if way == "call" else precision.sums
    params = {name: place(values, weights) for name, values in case.params.items()}
    y = None if case.y is None else place(case.y, targets)
    call = functools.partial(_step(cell), params, place(case.x, precision.operand), y)
    if way == "graph":
        return _captured(call, case.seed if cell.net.dropout_sites else None)
    return functools.partial(call, case.seed)


def _captured(call: Callable[..., Result], seed: int | None) -> Callable[[], Result]:
    """With dropout, the graph counts its seed up, so that each replay has new masks. The next replay has `seed`."""
    import torch

    from handgrad.backends.baselines.torch import capture

    counter = torch.zeros((), dtype=torch.int64, device="cuda:0")
    replay = capture(call if seed is None else lambda: call(counter.add_(1)))
    loss, grads = replay()
    counter.fill_((seed or 0) - 1)
    for result in (loss, *grads.values()):
        result.fill_(math.nan)  # so a step that ran during the capture, and is not in the graph, fails its check
    return replay


def check(cell: Cell, way: str, trial: Trial) -> Fields:
    call, (_, wait) = _call(cell, way, trial.case), _library(cell)
    wait(result := call())
    verdict = trial.require_agreement(True, *result, "after the call, ")
    return {"max_error": verdict.error, "error_bound": verdict.bound}


def prepare(cell: Cell, way: str, case: Case) -> Prepared:
    copies, (_, wait) = [_call(cell, way, case) for _ in range(copies_of(case, cell.device))], _library(cell)
    for each in copies:
        wait(each())
    call = in_turn(copies)
    repeated = RepeatedCall(call, wait)

    def host_ms(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls - 1):
            call()
        last, seconds = call(), time.perf_counter() - start
        wait(last)
        return 1000 * seconds / calls

    def sample(count: int) -> Fields:
        step_ms, calls = repeated.take_samples(count)
        fields = {"step_ms": step_ms, "calls_per_sample": {"step": calls}, "graph_replay": way == "graph"}
        if cell.device == "gpu" and way != "graph":
            fields["host_ms"] = [host_ms(min(calls, _MOST_QUEUED)) for _ in range(count)]
        return fields

    return {}, sample
