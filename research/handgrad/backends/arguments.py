"""Checks what users pass to a step or a loss, and names what is wrong."""

from collections.abc import Collection, Mapping
from typing import Any

from handgrad.backends import arrays
from handgrad.errors import HandgradError
from handgrad.model import Layer, Network

_LIBRARIES = {"numpy": "NumPy", "jax": "JAX", "torch": "torch"}


def check_network(net: object) -> None:
    if isinstance(net, Layer):
        raise HandgradError(
            f"{net} is a layer, with no loss of its own; use handgrad.layer_fn or handgrad.torch_module"
        )
    if type(net) is not Network or "traced" not in vars(net):
        raise HandgradError(f"net must come from handgrad.network or handgrad.mlp, not be {net!r}")


def no_gradient_of(name: str, autodiff: str, detached: str) -> HandgradError:
    remedy = f"write the network's formula after them and differentiate it with {autodiff}"
    if name == "x":
        remedy = 'use handgrad.torch_module or layer_fn with a layer, or loss_fn with a backward that returns "x"'
    return HandgradError(
        f"this call gives no gradient of {name}, so the layers that made {name} would not learn; to train them, "
        f"{remedy}, or else pass {detached}"
    )


def check_parameters(net: Network, params: object) -> None:
    if not isinstance(params, Mapping):
        raise HandgradError(f"params must be a dict of arrays, as net.init gives, not {type(params).__name__}")
    if params.keys() != (shapes := net.shapes).keys():
        raise HandgradError(f"params has the keys {', '.join(map(str, params))}, and {net} needs {', '.join(shapes)}")


def check_arguments(
    net: Network, params: Mapping[str, Any], x: Any, y: Any, kinds: Collection[str] = _LIBRARIES, traced: bool = False
) -> None:
    """`traced` says whether JAX's tracers will do. The range of traced or captured labels cannot be checked."""
    check_parameters(net, params)
    shapes = net.shapes
    if net.target == "input" and y is not None:
        raise HandgradError(f"{net} has x itself as its target, so y must be None")
    given = {**params, "x": x} | ({} if net.target == "input" else {"y": y})
    for name, array in given.items():
        if arrays.kind_of(array) not in kinds:
            *others, last = (_LIBRARIES[kind] for kind in kinds)
            raise HandgradError(f"{name} must be a {', '.join(others)} or {last} array, not {type(array).__name__}")
        if not traced and arrays.is_traced(array):
            raise HandgradError(f"{name} is being traced by JAX; under jax.jit and jax.grad, use handgrad.loss_fn")
        if name in ("x", "y") and arrays.awaits_gradient(array):
            raise no_gradient_of(name, "PyTorch's autograd", f"{name}.detach()")
    if len(x.shape) != 2 or x.shape[0] == 0:
        raise HandgradError(f"x has shape {list(x.shape)}, and {net} needs [batch, {net.n}] with at least one row")
    batch = x.shape[0]
    floats = {**shapes, "x": (batch, net.n)} | ({"y": (batch, net.outputs)} if net.target == "values" else {})
    for name, shape in floats.items():
        if tuple(given[name].shape) != shape:
            raise HandgradError(f"{name} has shape {list(given[name].shape)}, and {net} needs {list(shape)}")
        if not arrays.holds_floats(given[name]):
            raise HandgradError(f"{name} must hold floating-point numbers, not {given[name].dtype}")
    if net.target == "labels":
        check_labels(net, y, batch)


def check_labels(net: Network, y: Any, batch: int) -> None:
    if tuple(y.shape) != (batch,) or "int" not in str(getattr(y.dtype, "name", y.dtype)):
        raise HandgradError(
            f"y is {y.dtype} of shape {list(y.shape)}, and {net} needs integer labels of shape [{batch}]; "
            "for regression, use handgrad.mlp(sizes, loss='squared')"
        )
    if not (arrays.is_traced(y) or arrays.is_being_captured(y)):
        labels = arrays.to_numpy(y)
        if (least := int(labels.min())) < 0 or (most := int(labels.max())) >= net.outputs:
            stray = least if least < 0 else most
            raise HandgradError(f"y holds the label {stray}, and {net} has 0 to {net.outputs - 1}")
