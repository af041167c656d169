"""A layer's forward and backward pass as a `Backend`, so that it is checked and timed as a network is.

Ours run through `torch_module` or `layer_fn`, and the baselines differentiate the plain formula in the same way. `y` is
dout, or for a loss the labels. The gradients include that of "x". Like a network's, they are read as means over the
rows, and "out" is read among them, divided by the number of rows too.
"""

from abc import abstractmethod
from collections.abc import Mapping
from importlib import import_module
from typing import Any

from handgrad.backends import BACKENDS, open_backend
from handgrad.backends.base import Backend, Inputs, Result
from handgrad.backends.layers.passes import LAYER_BACKENDS
from handgrad.errors import BackendUnavailableError
from handgrad.model import Layer, Network


class LayerStep(Backend):
    net: Layer

    def __init__(self, name: str, engine: Backend) -> None:
        super().__init__(engine.net, engine.precision, engine.device)
        self.name, self.engine, self.by_hand = name, engine, BACKENDS[name].by_hand

    @property
    def y_type(self) -> str:
        return "labels" if self.net.is_loss else self.precision.operand

    def loss_scale(self, rows: int) -> int:
        """The gradients have the type of the inputs, so in fp16 a loss is scaled, as its users would scale it."""
        return rows if self.net.is_loss and self.precision.name == "fp16" else 1

    def step(self, inputs: Inputs, seed: int) -> Result:
        """Leaves the results on the device as the framework gives them, since `explain` times this."""
        with (phases := self.phases(inputs, seed)).settings():
            return phases.step()

    @abstractmethod
    def inference(self, inputs: Inputs) -> Any:
        """Returns "out" from a call that asks for no gradient, which is a program of its own."""

    def as_means(self, out: Any, grads: Mapping[str, Any]) -> Result:
        """Takes NumPy arrays in float64."""
        rows = len(grads["x"])
        if self.net.is_loss:
            return out, {name: grad / self.loss_scale(rows) for name, grad in grads.items()}
        return None, {name: array / rows for name, array in {"out": out, **grads}.items()}


def results_of(backend: Backend, params: Mapping[str, Any], x: Any, y: Any, seed: int) -> Result:
    """Runs one step of a network or a layer, and returns its results in the form that is checked."""
    if not isinstance(backend, LayerStep):
        return backend.step(backend.place(params, x, y), seed)
    with (phases := backend.phases(backend.place(params, x, y), seed)).settings():
        return phases.read(*phases.step())


def open_step(name: str, net: Network, precision: str | None, device: str | None, in_jax: bool = False) -> Backend:
    """As `open_backend`, for a network or a layer. Our layers run in PyTorch if they can, unless `in_jax`."""
    if isinstance(net, Layer) and BACKENDS[name].by_hand and name not in LAYER_BACKENDS:
        raise BackendUnavailableError(f"{name} does not run layers")
    engine = open_backend(name, net, precision, device)
    if not isinstance(net, Layer):
        return engine
    if not (in_jax or name.startswith("jax")):
        step = import_module("handgrad.backends.layers.torch_step").TorchStep
        if engine.device == "cpu" or step.can_use_gpu():
            return step(name, engine)
    return import_module("handgrad.backends.layers.jax_step").JaxStep(name, engine)
