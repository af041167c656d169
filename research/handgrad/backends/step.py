"""`value_and_grad`: a back end behind one calling convention, with its arguments checked."""

import functools
import math
import sys
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from handgrad.backends import arrays, open_backend
from handgrad.backends.arguments import check_arguments, check_network
from handgrad.backends.base import AutodiffBackend, Backend, Result, does_not_fit, is_out_of_memory
from handgrad.backends.compiled import CompiledBackend
from handgrad.errors import HandgradError, checked_seed, whole_number
from handgrad.model import Network, dropout

Step = Callable[..., Result]


def value_and_grad(
    net: Network,
    backend: str = "jax",
    precision: str | None = None,
    device: str | None = None,
    threads: int | None = None,
    micro_batch: int | None = None,
) -> Step:
    """Returns `step(params, x, y, seed=0)`, which gives the loss and a dict of gradients.

    `step` takes NumPy, JAX or torch arrays of any float type and layout, and never changes them. Its results are
    new arrays of the kind that `x` is, on the device of `x`, in float32 (float64 in fp64). `seed` picks the dropout
    masks. `precision` defaults to fp32 (fp16 for `wmma`), and `device` to "gpu" if the back end can use one.
    `threads` is for `cpp`, which otherwise uses every core that the process may run on. With `micro_batch`, the device
    works on that many rows at a time, and the results are still those of the whole batch.
    """
    check_network(net)
    rows = None if micro_batch is None else whole_number("micro_batch", micro_batch)
    step = step_on(engine := open_backend(backend, net, precision, device, threads), rows)
    if engine.precision.name != "fp16":
        return step
    if isinstance(engine, AutodiffBackend):
        in_fp32 = functools.cache(lambda: step_on(open_backend(backend, net, "fp32", engine.device), rows))
        return _repeating_in_fp32(engine, step, in_fp32, rows)
    return _refusing_overflow(engine, step)


def _repeating_in_fp32(engine: AutodiffBackend, step: Step, in_fp32: Callable[[], Step], rows: int | None) -> Step:
    """A baseline has a fixed loss scale, and hides its intermediate values. So a doubtful step is done again."""

    def checked(params: Mapping[str, Any], x: Any, y: Any = None, seed: int = 0) -> Result:
        loss, grads = step(params, x, y, seed)
        if math.isfinite(loss) and not engine.may_be_out_of_range(grads, min(len(x), rows or len(x))):
            return loss, grads
        return in_fp32()(params, x, y, seed)

    return checked


def _refusing_overflow(engine: Backend, step: Step) -> Step:
    """An error needs the loss on the host. So where the step must not wait for it, the NaN loss is the only sign."""
    queues_retry = isinstance(engine, CompiledBackend) and engine.queued_tries == "both"

    def checked(params: Mapping[str, Any], x: Any, y: Any = None, seed: int = 0) -> Result:
        result = step(params, x, y, seed)
        if (queues_retry and arrays.is_cuda_tensor(x)) or math.isfinite(result[0]):
            return result
        if all(np.isfinite(arrays.to_numpy(array)).all() for array in (*params.values(), x, y) if array is not None):
            raise HandgradError(
                f"this step of {engine.net} has a value that fp16 cannot hold, or that is not a number, though its "
                "inputs are finite; scale the data, or use bf16 or fp32"
            )
        return result

    return checked


def step_on(engine: Backend, micro_batch: int | None = None, read_seed: Callable[[Any], int] = checked_seed) -> Step:
    """A seed from `dropout.from_row` is past the range of users' seeds, so it needs another `read_seed`."""
    net, sums, direct_kind = engine.net, engine.precision.sums, "" if micro_batch else engine.direct_kind

    @functools.cache
    def direct() -> Callable[..., Any]:
        assert isinstance(engine, CompiledBackend)
        if engine.device == "cpu":
            from handgrad.backends.cpp import DirectHostCall

            return DirectHostCall(engine)
        from handgrad.backends.direct_call import DirectCall

        return DirectCall(engine)

    def step(params: Mapping[str, Any], x: Any, y: Any = None, seed: int = 0) -> Result:
        seed = read_seed(seed)
        try:
            if direct_kind and arrays.kind_of(x) == direct_kind and (result := direct()(params, x, y, seed)):
                return result
            check_arguments(net, params, x, y)
            if micro_batch and micro_batch < x.shape[0]:
                loss, grads = _in_micro_batches(engine, params, x, y, seed, micro_batch)
            else:
                loss, grads = engine.step(engine.place(params, x, y), seed)
            return arrays.like(loss, x, sums), {name: arrays.like(grads[name], x, sums) for name in params}
        except Exception as error:
            if is_out_of_memory(error):
                raise does_not_fit(net, x.shape[0], error) from error
            raise

    return step


def _in_micro_batches(engine: Backend, params: Mapping[str, Any], x: Any, y: Any, seed: int, rows: int) -> Result:
    """Each gives means over its rows, so it has the weight rows ÷ batch. Only one is on the device at a time."""
    batch, precision = x.shape[0], engine.precision
    placed = {name: engine.convert(params[name], precision.operand, x) for name in engine.net.shapes}
    sums: dict[str | None, Any] = {}  # the loss is under None

    def add(start: int, stop: int) -> None:
        with _keeping_fp64():
            piece = x[start:stop], None if y is None else y[start:stop]
        loss, grads = engine.step(engine.place(placed, *piece), dropout.from_row(seed, start))
        with _keeping_fp64():
            for name, result in ((None, loss), *grads.items()):
                part = arrays.like(result, result, precision.sums) * ((stop - start) / batch)
                if name in sums:
                    sums[name] += part
                else:
                    sums[name] = part

    for start in range(0, batch, rows):
        add(start, min(start + rows, batch))
    return sums[None], {name: sums[name] for name in placed}


def _keeping_fp64() -> AbstractContextManager[Any]:
    return sys.modules["jax"].enable_x64(True) if "jax" in sys.modules else nullcontext()
