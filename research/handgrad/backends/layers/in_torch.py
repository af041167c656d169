"""`torch_module`: a layer as a `torch.nn.Module`, which calls the custom ops of `torch_ops`."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from handgrad.backends import backend_named, check_support
from handgrad.backends.layers import passes
from handgrad.backends.layers.torch_ops import Options, layer_output, register
from handgrad.errors import HandgradError, whole_number
from handgrad.model import Layer, precision_named


def torch_module(
    layer: Layer,
    backend: str | None = None,
    precision: str | None = None,
    threads: int | None = None,
    seed: int | None = None,
) -> "LayerModule":
    """Returns a module that is called with `x`, or for a layer that is a loss, with `x` and `labels`.

    `x` is [..., n], and the result has its leading axes and its type. A loss is one number in float32: the mean over
    the rows whose label is not −100. The parameters are named as in `layer.shapes`, and start as `layer.init(seed)`.
    With no `seed`, one is drawn from PyTorch's generator, so every module differs and `torch.manual_seed` applies.

    The module runs where its parameters are. `backend` defaults to `triton` on a GPU, and to `cpp` on the CPU
    (`numpy` in fp64).
    `precision` defaults to the type of autocast, or else of the parameters, if the back end has it.
    """
    passes.check_layer(layer, backend)
    if backend == "jax":
        raise HandgradError('backend="jax" runs inside JAX, with layer_fn; in PyTorch, use cpp, triton, wmma or numpy')
    if precision is not None:
        precision_named(precision)
    if backend is not None:
        check_support(backend_named(backend), precision, None)
    threads = None if threads is None else whole_number("threads", threads, most=1024)
    return LayerModule(Options(layer, backend, precision, threads), seed)


class LayerModule(torch.nn.Module):
    def __init__(self, options: Options, seed: int | None) -> None:
        super().__init__()
        self._options, self._key, layer = options, options.key, options.layer
        register(self._key, options)
        for name, shape in layer.shapes.items():
            if "." in name or hasattr(self, name):
                raise HandgradError(f"PyTorch does not let a parameter be called {name!r}; rename it in shapes")
            trains = name not in layer.traced.frozen
            self.register_parameter(name, torch.nn.Parameter(torch.empty(shape), requires_grad=trains))
        self._seed = seed
        self.reset_parameters()

    def reset_parameters(self, seed: int | None = None) -> None:
        if any(parameter.is_meta for parameter in self.parameters()):
            return
        seed = self._seed if seed is None else seed
        drawn = self._options.layer.init(int(torch.randint(2**62, (), device="cpu")) if seed is None else seed)
        with torch.no_grad():
            for name, values in drawn.items():
                getattr(self, name).copy_(torch.from_numpy(values))

    def forward(self, x: Tensor, labels: Tensor | None = None) -> Tensor:
        layer = self._options.layer
        if not isinstance(x, Tensor) or not isinstance(labels, Tensor | None):
            remedy = "for JAX's arrays use handgrad.layer_fn, and for torch.fx use torch.export"
            raise HandgradError(f"{layer.name} takes torch tensors; {remedy}")
        params = {name: getattr(self, name) for name in layer.shapes}
        passes.check_shapes(layer, params, x, labels)
        tensors = [x, *params.values()]
        if forward_ad._current_level >= 0 and any(forward_ad.unpack_dual(t).tangent is not None for t in tensors):
            raise HandgradError(f"{layer.name} has no forward mode, only a backward pass")
        if not torch.compiler.is_compiling() and torch._C._are_functorch_transforms_active():
            raise HandgradError(f"{layer.name} does not run under torch.func; it takes any leading axes, and autograd")
        wanted = "".join(["1" if torch.is_grad_enabled() and tensor.requires_grad else "0" for tensor in tensors])
        kind = x.device.type
        casts = kind != "meta" and torch.is_autocast_enabled(kind) and tensors[-1].dtype is not torch.float64
        dtype = torch.get_autocast_dtype(kind) if casts else tensors[-1].dtype
        return layer_output(tensors, labels, self._key, dtype, wanted)

    def extra_repr(self) -> str:
        layer, *settings = self._options
        named = zip(self._options._fields[1:], settings, strict=True)
        return ", ".join([str(layer), *(f"{name}={value}" for name, value in named if value is not None)])

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        register(self._key, self._options)
