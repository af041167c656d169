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
from handgrad_native.script import script_runner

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

    With `triton`, `wmma` and `cublas`, a step on CUDA tensors may be captured by `torch.cuda.graph`. `seed` may then be
    an int64 CUDA tensor, and a label that names no class makes the loss NaN.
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
        if arrays.is_being_captured(x):
            raise _not_capturable()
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
        if (queues_retry and arrays.is_cuda_tensor(x)) or arrays.is_being_captured(x) or math.isfinite(result[0]):
            return result
        if all(np.isfinite(arrays.to_numpy(array)).all() for array in (*params.values(), x, y) if array is not None):
            raise HandgradError(
                f"this step of {engine.net} has a value that fp16 cannot hold, or that is not a number, though its "
                "inputs are finite; scale the data, or use bf16 or fp32"
            )
        return result

    return checked


def _not_capturable() -> HandgradError:
    return HandgradError("this step cannot be captured in a CUDA graph; use triton, wmma or cublas on the GPU")


def step_on(engine: Backend, micro_batch: int | None = None, read_seed: Callable[[Any], int] = checked_seed) -> Step:
    """A seed from `dropout.from_row` is past the range of users' seeds, so it needs another `read_seed`."""
    net, sums, takes_cuda_tensors = engine.net, engine.precision.sums, engine.direct_kind == "torch"

    @functools.cache
    def direct() -> Any:
        assert isinstance(engine, CompiledBackend)
        if not takes_cuda_tensors:
            from handgrad.backends.cpp import DirectHostCall

            return DirectHostCall(engine)
        from handgrad.backends.direct_call import DirectCall

        return DirectCall(engine)

    @functools.cache
    def jitted() -> Any:
        from handgrad.backends.jitted_call import JittedCall

        # Kernels run inside XLA through C++. With no compiler for that, they take the general path.
        return JittedCall(engine) if not isinstance(engine, CompiledBackend) or script_runner() else lambda *_: None

    fast_paths: dict[Any, Any] = {engine.direct_kind: direct} | dict.fromkeys(engine.jitted_kinds, jitted)

    def general(params: Mapping[str, Any], x: Any, y: Any, seed: Any, row: int = 0) -> Result:
        if takes_cuda_tensors and arrays.is_being_captured(x):
            return direct().captured(params, x, y, seed, row)
        seed = seed if isinstance(seed, int) else int(seed) % 2**64
        return engine.step(engine.place(params, x, y), dropout.from_row(seed, row))

    def step(params: Mapping[str, Any], x: Any, y: Any = None, seed: Any = 0) -> Result:
        if type(seed) is not int and takes_cuda_tensors and arrays.is_cuda_tensor(seed):
            _check_seed_tensor(seed)
        else:
            seed = read_seed(seed)
        try:
            quick = not micro_batch and fast_paths.get(arrays.kind_of(x))
            if quick and (result := quick()(params, x, y, seed)):
                return result
            if arrays.is_being_captured(x):
                _check_capture(engine, {**params, "x": x, "y": y} if isinstance(params, Mapping) else {})
            check_arguments(net, params, x, y)
            if micro_batch and micro_batch < x.shape[0]:
                loss, grads = _in_micro_batches(
                    engine, functools.partial(general, seed=seed), params, x, y, micro_batch
                )
            else:
                loss, grads = general(params, x, y, seed)
            return arrays.like(loss, x, sums), {name: arrays.like(grads[name], x, sums) for name in params}
        except Exception as error:
            if is_out_of_memory(error):
                raise does_not_fit(net, x.shape[0], error) from error
            raise

    return step


def _check_seed_tensor(seed: Any) -> None:
    if seed.dtype is not arrays.torch_dtype("i64") or seed.numel() != 1 or seed.get_device():
        kind = f"{seed.dtype} of shape {list(seed.shape)} on {seed.device}"
        raise HandgradError(f"a seed in a tensor must be one int64 on cuda:0, not {kind}")


def _check_capture(engine: Backend, given: Mapping[str, Any]) -> None:
    """Refuses what would copy to or from the host, which a CUDA graph cannot hold."""
    if engine.direct_kind != "torch":
        raise _not_capturable()
    for name, array in given.items():
        if arrays.kind_of(array) and not (arrays.is_cuda_tensor(array) and array.get_device() == 0):
            raise HandgradError(f"a CUDA graph is being captured, so {name} must be a torch tensor on cuda:0")


def _in_micro_batches(engine: Backend, step: Step, params: Mapping[str, Any], x: Any, y: Any, rows: int) -> Result:
    """Each gives means over its rows, so it has the weight rows ÷ batch. Only one is on the device at a time."""
    batch, precision = x.shape[0], engine.precision
    placed = {name: engine.convert(params[name], precision.operand, x) for name in engine.net.shapes}
    sums: dict[str | None, Any] = {}  # the loss is under None

    def add(start: int, stop: int) -> None:
        with _keeping_fp64():
            piece = x[start:stop], None if y is None else y[start:stop]
        loss, grads = step(placed, *piece, row=start)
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
