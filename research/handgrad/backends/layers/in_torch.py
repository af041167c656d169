"""`torch_module`: a layer as a `torch.nn.Module`, whose two passes are custom ops.

The ops keep no state between calls: all that backward needs is among forward's results. An op's arguments can only be
tensors and plain values, so it finds its layer by a key, which is the same in every process.
"""

import functools
import math
import zlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from handgrad.backends import arrays, backend_named, check_support, open_backend
from handgrad.backends.base import Backend
from handgrad.backends.capabilities import require_capability
from handgrad.backends.layers import passes
from handgrad.backends.layers.kernels import kernels
from handgrad.backends.layers.passes import Pass
from handgrad.compiler.layer_programs import SCALE
from handgrad.errors import BackendUnavailableError, HandgradError, whole_number
from handgrad.model import DTYPES, Layer, precision_named
from handgrad.system.hardware.gpu import require_gpu

_TYPES = {name: arrays.torch_dtype(name) for name in ("fp64", "fp32", "fp16", "bf16")}
_NAMES = {dtype: name for name, dtype in _TYPES.items()}


class _Options(NamedTuple):
    layer: Layer
    backend: str | None
    precision: str | None
    threads: int | None

    @property
    def key(self) -> str:
        layer = self.layer
        assert layer.source is not None
        digest = layer.digest or zlib.crc32(layer.source.text.encode())  # torch.compile's cache outlasts an upgrade
        return f"{layer.name} {layer.sizes} {digest} {self.backend} {self.precision} {self.threads}"


_options: dict[str, _Options] = {}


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

    The module runs where its parameters are. `backend` defaults to `triton` on a GPU, and to `cpp` on the CPU.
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
    return LayerModule(_Options(layer, backend, precision, threads), seed)


class LayerModule(torch.nn.Module):
    def __init__(self, options: _Options, seed: int | None) -> None:
        super().__init__()
        self._options, self._key, layer = options, options.key, options.layer
        _options.setdefault(self._key, options)
        for name, shape in layer.shapes.items():
            if "." in name or hasattr(self, name):
                raise HandgradError(f"PyTorch does not let a parameter be called {name!r}; rename it in shapes")
            trains = name not in layer.traced.frozen
            self.register_parameter(name, torch.nn.Parameter(torch.empty(shape), requires_grad=trains))
        self.reset_parameters(seed)

    def reset_parameters(self, seed: int | None = None) -> None:
        if any(parameter.is_meta for parameter in self.parameters()):
            return
        drawn = self._options.layer.init(int(torch.randint(2**62, (), device="cpu")) if seed is None else seed)
        with torch.no_grad():
            for name, values in drawn.items():
                getattr(self, name).copy_(torch.from_numpy(values))

    def forward(self, x: Tensor, labels: Tensor | None = None) -> Tensor:
        layer = self._options.layer
        if not isinstance(x, Tensor) or not isinstance(labels, Tensor | None):
            raise HandgradError(f"{layer.name} takes torch tensors; for JAX's arrays, use handgrad.layer_fn")
        params = {name: getattr(self, name) for name in layer.shapes}
        passes.check_shapes(layer, params, x, labels)
        tensors = [x, *params.values()]
        if forward_ad._current_level >= 0 and any(forward_ad.unpack_dual(t).tangent is not None for t in tensors):
            raise HandgradError(f"{layer.name} has no forward mode, only a backward pass")
        wanted = "".join(["1" if torch.is_grad_enabled() and tensor.requires_grad else "0" for tensor in tensors])
        kind = x.device.type
        casts = kind != "meta" and torch.is_autocast_enabled(kind)
        dtype = torch.get_autocast_dtype(kind) if casts else tensors[-1].dtype
        return torch.ops.handgrad.layer_forward(tensors, labels, self._key, dtype, wanted)[0]

    def extra_repr(self) -> str:
        layer, *settings = self._options
        named = zip(self._options._fields[1:], settings, strict=True)
        return ", ".join([str(layer), *(f"{name}={value}" for name, value in named if value is not None)])

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        _options.setdefault(self._key, self._options)


# Choosing the passes


@functools.cache
def _engine(key: str, device: str, dtype: torch.dtype) -> Backend:
    layer, backend, precision, threads = _options[key]
    if backend is None:
        backend = "cpp" if device == "cpu" else _gpu_backend(precision or _NAMES.get(dtype))
    if precision is None and _NAMES.get(dtype) in backend_named(backend).precisions:
        precision = _NAMES[dtype]
    return open_backend(backend, layer, precision, device, threads)


def _gpu_backend(precision: str | None) -> str:
    """A GPU that is too old for Triton may still have tensor cores."""
    try:
        require_capability("triton", "fp16", require_gpu())
    except BackendUnavailableError:
        if precision == "fp16":
            return "wmma"
    return "triton"


@functools.cache
def _passes(
    key: str, device: torch.device, dtype: torch.dtype, dtypes: tuple[torch.dtype, ...], wanted: str
) -> tuple[Pass, Pass | None]:
    """`dtypes` and `wanted` are for x and then the parameters. The latter has a 1 for each that needs a gradient."""
    layer = _options[key].layer
    names = ("x", *layer.shapes)
    asked = [name for name, bit in zip(names, wanted, strict=True) if bit == "1"]
    for name, given in zip(names, dtypes, strict=True):
        if not given.is_floating_point:
            raise HandgradError(f"{name} must hold floating-point numbers, not {given}")
        if name in asked and name in layer.traced.frozen:
            raise HandgradError(
                f"{name} is frozen in {layer.name}, and has no gradient; set its requires_grad to False"
            )
    if device.type not in ("cpu", "cuda", "meta"):
        raise HandgradError(f"{layer.name} runs on the CPU and on NVIDIA GPUs, and not on {device}")
    if device.type == "cuda" and device.index:
        remedy = "give each process its GPU with CUDA_VISIBLE_DEVICES"
        raise HandgradError(f"{layer.name} runs on the first GPU that its process sees, and not on {device}; {remedy}")
    engine = _engine(key, "gpu" if device.type == "cuda" else "cpu", dtype)
    inference = passes.inference(engine, tuple(passes.held_type(engine, _NAMES.get(given)) for given in dtypes))
    return inference.for_gradients(asked)


def _forward_passes(tensors: Sequence[Tensor], key: str, dtype: torch.dtype, wanted: str) -> Any:
    return _passes(key, tensors[0].device, dtype, tuple(tensor.dtype for tensor in tensors), wanted)


# Running one


def _flat(tensor: Tensor, dtype: str, shape: tuple[int, int]) -> Tensor:
    """Returns it as the kernels take it."""
    return arrays.aligned_tensor(tensor.to(_TYPES[dtype]).contiguous().view(shape))


def _padded(tensor: Tensor, rows: int, is_dout: bool) -> Tensor:
    last = tensor.new_zeros(1, tensor.shape[1]) if is_dout else tensor[-1:]
    return torch.cat([tensor, last.expand(rows - len(tensor), -1)])


def _on_host(tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    """Returns NumPy's views of them."""
    return {name: t.detach().view(torch.uint8).numpy().view(DTYPES[_NAMES[t.dtype]]) for name, t in tensors.items()}


def _run(step: Pass, given: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Flattens and pads the rows, and runs the kernels on each block of them."""
    program, model = step.program, given[step.row_inputs[0]]
    leading, rows = model.shape[:-1], math.prod(model.shape[:-1])
    count, block, last = step.blocks(rows)
    padded, inputs, outputs = count * block + last, {}, {}
    for name in step.inputs:
        if given[name].device != model.device:
            raise HandgradError(f"{name.strip()} is on {given[name].device}, and the rows are on {model.device}")
        height, width = program.inputs[name].shape
        inputs[name] = _flat(given[name], program.dtypes[name], (rows if name in step.row_inputs else height, width))
        if padded > rows and name in step.row_inputs:
            inputs[name] = _padded(inputs[name], padded, name == "dout")
    if SCALE in program.inputs and rows:
        inputs[SCALE] = passes.dout_scale(torch, inputs["dout"].float())
    for name, value in program.outputs.items():
        allocate = model.new_zeros if name in step.totals or not rows else model.new_empty
        shape = (padded, value.shape[1]) if name in step.row_outputs else value.shape
        outputs[name] = allocate(shape, dtype=_TYPES[program.output_dtypes[name]])
    inputs |= {total: outputs[name] for name, total in step.totals.items()}
    taken, made = (inputs, outputs) if model.is_cuda or not rows else map(_on_host, (inputs, outputs))
    if last and not count:
        kernels(step, last)(taken, made)
    for start in range(0, padded, block) if count else ():
        part = slice(start, stop := min(start + block, padded))
        kernels(step, stop - start)(
            taken | {name: taken[name][part] for name in step.row_inputs},
            made | {name: made[name][part] for name in step.row_outputs},
        )
    for name in step.row_outputs:  # a slice or a reshape would be a view, which autograd lets nobody change in place
        outputs[name].resize_(*leading, outputs[name].shape[1])
    return outputs


# The ops. Forward gives "out", and then what it saves, or for a loss its gradients.

_library = torch.library.Library("handgrad", "DEF")
_library.define("layer_forward(Tensor[] tensors, Tensor? labels, str key, ScalarType dtype, str wanted) -> Tensor[]")
_library.define("layer_backward(Tensor[] tensors, str key, ScalarType dtype, str dtypes, str wanted) -> Tensor[]")


def _forward(
    tensors: Sequence[Tensor], labels: Tensor | None, key: str, dtype: torch.dtype, wanted: str
) -> list[Tensor]:
    step, _ = _forward_passes(tensors, key, dtype, wanted)
    layer = step.layer
    given = dict(zip(("x", *layer.shapes), tensors, strict=True))
    if labels is not None:
        if labels.is_floating_point() or labels.dtype == torch.bool:
            raise HandgradError(f"labels must hold integers, not {labels.dtype}")
        if labels.is_cpu:
            passes.check_labels(layer, labels.numpy())
        y = given["y"] = labels.to(_TYPES[step.engine.precision.sums])
        given["dout"] = passes.row_weights(torch, y, layer.outputs)
    out, *others = _run(step, given).values()
    return [out.resize_(()) if layer.is_loss else out.to(tensors[0].dtype), *others]


def _backward_pass(tensors: Sequence[Tensor], key: str, dtype: torch.dtype, dtypes: str, wanted: str) -> Any:
    return _passes(key, tensors[0].device, dtype, tuple(getattr(torch, name) for name in dtypes.split()), wanted)[1]


def _backward(tensors: Sequence[Tensor], *options: Any) -> list[Tensor]:
    step = _backward_pass(tensors, *options)
    return list(_run(step, dict(zip(step.inputs, tensors, strict=True))).values())


def _placeholders(step: Pass, model: Tensor) -> list[Tensor]:
    return [
        model.new_empty(
            (*model.shape[:-1], value.shape[1]) if name in step.row_outputs else value.shape,
            dtype=_TYPES[step.program.output_dtypes[name]],
        )
        for name, value in step.program.outputs.items()
    ]


@torch.library.register_fake("handgrad::layer_forward", lib=_library)
def _fake_forward(tensors: Sequence[Tensor], labels: Tensor | None, *options: Any) -> list[Tensor]:
    out, *others = _placeholders(step := _forward_passes(tensors, *options)[0], tensors[0])
    return [out.new_empty(()) if step.layer.is_loss else out.to(tensors[0].dtype), *others]


@torch.library.register_fake("handgrad::layer_backward", lib=_library)
def _fake_backward(tensors: Sequence[Tensor], *options: Any) -> list[Tensor]:
    step = _backward_pass(tensors, *options)
    return _placeholders(step, tensors[step.inputs.index("dout")])


def _save(ctx: Any, inputs: tuple[Any, ...], output: Sequence[Tensor]) -> None:
    tensors, _, key, dtype, wanted = inputs
    forward, backward = ctx.passes = _forward_passes(tensors, key, dtype, wanted)
    ctx.options = key, dtype, " ".join(str(tensor.dtype).removeprefix("torch.") for tensor in tensors), wanted
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    held = dict(zip(("x", *forward.layer.shapes, *forward.outputs), (*tensors, *output), strict=True))
    ctx.save_for_backward(*(held[name] for name in backward.inputs if name != "dout") if backward else output[1:])


def _gradients(ctx: Any, douts: Sequence[Tensor | None]) -> tuple[Any, ...]:
    (forward, backward), dout, saved = ctx.passes, douts[0], list(ctx.saved_tensors)
    layer = forward.layer
    if torch.is_grad_enabled():
        remedy = 'leave out create_graph=True, or use handgrad.layer_fn with backend="jax"'
        raise HandgradError(f"{layer.name} has no second derivative in PyTorch; {remedy}")
    grads: dict[str, Tensor] = {}
    if dout is not None and backward:
        saved.insert(backward.inputs.index("dout"), dout)
        grads = dict(zip(backward.outputs, torch.ops.handgrad.layer_backward(saved, *ctx.options), strict=True))
    elif dout is not None:
        grads = {name: grad * dout for name, grad in zip(forward.outputs[1:], saved, strict=True)}
    shaped = [grads[name].view(shape) if name in grads else None for name, shape in layer.shapes.items()]
    return [grads.get("x"), *shaped], None, None, None, None


_library.impl("layer_forward", _forward, "CompositeExplicitAutograd")
_library.impl("layer_backward", _backward, "CompositeExplicitAutograd")
torch.library.register_autograd("handgrad::layer_forward", _gradients, setup_context=_save, lib=_library)
