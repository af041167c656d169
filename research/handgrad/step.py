"""`value_and_grad`: a back end behind one calling convention, with its arguments checked."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from handgrad import arrays
from handgrad.arguments import check_arguments, check_network
from handgrad.backends import open_backend
from handgrad.backends.base import Backend, does_not_fit, is_out_of_memory
from handgrad.backends.compiled import CompiledBackend
from handgrad.backends.direct_host_call import DirectHostCall
from handgrad.errors import checked_seed
from handgrad.networks.base import Network


def value_and_grad(
    net: Network,
    backend: str = "jax",
    precision: str | None = None,
    device: str | None = None,
    threads: int | None = None,
) -> Callable[..., tuple[Any, dict[str, Any]]]:
    """Returns `step(params, x, y, seed=0)`, which gives the loss and a dict of gradients.

    `step` takes NumPy, JAX or torch arrays of any float type and layout, and never changes them. Its results are
    new arrays of the kind that `x` is, on the device of `x`, in float32 (float64 in fp64). `seed` picks the dropout
    masks. `precision` defaults to fp32 (fp16 for `wmma`), and `device` to "gpu" if the back end can use one.
    `threads` is for `cpp`, which otherwise uses every core that the process may run on.
    """
    check_network(net)
    return step_on(open_backend(backend, net, precision, device, threads))


def step_on(engine: Backend) -> Callable[..., tuple[Any, dict[str, Any]]]:
    net, sums, direct_kind = engine.net, engine.precision.sums, engine.direct_kind

    @functools.cache
    def direct() -> Callable[..., Any]:
        assert isinstance(engine, CompiledBackend)
        if engine.device == "cpu":
            return DirectHostCall(engine)
        from handgrad.backends.direct_call import DirectCall

        return DirectCall(engine)

    def step(params: Mapping[str, Any], x: Any, y: Any = None, seed: int = 0) -> tuple[Any, dict[str, Any]]:
        seed = checked_seed(seed)
        try:
            if direct_kind and arrays.kind_of(x) == direct_kind and (result := direct()(params, x, y, seed)):
                return result
            check_arguments(net, params, x, y)
            loss, grads = engine.step(engine.place(params, x, y), seed)
            return arrays.like(loss, x, sums), {name: arrays.like(grads[name], x, sums) for name in params}
        except Exception as error:
            if is_out_of_memory(error):
                raise does_not_fit(net, x.shape[0], error) from error
            raise

    return step
