"""`value_and_grad`: a back end behind one calling convention, with its arguments checked."""

from collections.abc import Callable, Mapping
from typing import Any

from handgrad import arrays
from handgrad.arguments import check_arguments, check_network
from handgrad.backends import open_backend
from handgrad.backends.base import out_of_memory_as_error
from handgrad.errors import checked_seed
from handgrad.networks.base import Network


def value_and_grad(
    net: Network, backend: str = "jax", precision: str | None = None, device: str | None = None
) -> Callable[..., tuple[Any, dict[str, Any]]]:
    """Returns `step(params, x, y, seed=0)`, which gives the loss and a dict of gradients.

    `step` takes NumPy, JAX or torch arrays of any float type and layout, and never changes them. Its results are
    new arrays of the kind that `x` is, on the device of `x`, in float32 (float64 in fp64). `seed` picks the dropout
    masks. `precision` defaults to fp32 (fp16 for `wmma`), and `device` to "gpu" if the back end can use one.
    """
    check_network(net)
    engine = open_backend(backend, net, precision, device)
    sums = engine.precision.sums

    def step(params: Mapping[str, Any], x: Any, y: Any = None, seed: int = 0) -> tuple[Any, dict[str, Any]]:
        check_arguments(net, params, x, y)
        with out_of_memory_as_error(net, x.shape[0]):
            loss, grads = engine.step(engine.place(params, x, y), checked_seed(seed))
            return arrays.like(loss, x, sums), {name: arrays.like(grads[name], x, sums) for name in params}

    return step
