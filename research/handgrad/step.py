"""`value_and_grad`: a back end behind one calling convention, with its arguments checked."""

from collections.abc import Callable, Mapping
from typing import Any

from handgrad import arrays
from handgrad.backends import open_backend
from handgrad.backends.base import out_of_memory_as_error
from handgrad.errors import HandgradError, checked_seed
from handgrad.networks.base import Network


def value_and_grad(
    net: Network, backend: str = "jax", precision: str | None = None, device: str | None = None
) -> Callable[..., tuple[Any, dict[str, Any]]]:
    """Returns `step(params, x, y, seed=0)`, which gives the loss and a dict of gradients.

    `step` takes NumPy, JAX or torch arrays of any float type and layout, and never changes them. Its results are
    new arrays of the kind that `x` is, on the device of `x`, in float32 (float64 in fp64). `seed` picks the dropout
    masks. `precision` defaults to fp32 (fp16 for `wmma`), and `device` to "gpu" if the back end can use one.
    """
    if not isinstance(net, Network):
        raise HandgradError(f"net must come from handgrad.network or handgrad.mlp, not be {net!r}")
    engine = open_backend(backend, net, precision, device)
    shapes, sums = net.shapes, engine.precision.sums

    def step(params: Mapping[str, Any], x: Any, y: Any = None, seed: int = 0) -> tuple[Any, dict[str, Any]]:
        _check_params(net, shapes, params)
        _check_batch(net, x, y)
        with out_of_memory_as_error(net, x.shape[0]):
            loss, grads = engine.step(engine.place(params, x, y), checked_seed(seed))
            return arrays.like(loss, x, sums), {name: arrays.like(grads[name], x, sums) for name in params}

    return step


def _check_array(name: str, array: Any) -> tuple[int, ...]:
    """Returns its shape."""
    kind = arrays.kind_of(array)
    if kind is None:
        raise HandgradError(f"{name} must be a NumPy, JAX or torch array, not {type(array).__name__}")
    if kind == "jax" and arrays.is_traced(array):
        raise HandgradError(f"{name} is being traced by JAX; call step outside jax.jit, jax.grad and jax.vmap")
    return tuple(array.shape)


def _check_floats(name: str, array: Any, shape: tuple[int, ...], net: Network) -> None:
    if (found := _check_array(name, array)) != shape:
        raise HandgradError(f"{name} has shape {list(found)}, and {net} needs {list(shape)}")
    if not arrays.holds_floats(array):
        raise HandgradError(f"{name} must hold floating-point numbers, not {array.dtype}")


def _check_params(net: Network, shapes: Mapping[str, tuple[int, ...]], params: Mapping[str, Any]) -> None:
    if not isinstance(params, Mapping):
        raise HandgradError(f"params must be a dict of arrays, as net.init gives, not {type(params).__name__}")
    if params.keys() != shapes.keys():
        raise HandgradError(f"params has the keys {', '.join(map(str, params))}, and {net} needs {', '.join(shapes)}")
    for name, shape in shapes.items():
        _check_floats(name, params[name], shape, net)


def _check_batch(net: Network, x: Any, y: Any) -> None:
    shape = _check_array("x", x)
    if len(shape) != 2 or shape[0] == 0:
        raise HandgradError(f"x has shape {list(shape)}, and {net} needs [batch, {net.n}] with at least one row")
    _check_floats("x", x, (shape[0], net.n), net)
    if net.target == "input":
        if y is not None:
            raise HandgradError(f"{net} has x itself as its target, so y must be None")
    elif net.target == "values":
        _check_floats("y", y, (shape[0], net.outputs), net)
    elif _check_array("y", y) != shape[:1] or "int" not in str(y.dtype):
        raise HandgradError(
            f"y is {y.dtype} of shape {list(y.shape)}, and {net} needs integer labels of shape [{shape[0]}]; "
            "for regression, use handgrad.mlp(sizes, loss='squared')"
        )
    elif (least := int(y.min())) < 0 or (most := int(y.max())) >= net.outputs:
        raise HandgradError(f"y holds the label {least if least < 0 else most}, and {net} has 0 to {net.outputs - 1}")
